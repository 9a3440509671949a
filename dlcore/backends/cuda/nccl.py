"""Sums over the ranks' GPUs, through CuPy's binding of NCCL. It has not run on real GPUs.

NCCL works on a stream of its own, beside the backward pass. Its calls stand between CUDA graphs
and are never captured.
"""

import socket
from collections.abc import Sequence

from dlcore.core.backend import Launch
from dlcore.core.errors import DeviceError
from dlcore.core.job import job
from dlcore.core.spec import FLOAT32, INT32, Array


class NcclLink:
    name = "nccl"

    def __init__(self) -> None:
        from cupy import cuda
        from cupy.cuda import nccl

        if not nccl.available:
            raise DeviceError(
                'several GPUs need NCCL: pip install ".[nccl]" in dlcore\'s checkout, or '
                '".[nccl13]" with CUDA 13'
            )
        cards = job.gather(f"{cuda.Device().pci_bus_id} on {socket.gethostname()}")
        if shared := [card for card in cards if cards.count(card) > 1]:
            raise DeviceError(f"ranks share the GPU {shared[0]}: launch one rank for each GPU")
        meeting = job.first(None if job.rank else nccl.get_unique_id().hex())
        self._cuda, self._nccl = cuda, nccl
        self._communicator = nccl.NcclCommunicator(job.size, bytes.fromhex(meeting), job.rank)
        self._stream = cuda.Stream(non_blocking=True)
        self._event = cuda.Event(disable_timing=True)  # a wait is for its record at that time

    def starter(self, parts: Sequence[Array], sums: Sequence[Array]) -> Launch:
        nccl, add, stream = self._nccl, self._communicator.allReduce, self._stream
        kind = {FLOAT32: nccl.NCCL_FLOAT32, INT32: nccl.NCCL_INT32}[parts[0].dtype]

        def start() -> None:
            job.calls += 1
            stream.wait_event(self._cuda.get_current_stream().record(self._event))
            nccl.groupStart()  # makes one launch of them
            for part, total in zip(parts, sums):
                add(part.data.ptr, total.data.ptr, part.size, kind, nccl.NCCL_SUM, stream.ptr)
            nccl.groupEnd()

        return start

    def wait(self) -> None:
        self._cuda.get_current_stream().wait_event(self._stream.record(self._event))
