"""Stands where CuPy's NCCL binding does, for emulated GPUs, with the signatures of CuPy 14.3.

Sums arrive as late as the streams allow: they are NaN until the main stream has waited for them.
"""

import ctypes
import sys
from types import SimpleNamespace

import numpy as np
from mpi4py import MPI

from tests.cuda.emulator.memory import DeviceArray

MEETING = bytes(range(128, 256))
KINDS = {2: ctypes.c_int32, 7: ctypes.c_float}


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.queue, self.follows_main = id(self), [], False
        streams[self.ptr] = self

    def record(self, event=None):
        event.stream = self
        return event

    def wait_event(self, event):
        self.follows_main = event.stream is main
        while event.stream.queue:
            MPI.COMM_WORLD.Allreduce(*event.stream.queue.pop(0))


class Communicator:
    def __init__(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (MPI.COMM_WORLD.size, MEETING, MPI.COMM_WORLD.rank)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == 0 and streams[stream].follows_main
        kind = KINDS[datatype] * count
        part, total = (np.ctypeslib.as_array(kind.from_address(at)) for at in (sendbuf, recvbuf))
        total.view(np.uint8)[...] = 0xFF
        streams[stream].queue.append((part, total))


def _end_group():
    for stream in streams.values():
        stream.follows_main = False


def install(card):
    nccl = SimpleNamespace(
        available=True,
        NCCL_SUM=0,
        NCCL_INT32=2,
        NCCL_FLOAT32=7,
        NcclCommunicator=Communicator,
        get_unique_id=lambda: MEETING,
        groupStart=lambda: None,
        groupEnd=_end_group,
    )
    cuda = SimpleNamespace(
        nccl=nccl,
        Stream=Stream,
        Event=lambda disable_timing: SimpleNamespace(),
        Device=lambda: SimpleNamespace(pci_bus_id=card),
        get_current_stream=lambda: main,
    )
    sys.modules.update({"cupy": SimpleNamespace(cuda=cuda), "cupy.cuda": cuda})
    DeviceArray.data = property(lambda array: SimpleNamespace(ptr=array.host.ctypes.data))


streams = {}
main = Stream()
