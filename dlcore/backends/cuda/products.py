"""Convolution, its gradients and dense layers, each written as matrix products of views."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace

from dlcore.backends.cuda.layout import Digit, Indexer, View, length, merged
from dlcore.core.spec import Shape, Spec, ceil_div, round_up
from dlcore.ops.conv import Conv, ConvInputGrad
from dlcore.ops.matmul import MatMul
from dlcore.ops.window import Window

SPLIT_UNIT = 64  # a split's depth is a multiple of every tile's, so tiles cannot change a sum


@dataclass(frozen=True)
class Gemm:
    """c = a @ b.T, for each group: the columns of both operands are the depth."""

    a: View
    b: View
    c: View

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """(groups, rows, columns, depth)."""
        return length(self.a.groups), length(self.a.rows), length(self.b.rows), self.depth

    @property
    def depth(self) -> int:
        return length(self.a.columns)

    def per_split(self, splits: int) -> int:
        return round_up(ceil_div(self.depth, splits), SPLIT_UNIT)


def count_splits(gemms: tuple[Gemm, ...]) -> int:
    """Into how many parts to cut the depth, so that a large card is full. By shape alone."""
    tiles = sum(g * ceil_div(m, 128) * ceil_div(n, 128) for g, m, n, _ in (x.sizes for x in gemms))
    deepest = max(gemms, key=lambda gemm: gemm.depth)
    if deepest.depth < 1024:
        return 1
    wanted = max(1, min(264 // tiles, deepest.depth // 256, 128))
    return ceil_div(deepest.depth, deepest.per_split(wanted))


def _matrix(shape: Shape, transposed: bool = False) -> View:
    view = View(merged([Digit(shape[0], shape[1])]), merged([Digit(shape[1], 1)]))
    return view.transposed if transposed else view


def matmul(op: MatMul, a: Spec, b: Spec) -> Gemm:
    result = _matrix(op.sizes(a, b)[:2])
    return Gemm(_matrix(a.shape, op.transpose_a), _matrix(b.shape, not op.transpose_b), result)


@dataclass(frozen=True)
class Layer:
    """The three matrices of a convolution: maps = patches @ filters."""

    conv: Conv
    images: Shape
    weights: Shape

    @property
    def maps(self) -> Shape:
        return self.images[0], *self.conv.window.output(self.images), self.weights[3]

    @property
    def is_packed(self) -> bool:
        """Whether each stride x stride block of pixels is first made into one deep pixel.

        Three channels cannot be copied in vectors, and padding them to eight would mostly
        multiply zeros. AlexNet's 11 x 11 x 3, stride 4, becomes 3 x 3 x 48, of which 84% is real.
        """
        window, channels = self.conv.window, self.images[3]
        padded = math.prod(map(round_up, window.size, window.stride))
        return (
            (self.conv.groups, window.dilation) == (1, (1, 1))
            and channels % 4 != 0
            and math.prod(window.stride) * channels % 4 == 0
            and padded < 1.5 * math.prod(window.size)
        )

    def packing(self) -> tuple[View, Shape]:
        """Where each element of the packed images comes from, and their shape."""
        window, x = self.conv.window, Indexer(self.images, down=1)
        (sy, sx), (top, left) = window.stride, window.before
        taps = map(ceil_div, window.size, window.stride)
        height, width = (count + reach - 1 for count, reach in zip(self.maps[1:3], taps))
        order = [x(0), x(1, height, sy), x(2, width, sx), x(1, sy), x(2, sx), x(3)]
        shape = (self.images[0], height, width, sy * sx * self.images[3])
        return x.view([], order, [], (-top, -left)), shape

    def _pixels(self, x: Indexer, window: Window, pool: Window | None) -> list[Digit]:
        """Output pixels in the order of the product's rows: a pool's window comes last."""
        (sy, sx), (py, px) = window.stride, pool.size if pool else (1, 1)
        height, width = self.maps[1] // py, self.maps[2] // px
        return [x(0), x(1, height, sy * py), x(2, width, sx * px), x(1, py, sy), x(2, px, sx)]

    def patches(self, pool: Window | None = None) -> View:
        window, shape, groups = self.conv.window, self.images, self.conv.groups
        if self.is_packed:
            down, across = map(ceil_div, window.size, window.stride)
            window, shape = Window((down, across)), self.packing()[1]
        x, ins = Indexer(shape, down=1), shape[3] // groups
        taps = [x(1 + i, window.size[i], window.dilation[i]) for i in (0, 1)]
        corner = (-window.before[0], -window.before[1])
        pixels = self._pixels(x, window, pool)
        return x.view(pixels, [*taps, x(3, ins)], [x(3, groups, ins)], corner)

    def filters(self) -> View:
        w, outs = Indexer(self.weights, down=0), self.weights[3] // self.conv.groups
        taps = [w(0), w(1)]
        if self.is_packed:  # taps past the window's edge are outside the view's bounds
            (height, width), (sy, sx) = self.conv.window.size, self.conv.window.stride
            taps = [w(0, ceil_div(height, sy), sy), w(1, ceil_div(width, sx), sx)]
            taps += [w(0, sy), w(1, sx)]
        return w.view([*taps, w(2)], [w(3, outs)], [w(3, self.conv.groups, outs)])

    def outputs(self, pool: Window | None = None) -> View:
        shape = (self.maps[0], *pool.output(self.maps), self.maps[3]) if pool else self.maps
        y, outs = Indexer(shape, down=1), shape[3] // self.conv.groups
        return y.view([y(0), y(1), y(2)], [y(3, outs)], [y(3, self.conv.groups, outs)])

    def forward(self, pool: Window | None = None) -> Gemm:
        return Gemm(self.patches(pool), self.filters().transposed, self.outputs(pool))

    def weight_grad(self) -> Gemm:
        return Gemm(self.patches().transposed, self.outputs().transposed, self.filters())


def can_pool_in_product(window: Window) -> bool:
    """Whether windows tile the maps, and none straddles the 16 rows that a warp writes at once."""
    is_tiling = window == Window(window.size, window.size)
    return is_tiling and math.prod(window.size) in (2, 4, 8, 16)


@dataclass(frozen=True)
class Phases:
    """Along one axis, neighbouring remainders of (position + padding) / stride with like taps."""

    first: int
    count: int
    taps: int  # how many reach each position
    first_tap: int  # of the first remainder; the next remainder's is the next tap
    back: int  # how many windows before the position's own that tap's window lies


def _phases(size: int, stride: int, dilation: int) -> list[Phases]:
    found: list[Phases] = []
    for phase in range(stride):
        taps = [tap for tap in range(size) if tap * dilation % stride == phase]
        first_tap = taps[0] if taps else phase
        new = Phases(phase, 1, len(taps), first_tap, first_tap * dilation // stride)
        last = found[-1] if found else None
        follows = last and (last.taps, last.first_tap + last.count) == (new.taps, first_tap)
        if last and follows and (last.back == new.back or not taps):
            found[-1] = replace(last, count=last.count + 1)
        else:
            found.append(new)
    return found


def input_grad(op: ConvInputGrad, grad: Shape, weights: Shape) -> tuple[Gemm, ...]:
    """Products that fill the gradient between them, with no work on a stride's zeros.

    A pixel is reached only by the taps that match its phase under the stride. Phases with equally
    many taps read the same gradients, so they are further columns of one product.
    """
    window = op.conv.window
    both = itertools.product(*map(_phases, window.size, window.stride, window.dilation))
    gemms = [_phase_gemm(op, grad, weights, phases) for phases in both]
    return tuple(gemm for gemm in gemms if gemm)


def _phase_gemm(
    op: ConvInputGrad, grad: Shape, weights: Shape, phases: tuple[Phases, ...]
) -> Gemm | None:
    window, groups = op.conv.window, op.conv.groups
    x, y, w = Indexer(op.shape, down=1), Indexer(grad, down=1), Indexer(weights, down=0)
    ins, outs = weights[2], weights[3] // groups
    x_rows, y_rows = [x(0)], [y(0)]
    x_columns, y_taps, w_columns, w_taps, x_corner, y_corner = [], [], [], [], [], []
    for i, phase in enumerate(phases):
        stride, pad = window.stride[i], window.before[i]
        shared = math.gcd(stride, window.dilation[i])
        first = ceil_div(pad - phase.first - phase.count + 1, stride)
        count = (op.shape[1 + i] - 1 + pad - phase.first) // stride - first + 1
        if count < 1:
            return None
        x_rows.append(x(1 + i, count, stride))
        x_columns.append(x(1 + i, phase.count))
        x_corner.append(first * stride + phase.first - pad)
        y_rows.append(y(1 + i, count))
        y_taps.append(y(1 + i, phase.taps, -window.dilation[i] // shared))
        y_corner.append(first - phase.back)
        w_columns.append(w(i, phase.count))
        w_taps.append(w(i, phase.taps, stride // shared))
    w_corner = (phases[0].first_tap, phases[1].first_tap)
    return Gemm(
        y.view(y_rows, [*y_taps, y(3, outs)], [y(3, groups, outs)], (y_corner[0], y_corner[1])),
        w.view([*w_columns, w(2)], [*w_taps, w(3, outs)], [w(3, groups, outs)], w_corner),
        x.view(x_rows, [*x_columns, x(3, ins)], [x(3, groups, ins)], (x_corner[0], x_corner[1])),
    )
