"""Layers. They take PyTorch's names and arguments, on NHWC images."""

from dlcore.nn.activations import Dropout, Flatten, ReLU, ScaledTanh, Sigmoid, Tanh
from dlcore.nn.contrast import GlobalContrastNorm, LocalContrastNorm
from dlcore.nn.convolutions import Conv1d, ConvTranspose2d, LocallyConnected2d, TableConv2d
from dlcore.nn.energy import RBF, RBM
from dlcore.nn.ensemble import Ensemble
from dlcore.nn.linear import Conv2d, Linear
from dlcore.nn.module import Buffer, Module, Sequential
from dlcore.nn.normalization import BatchNorm1d, BatchNorm2d, LocalResponseNorm
from dlcore.nn.pooling import (
    AdaptiveAvgPool2d,
    AvgPool2d,
    LPPool2d,
    MaxPool2d,
    MaxUnpool2d,
    Subsampling2d,
)
from dlcore.nn.recurrent import LSTM, RNN, Embedding, FinalState
from dlcore.nn.residual import Residual

__all__ = [
    "LSTM",
    "RBF",
    "RBM",
    "RNN",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "Buffer",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Embedding",
    "Ensemble",
    "FinalState",
    "Flatten",
    "GlobalContrastNorm",
    "LPPool2d",
    "Linear",
    "LocalContrastNorm",
    "LocalResponseNorm",
    "LocallyConnected2d",
    "MaxPool2d",
    "MaxUnpool2d",
    "Module",
    "ReLU",
    "Residual",
    "ScaledTanh",
    "Sequential",
    "Sigmoid",
    "Subsampling2d",
    "TableConv2d",
    "Tanh",
]
