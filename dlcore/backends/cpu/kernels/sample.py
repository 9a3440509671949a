"""Bilinear sampling of images, a vector of result pixels at a time."""

import math

from dlcore.backends.cpu.builder import INDEX, Index, Val, Variable, View, maximum, minimum, where
from dlcore.backends.cpu.builder.values import from_lanes
from dlcore.backends.cpu.kernels.move import clamped
from dlcore.backends.cpu.kernels.output import Output
from dlcore.backends.cpu.plan import Plan
from dlcore.core.spec import FLOAT32, INT32, UINT8, round_up
from dlcore.ops.image import Sample


def _neighbours(points: Val, length: int, clamp: bool) -> list[tuple[Val, Val]]:
    """The two pixels around each point along one axis, each with its weight."""
    points = minimum(maximum(points, -1), length)
    low = points.intrinsic("floor")
    found = []
    for pixel, weight in ((low, 1 - (points - low)), (low + 1, points - low)):
        nearest = clamped(pixel, length)
        found.append(
            (nearest.astype(INT32), weight if clamp else where(nearest == pixel, weight, 0))
        )
    return found


def _blend(image: View, corners: list[tuple[Val, Val]], channel: Index) -> Val:
    """One channel at each lane's point."""
    k, lanes = image.code, corners[0][0].lanes
    total = Variable(k.constant(0, FLOAT32, lanes))
    for offsets, weights in corners:
        places = [offsets.lane(lane).astype(INDEX) for lane in range(lanes)]
        pixels = from_lanes([image.moved(place).moved(channel).load() for place in places], lanes)
        total.value = pixels.astype(FLOAT32).fma(weights, total.value)
    return total.value


def _blend_colours(image: View, corners: list[tuple[Val, Val]]) -> Val:
    """Each lane's three 8-bit channels, side by side. One 32-bit load fetches a whole pixel."""
    k, lanes = image.code, corners[0][0].lanes
    totals = [k.constant(0, FLOAT32, lanes)] * 3
    for offsets, weights in corners:
        starts = minimum(offsets, math.prod(image.shape) - 4)  # not past the image's last byte
        places = [image.moved(starts.lane(lane).astype(INDEX)) for lane in range(lanes)]
        words = from_lanes([place.load_word() for place in places], lanes)
        words = where(starts == offsets, words, words >> 8)
        for channel, total in enumerate(totals):
            totals[channel] = (words >> 8 * channel & 255).astype(FLOAT32).fma(weights, total)
    red, green, blue = totals
    both = range(2 * lanes)
    order = [channel * lanes + lane for lane in range(lanes) for channel in range(3)]
    return red.shuffle(both, green).shuffle(order, blue.shuffle(both))


def sample(k: Plan, op: Sample, out: Output) -> None:
    """Points and weights are vectors. Only the pixels are fetched one by one."""
    k.name = "sample"
    images, rows, maps, *shifts = out.operands
    count, height, width, channels = images.shape
    is_flat = len(out.flat_tail(2)) == 1
    with k.parallel(rows.shape[0], op.height, cycles=op.width * 12 * channels) as (n, i):
        image = images[clamped(rows[n].load().astype(INDEX), count)]
        line = k.scratch(round_up(op.width, k.lanes), channels)
        for first, lanes in k.vectors(op.width):
            j = (k.index(first).astype(INT32) + k.lane_numbers(lanes)).astype(FLOAT32)
            points = []
            for axis in range(2):
                down, across, offset = (maps[n, axis, term].load() for term in range(3))
                point = down * k.index(i).astype(FLOAT32) + across * j + offset
                points.append(
                    point + shifts[0][n, i, first, axis].load(lanes, 2) if shifts else point
                )
            corners = [
                ((y * width + x) * channels, a * b)
                for y, a in _neighbours(points[0], height, op.clamp)
                for x, b in _neighbours(points[1], width, op.clamp)
            ]
            if images.dtype == UINT8 and channels == 3 and lanes > 1 and height * width > 1:
                line.at(first).store(_blend_colours(image, corners))
                continue
            for channel in k.each(channels, 3):
                values = _blend(image, corners, channel)
                for lane in range(lanes):
                    line.at(first)[lane, channel].store(values.lane(lane))
        if is_flat:
            out.write_row((n, i, 0), line, op.width * channels)
        else:
            with k.loop(op.width) as j:
                out.write_row((n, i, j, 0), line[j], channels)
