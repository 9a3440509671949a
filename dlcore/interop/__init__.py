"""Weights from PyTorch, and graphs for ONNX."""

from dlcore.interop.pytorch import load_pytorch

__all__ = ["load_pytorch"]
