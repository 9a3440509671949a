"""The "cuda" device: the kernels in kernels/, compiled for each shape and launched through CuPy."""

from dlcore.backends.cuda.backend import CudaBackend

__all__ = ["CudaBackend"]
