"""Layers. They take PyTorch's names and arguments, on NHWC images."""

from dlcore.nn.activations import Dropout, Flatten, ReLU, Sigmoid, Tanh
from dlcore.nn.linear import Conv2d, Linear
from dlcore.nn.module import Buffer, Module, Sequential
from dlcore.nn.normalization import BatchNorm1d, BatchNorm2d, LocalResponseNorm
from dlcore.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Buffer",
    "Conv2d",
    "Dropout",
    "Flatten",
    "Linear",
    "LocalResponseNorm",
    "MaxPool2d",
    "Module",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
]
