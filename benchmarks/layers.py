"""Time a compiled training step of each classic layer against PyTorch's.

    python benchmarks/layers.py                  all of them
    python benchmarks/layers.py LSTM --explain   each kernel's time

A step is the layer, a squared error, the gradients of its weights and of its input, and SGD on
both. Both sides start from equal values, and their losses must agree over three steps. Where
PyTorch has no such layer, only dlcore's time is given.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from peers import LR, Work
from step import race, turn

import dlcore as dl
from dlcore import nn

CHECK_FALL = 0.02  # the share by which the check's first step should lower the loss
MAPS, TOKENS, STEPS = (64, 28, 28, 32), (64, 100), (28, 64, 28)
CHECKERBOARD = np.indices((32, 32)).sum(0) % 2

# name: (the layer's arguments, the shape of its input)
CASES: dict[str, tuple[tuple[Any, ...], tuple[int, ...]]] = {
    "Conv1d": ((64, 128, 5, 1, 2), (64, 100, 64)),
    "ConvTranspose2d": ((64, 32, 4, 2, 1), (64, 14, 14, 64)),
    "LPPool2d": ((2, 2), MAPS),
    "MaxUnpool2d": ((2,), MAPS),
    "Embedding": ((10_000, 128), TOKENS),
    "RNN": ((28, 128), STEPS),
    "LSTM": ((28, 128), STEPS),
    "LocallyConnected2d": ((8, 16, 14, 3), (64, 14, 14, 8)),
    "TableConv2d": ((CHECKERBOARD, 5), (64, 14, 14, 32)),
    "Subsampling2d": ((32,), MAPS),
    "GlobalContrastNorm": ((), MAPS),
    "LocalContrastNorm": ((), MAPS),
    "ScaledTanh": ((), MAPS),
    "RBF": ((84, 10), (128, 84)),
    "RBM": ((784, 500), (128, 784)),
}


def forward_of(library: Any, name: str, layer: Any) -> Callable[[Any], Any]:
    if name == "MaxUnpool2d":
        pool = library.MaxPool2d(2, return_indices=True)
        return lambda x: layer(*pool(x))
    return (lambda x: layer(x)[0]) if name in ("RNN", "LSTM") else layer


def our_step(name: str, layer: nn.Module, array: np.ndarray, lr: float) -> Work:
    x, forward = dl.tensor(array), forward_of(nn, name, layer)
    is_rbm = name == "RBM"
    inputs = [] if is_rbm or array.dtype.kind != "f" else [x]
    opt = dl.optim.SGD([*layer.parameters(), *inputs], lr)

    @dl.compile
    def step() -> dl.Tensor:
        with dl.training():
            if is_rbm:
                grads, loss = layer.contrastive_divergence(x)
            else:
                loss = ((forward(x) - 1) ** 2).mean()
                grads = dl.grad(loss, opt.parameters)
            opt.update(grads)
        return loss

    def work() -> float:
        return step().item()

    work.compiled = step
    return work


def their_step(name: str, ours: nn.Module, array: np.ndarray, lr: float, nhwc: bool) -> Work:
    layer, x = getattr(torch.nn, name)(*CASES[name][0]), torch.tensor(array)
    for mine, theirs in zip(ours.parameters(), layer.parameters(), strict=True):
        weight = mine.numpy() if name == "Embedding" else mine.numpy().T
        theirs.data.copy_(torch.tensor(weight.swapaxes(2, 3) if weight.ndim == 4 else weight))
    if name.endswith(("1d", "2d")):
        x = x.movedim(-1, 1) if nhwc else x.movedim(-1, 1).contiguous()
        layer = layer.to(memory_format=torch.channels_last) if nhwc else layer
    inputs = [x.requires_grad_()] if x.is_floating_point() else []
    opt = torch.optim.SGD([*layer.parameters(), *inputs], lr, fused=True)
    forward = forward_of(torch.nn, name, layer)
    target = torch.ones_like(forward(x))

    def work() -> float:
        opt.zero_grad()
        loss = torch.nn.functional.mse_loss(forward(x), target)
        loss.backward()
        opt.step()
        return loss.item()

    return work


def works_of(name: str, lr: float) -> dict[str, Work]:
    dl.seed(0)
    (arguments, shape), rng = CASES[name], np.random.default_rng(0)
    layer = getattr(nn, name)(*arguments)
    array = rng.integers(10_000, size=shape) if shape == TOKENS else rng.random(shape, np.float32)
    layouts = {"torch": False} | ({"torch-nhwc": True} if name.endswith("2d") else {})
    works = {"dlcore": our_step(name, layer, array, lr)}
    if hasattr(torch.nn, name):
        works |= {who: their_step(name, layer, array, lr, nhwc) for who, nhwc in layouts.items()}
    return works


def check(name: str) -> None:
    """At the first rate that moves the loss enough to show a wrong gradient."""
    for lr in 10.0 ** np.arange(-3, 7):
        losses = {who: [work() for _ in range(3)] for who, work in works_of(name, lr).items()}
        ours = np.array(losses.pop("dlcore"))
        if abs(ours[0] - ours[1]) > CHECK_FALL * ours[0]:
            for who, theirs in losses.items():
                np.testing.assert_allclose(ours, theirs, 1e-4, err_msg=f"{name} in {who}")
            return
    raise AssertionError(f"no rate moves the loss of {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("layers", nargs="*", help=f"of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--explain", action="store_true")
    args = parser.parse_args()

    dl.set_device("cpu")
    torch.set_num_threads(dl.get_threads())
    print(f"on {dl.describe_device()}, {dl.get_threads()} threads")
    for name in args.layers or CASES:
        works = works_of(name, LR)
        if len(works) > 1:
            check(name)
            line = race(works, args.rounds)
        else:
            works["dlcore"]()
            line = f"{'':<21} ms: dlcore {turn(works['dlcore']) * 1e3:.4g}"
        print(f"{name:<20}{line}", flush=True)
        if args.explain:
            print(works["dlcore"].compiled.explain())


if __name__ == "__main__":
    main()
