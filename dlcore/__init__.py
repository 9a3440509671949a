"""dlcore: a small, fast deep-learning framework with its own CPU and CUDA kernels."""

from dlcore import data, interop, losses, models, nn, optim, ranks, viz
from dlcore.backends import (
    describe_device,
    get_device,
    get_threads,
    set_device,
    set_precision,
    set_threads,
    synchronize,
)
from dlcore.compiler import compile
from dlcore.core.autograd import grad, with_gradient
from dlcore.core.context import inference, is_training, recording, training
from dlcore.core.errors import DeviceError, DivergedError, Error, InputError, TraceError, UsageError
from dlcore.core.tensor import Tensor, tensor
from dlcore.gradcheck import check_gradients
from dlcore.opcheck import check_op
from dlcore.ops.conv import conv2d, conv_transpose2d
from dlcore.ops.custom import CustomOp
from dlcore.ops.matmul import matmul
from dlcore.ops.pointwise import (
    arange,
    broadcast_to,
    clip,
    cos,
    exp,
    floor,
    full,
    isfinite,
    log,
    maximum,
    minimum,
    ones,
    relu,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
    zeros,
)
from dlcore.ops.pool import adaptive_avg_pool2d, avg_pool2d, max_pool2d, max_unpool2d
from dlcore.ops.random import rand, randn, seed
from dlcore.ops.reduce import log_softmax, softmax
from dlcore.ops.shape import concatenate, pad, stack
from dlcore.reporting import report
from dlcore.trainer import Callback, History, Settings, evaluate, fit, load, predict, save
from dlcore.trainer.pretraining import pretrain
from dlcore.trainer.rates import find_lr
from dlcore.trainer.shipping import export
from dlcore.version import __version__
