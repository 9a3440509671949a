"""The table of operation cases that every backend must pass.

Batch, height, width and channels all differ, and sizes are ragged, so that no index fault or
vector tail can hide. Formulas are grouped, since a compiled group is one kernel.
"""

import numpy as np

import dlcore as dl
from dlcore import nn
from dlcore.core.tensor import apply
from dlcore.ops.image import Sample
from dlcore.ops.matmul import MatMul
from dlcore.ops.random import fold
from dlcore.ops.reduce import WindowSum
from tests.ops.check import Case, check_case

__all__ = ["CASES", "Case", "check_case"]

rng = np.random.default_rng(0)
NAN, INF = np.nan, np.inf
RAGGED = (3, 37)
IMAGES = (2, 9, 11, 5)


def uniform(low, high, shape=RAGGED):
    return rng.uniform(low, high, shape).astype(np.float32)


def integers(low, high, shape=RAGGED, dtype=np.int32):
    return rng.integers(low, high, shape).astype(dtype)


def floats(*values):
    return np.array(values, np.float32)


def forward(name, function, inputs, **options):
    return Case(name, function, inputs, gradients=False, **options)


def conv(name, images, kernel, maps, after=lambda y: y, **settings):
    weight = (*kernel, images[3] // settings.get("groups", 1), maps)
    return Case(
        f"conv-{name}",
        lambda x, w, b: after(dl.conv2d(x, w, b, **settings)),
        [images, weight, (maps,)],
    )


def pool(name, function, images, *settings, smooth=True, **options):
    return Case(name, lambda x: function(x, *settings, **options), [images], smooth=smooth)


def sample(name, images, clamp=False, shifts=False):
    maps = np.array([[1.1, 0.2, -1.3], [-0.3, -0.9, 9.4]], np.float32) + uniform(
        -0.2, 0.2, (4, 2, 3)
    )
    inputs = [images, np.array([1, 0, 7, -1], np.int32), maps] + [(4, 7, 13, 2)] * shifts
    return forward(name, lambda *xs: apply(Sample(7, 13, clamp), *xs), inputs, float64=False)


def in_training(layer):
    def run(x, *values):
        made = layer()
        made.weight, made.bias = values
        with dl.training():
            return made(x)

    return run


def cross_entropy(name, shape, **options):
    labels = integers(0, shape[-1], shape[:-1])
    return Case(name, lambda x, y: dl.losses.cross_entropy(x, y, **options), [shape, labels])


SPECIAL = floats(NAN, INF, -INF, 0, -0.0, 1, -1, 0.5)
PAIRS = [np.repeat(SPECIAL, len(SPECIAL)), np.tile(SPECIAL, len(SPECIAL))]
TIES = integers(-2, 3, IMAGES, np.float32)
HOLES = np.where(uniform(0, 1, IMAGES) < 0.05, NAN, np.where(TIES < 1, -INF, TIES))

POINTWISE = [
    Case("arithmetic", lambda a, b: (a + b, a - b, a * b, a / b, -a), [RAGGED, uniform(0.5, 2)]),
    Case("numbers", lambda x: (2 - x, x * 0.1, 3 / (abs(x) + 1), x**2, x**3), [RAGGED]),
    Case("power", lambda a, b: (a**b, a**-1.5, 2**b, a**0.5), [uniform(0.2, 3), RAGGED]),
    Case("power-negative-base", lambda x: (x**5, x**-2.0), [uniform(-2, -0.5)]),
    Case("exp-log", lambda x: (dl.exp(x), dl.log(x), dl.sqrt(x)), [uniform(0.01, 5)]),
    Case("sin-cos-floor", lambda x: (dl.sin(x), dl.cos(x), dl.floor(x)), [uniform(-20, 20)]),
    Case("activations", lambda x: (dl.tanh(x), dl.sigmoid(x), dl.relu(x)), [uniform(-6, 6)]),
    Case("relu", dl.relu, [IMAGES]),
    Case("tanh-near-zero", dl.tanh, [uniform(-1e-4, 1e-4)]),
    Case(
        "extremes",
        lambda a, b: (dl.maximum(a, b), dl.minimum(a, b), dl.clip(a, -0.5, 1), abs(a)),
        [RAGGED, RAGGED],
    ),
    Case(
        "ties",
        lambda a, b: (dl.maximum(a, b), dl.minimum(a, b), abs(a), dl.relu(a)),
        [TIES, TIES[::-1]],
        smooth=False,
    ),
    Case("where", dl.where, [uniform(0, 1, (37,)) < 0.5, RAGGED, (3, 1)]),
    Case("broadcast-bias", lambda x, b: x * b + b, [IMAGES, (5,)]),
    Case("broadcast-both", lambda a, b: a * b, [(2, 1, 19, 1), (3, 1, 5)]),
    Case("broadcast-scalar", lambda x, s: (x * s, s + 1), [RAGGED, np.array(1.5, np.float32)]),
    Case("broadcast-to", lambda x: dl.broadcast_to(x, (2, 3, 37)), [(3, 1)]),
    Case("long", lambda a, b: a * b + a, [(70_001,), (70_001,)]),
    forward("comparisons", lambda a, b: (a < b, a <= b, a > b, a >= b, a == b, a != b), PAIRS),
    forward(
        "special-values",
        lambda a, b: (dl.maximum(a, b), dl.minimum(a, b), a / b, dl.isfinite(a), dl.relu(a), a**b),
        PAIRS,
    ),
    forward(
        "special-functions",
        lambda x: tuple(f(x) for f in (dl.exp, dl.log, dl.sqrt, dl.tanh, dl.sigmoid, dl.sin)),
        [SPECIAL],
    ),
    forward("saturation", lambda x: (dl.tanh(x), dl.sigmoid(x)), [floats(-1e30, -200, 90, 1e30)]),
    forward(
        "int32",
        lambda a, b: (a + b, a * b, -a, abs(a), dl.maximum(a, b), a < b, a & b, a | b, a ^ b, ~a),
        [integers(-999, 999), integers(-999, 999)],
    ),
    forward(
        "unsigned",
        lambda a, b: (a + b, a > 200, a / 255, dl.minimum(a, b), b < 2**31 + 5),
        [integers(0, 256, dtype=np.uint8), integers(0, 2**32, dtype=np.uint32)],
    ),
    forward(
        "booleans",
        lambda a, b: (a & b, a | b, a ^ b, ~a, a == b, a + b, a * 0.5),
        [uniform(0, 1) < 0.5, uniform(0, 1) < 0.5],
    ),
    forward(
        "casts",
        lambda x, n: (
            *(x.astype(int), x.astype(bool), abs(x).astype("uint8")),
            *(n.astype(float), n.astype(bool), n.astype("uint8"), n.astype("uint16")),
        ),
        [uniform(-200, 200), integers(-300, 300)],
    ),
    forward("fills", lambda: (dl.arange(37), dl.full((3, 5), 2.5), dl.zeros(7, int)), []),
    forward(
        "random",
        lambda key: (dl.rand(RAGGED, key), dl.randn(RAGGED, key), fold(key, dl.arange(5))),
        [np.array(12345, np.uint32)],
    ),
]

REDUCTIONS = [
    Case("sum-all", lambda x: x.sum(), [uniform(0, 1, IMAGES)]),
    Case("sum-long", lambda x: x.sum(), [uniform(0, 1, (300_007,))], smooth=False),
    Case("sum-first", lambda x: x.sum(0), [(1003, 37)]),
    Case("sum-middle", lambda x: x.sum((1, 2)), [IMAGES]),
    Case("sum-last", lambda x: x.sum(-1, keepdims=True), [(7, 1003)]),
    Case("sum-apart", lambda x: x.sum((0, 2)), [IMAGES]),
    Case("mean-var", lambda x: (x.mean((0, 1, 2)), x.var((0, 1, 2))), [IMAGES]),
    Case("max-min", lambda x: (x.max(-1), x.min(0), x.max()), [(5, 19, 7)]),
    Case("max-ties", lambda x: (x.max(1), x.argmax(1), x.argmax()), [TIES], smooth=False),
    forward("max-nan", lambda x: (x.max(2), x.min(-1), x.argmax(-1)), [HOLES]),
    forward(
        "reduce-integers",
        lambda n: (n.sum(0), n.max(1), n.min(), (n > 0).sum()),
        [integers(-99, 99)],
    ),
    Case("softmax", lambda x: (dl.softmax(x), dl.log_softmax(x, 0)), [(7, 19)]),
    Case("window-sum", lambda x: apply(WindowSum(5), x), [(2, 3, 4, 19)]),
    Case("window-sum-wide", lambda x: apply(WindowSum(7), x), [(5, 2)]),
]

SHAPES = [
    Case("reshape", lambda x: x.reshape(-1, 55) * 2, [IMAGES]),
    Case("transpose", lambda x: x.transpose(0, 3, 1, 2), [IMAGES]),
    Case("transpose-matrix", lambda x: x.T, [(37, 19)]),
    Case("slice", lambda x: x[1, 2:8:3, ::-2, None], [IMAGES]),
    Case("slice-last", lambda x: x[..., 1:4], [IMAGES]),
    Case("take", lambda x, rows: x[rows], [(5, 3, 7), np.array([[4, 0, -1], [2, 2, 4]], np.int32)]),
    Case("pad", lambda x: dl.pad(x, [(0, 0), (1, 2), (3, 0), (0, 1)]), [IMAGES]),
    Case("concatenate", lambda *xs: dl.concatenate(xs, 1), [(2, 3, 5), (2, 1, 5), (2, 7, 5)]),
    Case("stack", lambda *xs: dl.stack(xs, -1), [RAGGED, RAGGED]),
    forward(
        "move-bytes",
        lambda x: (x.transpose(3, 1, 2, 0), x[:, ::2], x[[1, 1, 0]], dl.concatenate([x, x], 2)),
        [integers(0, 256, IMAGES, np.uint8)],
    ),
]

PRODUCTS = [
    Case("matmul", dl.matmul, [(13, 29), (29, 7)]),
    Case("matmul-tiles", dl.matmul, [(131, 300), (300, 77)]),
    Case("matmul-one-row", dl.matmul, [(1, 301), (301, 70)]),
    Case("matmul-vector", dl.matmul, [(2, 5, 19), (19,)]),
    Case("matmul-both-transposed", lambda a, b: apply(MatMul(True, True), a, b), [(9, 5), (21, 9)]),
    Case("dense-relu", lambda x, w, b: dl.relu(x @ w + b), [(17, 33), (33, 10), (10,)]),
    conv("plain", IMAGES, (3, 3), 7),
    conv("padded", IMAGES, (3, 3), 19, padding=1),
    conv("one-by-one", IMAGES, (1, 1), 17),
    conv("oblong", IMAGES, (2, 5), 3, stride=(2, 1), padding=(0, 3)),
    conv("strided", (3, 10, 13, 4), (3, 3), 6, stride=2, padding=1),
    conv("stride-past-kernel", IMAGES, (2, 1), 3, stride=3),
    conv("dilated", IMAGES, (3, 2), 4, padding=2, dilation=(2, 3)),
    conv("same-even", IMAGES, (4, 2), 3, padding="same"),
    conv("grouped", (2, 7, 9, 6), (3, 3), 10, padding=1, groups=2),
    conv("depthwise", (2, 7, 9, 19), (3, 3), 19, stride=2, padding=1, groups=19),
    conv("depthwise-doubled", (2, 7, 9, 3), (3, 3), 6, groups=3),
    conv(
        "everything", (3, 12, 10, 6), (3, 2), 9, stride=(2, 3), padding=(2, 1), dilation=2, groups=3
    ),
    conv("whole-image", (3, 5, 4, 6), (5, 4), 21),
    conv("one-image", (1, 6, 7, 2), (3, 3), 1, padding=1),
    conv("wide", (2, 6, 7, 35), (3, 3), 70, padding=1),
    conv("wide-five", (2, 7, 9, 32), (5, 5), 48, padding=2),
    conv("large-kernel", (2, 27, 31, 3), (11, 11), 18, stride=4, padding=2),
    conv("relu-pool", (19, 12, 14, 1), (5, 5), 6, lambda y: dl.max_pool2d(dl.relu(y), 2)),
    conv("pool-widens", (3, 7, 3, 2), (3, 3), 5, lambda y: dl.max_pool2d(y, 2, 1, 1)),
    conv("relu-pool-overlap", IMAGES, (3, 3), 17, lambda y: dl.max_pool2d(dl.relu(y), 3, 2)),
]

POOLS = [
    pool("max-pool", dl.max_pool2d, IMAGES, 2),
    pool("max-pool-overlap", dl.max_pool2d, (3, 9, 12, 19), 3, 2, 1),
    pool("max-pool-oblong", dl.max_pool2d, IMAGES, (2, 3), (3, 1), dilation=(2, 1)),
    pool("max-pool-ceil", dl.max_pool2d, (2, 8, 11, 3), 3, 2, ceil_mode=True),
    pool("max-pool-large", dl.max_pool2d, (2, 18, 19, 3), 17, 1),
    pool("max-pool-ties", dl.max_pool2d, TIES, 3, 2, 1, smooth=False),
    pool("max-pool-nan", dl.max_pool2d, HOLES, 2, 1, 1, smooth=False),
    pool("avg-pool", dl.avg_pool2d, IMAGES, 2),
    pool("avg-pool-padded", dl.avg_pool2d, (3, 8, 11, 19), 3, 2, 1, ceil_mode=True),
    pool("avg-pool-no-pad-count", dl.avg_pool2d, IMAGES, (3, 2), 1, 1, count_include_pad=False),
    pool("adaptive-pool", dl.adaptive_avg_pool2d, IMAGES, (4, 3)),
    pool("adaptive-pool-global", dl.adaptive_avg_pool2d, IMAGES, 1),
    pool("adaptive-pool-long", dl.adaptive_avg_pool2d, (1, 2, 701, 3), (1, 2)),
    pool("adaptive-pool-up", dl.adaptive_avg_pool2d, (4, 2, 3, 5), 6),
]

SAMPLES = [
    sample("sample-bytes", integers(0, 256, (2, 9, 11, 3), np.uint8)),
    sample("sample-clamped", IMAGES, clamp=True),
    sample("sample-shifted", (2, 9, 11, 1), shifts=True),
]

COMPOSITES = [
    cross_entropy("cross-entropy", (13, 10)),
    cross_entropy(
        "cross-entropy-options", (2, 3, 37), weight=uniform(0.5, 2, 37), label_smoothing=0.1
    ),
    Case("mse", dl.losses.mse, [RAGGED, RAGGED]),
    Case("batch-norm", in_training(lambda: nn.BatchNorm2d(5)), [IMAGES, (5,), (5,)]),
    Case("local-response", nn.LocalResponseNorm(5, alpha=0.7), [(2, 3, 4, 19)]),
    Case("local-response-beta", nn.LocalResponseNorm(3, alpha=1, beta=0.6, k=2), [IMAGES]),
]

CASES = POINTWISE + REDUCTIONS + SHAPES + PRODUCTS + POOLS + SAMPLES + COMPOSITES
