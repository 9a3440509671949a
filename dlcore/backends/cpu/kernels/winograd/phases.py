"""Turning strided, dilated and long convolutions into the short, plain ones that Winograd takes.

Along each axis, the pixels are dealt out to phases:
- stride s: every s-th pixel, as s times the channels. 11 taps at stride 4 become 3 taps.
- dilation d: every d-th pixel, as d times the images.
- a long filter: shifted copies, as more channels. 7 taps become 2 copies with 4 taps each.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from dlcore.backends.cpu.builder import Index, View, maximum, where
from dlcore.backends.cpu.kernels.layer import Layer, Maps, Stored
from dlcore.backends.cpu.kernels.move import zero
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.kernels.winograd.passes import Winograd
from dlcore.backends.cpu.kernels.winograd.tiling import MOST_TAPS
from dlcore.backends.cpu.plan import Plan
from dlcore.core.spec import ceil_div
from dlcore.ops.window import Window


@dataclass(frozen=True)
class Deal:
    """Along one axis: which pixel each of `length` places of each phase holds."""

    length: int
    step: int
    images: int = 1  # phases that become images
    copies: int = 1  # phases that become channels
    gap: int = 1
    padding: int = 0

    def pixel(self, place: Index, image: Index, copy: Index) -> Index:
        return place * self.step + image + copy * self.gap - self.padding

    def holders(self, pixels: int) -> list[list[tuple[int, int, int]]]:
        """For each pixel, every (place, image, copy) that holds it."""
        found: list[list[tuple[int, int, int]]] = [[] for _ in range(pixels)]
        for holder in itertools.product(range(self.length), range(self.images), range(self.copies)):
            if 0 <= self.pixel(*holder) < pixels:
                found[self.pixel(*holder)].append(holder)
        return found


Deals = tuple[Deal, ...]  # down and across


def _deals(layer: Layer, axis: int) -> tuple[Deal, Deal, Deal]:
    """Of the images, the weights and the maps."""
    window, outputs = layer.window, (layer.rows, layer.columns)[axis]
    size, stride, dilation = window.size[axis], window.stride[axis], window.dilation[axis]
    copies = min(stride, size) if stride > 1 else ceil_div(size, MOST_TAPS)
    taps = ceil_div(size, stride if stride > 1 else copies)
    gap, places = 1 if stride > 1 else taps, ceil_div(outputs, dilation)
    return (
        Deal(
            places + taps - 1,
            stride * dilation,
            dilation,
            copies,
            gap * dilation,
            window.before[axis],
        ),
        Deal(taps, stride, 1, copies, gap),
        Deal(places, dilation, dilation),
    )


class Phases:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.images, self.weights, self.maps = zip(_deals(layer, 0), _deals(layer, 1))
        down, across = self.images
        self.inner = replace(
            layer,
            window=Window((self.weights[0].length, self.weights[1].length)),
            batch=layer.batch * down.images * across.images,
            height=down.length,
            width=across.length,
            ins=layer.ins * down.copies * across.copies,
            rows=self.maps[0].length,
            columns=self.maps[1].length,
        )
        self.is_dilated = layer.window.dilation != (1, 1)

    @property
    def is_possible(self) -> bool:
        window = self.layer.window
        return all(1 in pair for pair in zip(window.stride, window.dilation))

    def cycles(self, k: Plan) -> float:
        """Of the copying, which mostly waits for memory."""
        inner, layer = self.inner, self.layer
        pieces = inner.height * inner.width * inner.ins // layer.ins
        vectors = pieces * ceil_div(layer.ins, k.lanes)
        vectors += self.is_dilated * inner.pixels * ceil_div(layer.outs, k.lanes)
        weights = 0 if k.has_fixed_weights else inner.patch * layer.outs / k.lanes
        return layer.groups * (inner.batch * vectors + weights) * 8


@dataclass
class PhasedWinograd:
    """Winograd's three kernels, with the dealing before and after them."""

    phases: Phases
    winograd: Winograd

    def forward(self, k: Plan, layer: Layer, images: View, weights: View, out: Output) -> None:
        phases, inner = self.phases, self.phases.inner
        dealt = _deal(k, Stored(images), phases.images, layer.groups)
        with k.preparing():
            filters = self._deal_weights(k, weights)
        maps = (
            k.shared(inner.batch, inner.rows, inner.columns, out.shape[3])
            if phases.is_dilated
            else None
        )
        self.winograd.forward(k, inner, dealt, filters, Output.into(k, maps) if maps else out)
        if maps:
            _gather(k, maps, phases.maps, 1, out)
        k.name += " in phases"

    def input_gradient(self, k: Plan, layer: Layer, maps: Maps, weights: View, out: Output) -> None:
        inner = self.phases.inner
        dealt = k.shared(inner.batch, inner.height, inner.width, inner.groups * inner.ins)
        filters = self._deal_weights(k, weights)
        self.winograd.input_gradient(
            k, inner, self._deal_maps(k, maps), filters, Output.into(k, dealt)
        )
        _gather(k, dealt, self.phases.images, layer.groups, out)
        k.name += " in phases"

    def weight_gradient(self, k: Plan, layer: Layer, images: View, maps: Maps, out: Output) -> None:
        inner, (down, across) = self.phases.inner, self.phases.weights
        dealt = _deal(k, Stored(images), self.phases.images, layer.groups)
        filters = k.shared(*inner.window.size, inner.ins, out.shape[3])
        self.winograd.weight_gradient(
            k, inner, dealt, self._deal_maps(k, maps), Output.into(k, filters)
        )
        filters = filters.reshaped(*inner.window.size, down.copies, across.copies, *out.shape[2:])
        rows, columns = (k.table(deal.holders(n)) for deal, n in zip((down, across), out.shape))
        with k.parallel(*out.shape[:3], cycles=out.shape[3] * out.cycles) as (y, x, channel):
            source = filters[
                rows(y, 0, 0), columns(x, 0, 0), rows(y, 0, 2), columns(x, 0, 2), channel
            ]
            out.write_row((y, x, channel, 0), source, out.shape[3])
        k.name += " in phases"

    def _deal_maps(self, k: Plan, maps: Maps) -> Maps:
        return Stored(_deal(k, maps, self.phases.maps, 1)) if self.phases.is_dilated else maps

    def _deal_weights(self, k: Plan, weights: View) -> View:
        """Weights are dealt like one image whose channels are (in, out)."""
        image = weights.reshaped(1, *weights.shape[:2], math.prod(weights.shape[2:]))
        inner = self.phases.inner
        dealt = _deal(k, Stored(image), self.phases.weights, 1)
        return dealt.reshaped(*inner.window.size, inner.ins, weights.shape[3])


def _deal(k: Plan, source: Maps, deals: Deals, groups: int) -> View:
    """(image * phases, place, place, group * copies * channels), with zeros outside the source."""
    (down, across), (batch, height, width, total) = deals, source.shape
    channels = total // groups
    images = (batch, down.images, across.images)
    dealt = k.shared(
        *images, down.length, across.length, groups, down.copies, across.copies, channels
    )
    with k.parallel(*images, down.length, cycles=dealt.strides[3]) as (n, i, j, row):
        with k.loops(across.length, groups, down.copies) as (column, group, a):
            y = k.index(down.pixel(row, i, a))
            for b in k.each(across.copies, min(across.copies, 4)):
                x = k.index(across.pixel(column, j, b))
                is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
                target = dealt[n, i, j, row, column, group, a, b]
                with k.when(is_inside):
                    load = source.pixel(n, y, x)
                    for channel, lanes in k.vectors(channels):
                        target[channel].store(load(group * channels + channel, lanes))
                with k.when(~is_inside):
                    zero(k, target, channels)
    return dealt.reshaped(math.prod(images), down.length, across.length, dealt.strides[4])


def _gather(k: Plan, dealt: View, deals: Deals, groups: int, out: Output) -> None:
    """The transpose of `_deal`: each pixel is the sum of the places that hold it."""
    (down, across), (batch, height, width, total) = deals, out.shape
    channels = total // groups
    dealt = dealt.reshaped(
        batch,
        down.images,
        across.images,
        down.length,
        across.length,
        groups,
        down.copies,
        across.copies,
        channels,
    )
    tables, counts = [], []
    for axis, (deal, pixels) in enumerate(zip(deals, (height, width))):
        strides = [dealt.strides[first + axis] for first in (3, 1, 6)]
        offsets = [[np.dot(holder, strides) for holder in row] for row in deal.holders(pixels)]
        counts.append(max(*map(len, offsets), 1))
        tables.append(k.table([row + [-1] * (counts[-1] - len(row)) for row in offsets]))
    with k.parallel(batch, height, cycles=width * total * out.cycles) as (n, y):
        with k.loops(width, groups) as (x, group):
            pairs = [
                (tables[0](y, a), tables[1](x, b))
                for a in range(counts[0])
                for b in range(counts[1])
            ]
            places = [
                ((a | b) >= 0, dealt[n, 0, 0, 0, 0, group].moved(maximum(a, 0) + maximum(b, 0)))
                for a, b in pairs
            ]
            for channel, lanes in k.vectors(channels):
                first, *others = (
                    where(real, view.moved(channel).load(lanes), 0) for real, view in places
                )
                out.write((n, y, x, group * channels + channel), sum(others, first))
