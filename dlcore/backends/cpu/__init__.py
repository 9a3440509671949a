from dlcore.core.backend import Backend
from dlcore.core.errors import DeviceError


class CpuBackend(Backend):
    def __init__(self) -> None:
        raise DeviceError("it is not built yet")
