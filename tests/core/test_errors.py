"""Bad input to each public function gives one of dlcore's errors, which names the cause."""

import pickle

import numpy as np
import pytest

import dlcore as dl
from dlcore import nn, optim
from dlcore.losses import cross_entropy, mse

# Each line is a call, then a part of its message.
TABLE = """
dl.set_device("gpu")                            | choose auto, cuda
dl.set_precision("fp8")                         | choose fp32
dl.set_precision("bf16")                        | has no bf16
dl.set_threads(0)                               | from 1 to
dl.seed(-1)                                     | seed must be
dl.seed(1.5)                                    | seed must be
dl.compile(3)                                   | takes a function
dl.compile(dl.relu)(np.ones((0, 3)))            | would be empty
dl.compile(dl.relu)(np.array(["a"]))            | real numbers
dl.compile(lambda: dl.seed(0))()                | outside the compiled
dl.check_gradients(dl.relu, [1, 2])             | floating-point input
dl.tensor([[1, 2], [3]])                        | do not form an array
dl.tensor([])                                   | would be empty
dl.tensor(None)                                 | real numbers
dl.tensor("1", float)                           | real numbers
dl.tensor([1j], "float32")                      | real numbers
dl.tensor([2**40])                              | do not fit in int32
dl.tensor([300], "uint8")                       | do not fit in uint8
dl.tensor([np.nan], int)                        | do not fit in int32
dl.tensor(np.ma.masked_equal([1, 2], 2))        | masked
dl.tensor([1], "float16")                       | cannot be float16
x.astype("real")                                | cannot be real
x.assign(np.ones(3))                            | cannot assign shape (3,)
pixels.assign([0.5, 1])                         | use .astype()
pixels.assign([256, 1])                         | do not fit in uint8
x.__setitem__(0, 1)                             | assign
setattr(x, "data", np.ones((3, 2)).T)           | assign
x.item()                                        | only one element
bool(x)                                         | only one element
x + dl.ones(2)                                  | (2, 3) and (2,) do not broadcast
x + "1"                                         | real numbers
x & x                                           | integers and booleans
pixels + 300                                    | does not fit in uint8
pixels.astype("uint32") < dl.arange(2)          | uint32 and int32
x @ x                                           | cannot multiply (2, 3) by (2, 3)
x.reshape(4, -1)                                | cannot reshape
x.reshape(2.0, 3)                               | whole numbers
x.transpose(0)                                  | each of the 2 axes
x.sum(2)                                        | axis 2
x.sum((0, 0))                                   | repeated axis
x.argmax((0, 1))                                | axis
dl.zeros(2**16, "uint16").sum()                 | could overflow
x[2]                                            | out of range
x[0, 0, 0]                                      | too many indices
x[..., ...]                                     | too many indices
x[1.5]                                          | an index is made of
x[:1.5]                                         | takes integers
x[1:1]                                          | would be empty
x[[2]].numpy()                                  | out of range
x[x > 0]                                        | dl.where
x[[0, 1], [0, 1]]                               | one array of row numbers
x.sum()[[0]]                                    | no rows
dl.zeros((2, -1))                               | needs an element
dl.zeros(2, 3)                                  | shape as one argument
dl.rand(2, 3)                                   | shape as one argument
dl.randn(2, 3)                                  | shape as one argument
dl.rand(2, x.sum())                             | tensor of integers
dl.clip(x, 0, None)                             | dl.maximum
pickle.dumps(nn.Linear(2, 3))                   | dl.save
dl.with_gradient(x, x, lambda g: [g])           | list of inputs
dl.ones((2.5,))                                 | whole numbers
dl.full(2, 2**31, int)                          | does not fit
dl.full(2, "a")                                 | real numbers
dl.arange(2.5)                                  | whole numbers
dl.rand("2")                                    | whole numbers
dl.broadcast_to(x, (3, 3))                      | does not broadcast
dl.softmax(pixels)                              | needs floats
dl.log_softmax(x, 5)                            | axis
dl.pad(x, 1)                                    | 2 pairs
dl.pad(x, (1, 1))                               | 2 pairs
dl.pad(x, [(0, 0), (-1, 0)])                    | 0 or more
dl.concatenate([])                              | nothing to
dl.concatenate([x, x.T])                        | must agree
dl.concatenate(x, x)                            | axis
dl.stack([x, x.T])                              | one shape
dl.conv2d(images, x)                            | (height, width, in / groups, out)
dl.conv2d(images, dl.ones((1, 1, 3, 2)), x)     | bias needs shape (2,)
dl.max_pool2d(images, 9)                        | does not fit
dl.max_pool2d(images, 2, 1, 1, 9)               | step over
dl.avg_pool2d(x, 2)                             | (batch, height, width, channels)
nn.Conv2d(5, 4, 3)(images)                      | x.transpose(0, 2, 3, 1)
nn.Conv2d(1, 4, 3)(images[..., 0])              | x[..., None]
nn.Conv2d(3, 4, 0)                              | kernel_size must be
nn.Conv2d(3, 4, 3, groups=2)                    | must divide
nn.Conv2d(3, 4, 3, 2, "same")                   | stride of 1
nn.Conv2d(3, 4, 3, padding="full")              | padding must be
nn.Conv2d(3, 4, 3, padding=np.ones(2, int))     | padding must be
nn.Linear(3.0, 4)                               | in_features must be
nn.Linear(4, 2)(x)                              | takes 4 features
nn.MaxPool2d(2, padding=2)                      | at most half
nn.AvgPool2d((2, 2, 2))                         | one or two integers
nn.AdaptiveAvgPool2d(0)                         | output_size
nn.BatchNorm2d(5)(images)                       | NCHW
nn.BatchNorm1d(2)(x)                            | takes (batch, 2)
nn.BatchNorm1d(2, momentum=None)                | momentum must be
nn.LocalResponseNorm(4)                         | must be odd
nn.LocalResponseNorm(5, k=-1)                   | k must be
nn.Dropout(50)                                  | from 0 to 1
nn.Dropout("0.5")                               | from 0 to 1
nn.Flatten()(x[0])                              | axis
nn.Flatten(2, 1)(images)                        | start_dim comes after
nn.Sequential(nn.ReLU)                          | nn.ReLU()
nn.Sequential([nn.ReLU()])                      | takes layers
nn.Module()(x)                                  | needs a forward
cross_entropy(x, x)                             | not one-hot
cross_entropy(x, [[0], [1]])                    | labels[..., 0]
cross_entropy(images, dl.ones((2, 7, 3), int))  | transpose the logits
cross_entropy(x, [0.0, 1.0])                    | must be integers
cross_entropy(x, [0, 1], [1, 2])                | each of 3 classes
cross_entropy(x, [0, 1], label_smoothing=2)     | from 0 to 1
mse(x, x, reduction="avg")                      | reduction must be
dl.recording()(dl.grad)(x, x)                   | take its .mean()
dl.recording()(dl.grad)(x.sum(), pixels)        | floating-point
optim.SGD([])                                   | list of Tensors
optim.SGD([x, x])                               | twice
optim.SGD([x], lr=-1)                           | lr must be
optim.SGD([x], lr=optim.cosine(1, 9))           | lr must be
optim.SGD([x], dampening=2)                     | dampening must be
optim.SGD([x], nesterov=True)                   | needs momentum
optim.Adam([x], betas=0.9)                      | two numbers
optim.AdamW([x], betas=(0.9, 1))                | beta2 must be
optim.Adam([x], betas=(0.9, 1 - 1e-9))          | beta2 must be
optim.SGD([x]).update([x])                      | dl.training()
dl.training()(optim.SGD([x]).update)([x.T])     | one gradient for each
optim.SGD(nn.Linear(2, 3))                      | model.parameters()
optim.clip_grad_norm([x], 0)                    | above 0
optim.clip_grad_value([x], -1)                  | above 0
optim.one_cycle(0.1, 0)                         | total_steps must be
optim.one_cycle(0.1, 9, pct_start=30)           | from 0 to 1
optim.one_cycle(0.1, 9, div_factor=0)           | above 0
optim.cosine(float("nan"), 9)                   | lr must be
optim.step_decay(0.1, 2.5)                      | step_size must be
"""
ROWS = [[part.strip() for part in line.split(" | ")] for line in TABLE.strip().splitlines()]


@pytest.mark.parametrize(("call", "message"), ROWS, ids=[call for call, _ in ROWS])
def test_bad_input(call, message):
    dl.set_device("numpy")
    names = {"np": np, "nn": nn, "optim": optim, "cross_entropy": cross_entropy, "mse": mse}
    names |= {"dl": dl, "pickle": pickle, "x": dl.ones((2, 3)), "images": dl.ones((2, 5, 7, 3))}
    with pytest.raises(dl.Error) as caught:
        eval(call, names | {"pixels": dl.ones(2, "uint8")})
    assert message in str(caught.value)
