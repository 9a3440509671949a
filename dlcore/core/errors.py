"""The errors that dlcore raises on purpose. Each message names the cause and the fix."""


class Error(Exception):
    """The base of them all: the command line prints these without a traceback."""


class InputError(Error, ValueError):
    """A shape, dtype, value, setting or file that cannot be used."""


class UsageError(Error, RuntimeError):
    """A call at the wrong moment, such as `dl.grad` outside `dl.training()`."""


class TraceError(UsageError):
    """Something that a compiled function cannot do."""


class DeviceError(Error, RuntimeError):
    """A device that is missing or broken."""


class OutOfMemoryError(DeviceError, MemoryError):
    """A device that has no room for a tensor or a program."""


class DivergedError(Error, FloatingPointError):
    """A training loss that is NaN or infinite."""
