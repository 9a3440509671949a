"""Line charts. Titles and legends are left to the page, where any name can stand as text."""

import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dlcore.pages import data_uri

COLOURS = "#1f77b4 #e66b00 #2ca02c #d62728 #9467bd #8c564b #e377c2 #7f7f7f #9a9b12 #17becf".split()  # noqa: SIM905


class Line(NamedTuple):
    name: str
    x: Sequence[float]
    y: Sequence[float | None]  # None leaves a gap
    number: int  # which decides the colour
    dashed: bool = False

    @property
    def colour(self) -> str:
        return COLOURS[self.number % len(COLOURS)]


class Chart(NamedTuple):
    title: str
    picture: str
    lines: list[Line]


def chart(
    title: str, lines: list[Line], band: tuple[float, float] | None = None, **axes: Any
) -> Chart:
    """`band` is a range of y to shade, and `axes` go to matplotlib's `Axes.set`."""
    from matplotlib.figure import Figure  # not pyplot, which keeps every figure alive

    lines = [line for line in lines if any(y is not None for y in line.y)]
    figure = Figure(figsize=(4.4, 2.9))
    ax = figure.add_axes((0.15, 0.16, 0.82, 0.81))
    for line in lines:
        style = ("." if len(line.x) <= 30 else "") + ("--" if line.dashed else "-")
        ax.plot(line.x, np.array(line.y, float), style, color=line.colour)
    if band:
        ax.axhspan(*band, color="green", alpha=0.12, linewidth=0)
    ax.set(**axes)
    if ax.get_xscale() == "linear":
        ax.locator_params("x", integer=True, min_n_ticks=1)
    if ax.get_yscale() == "log":
        ax.yaxis.set_major_formatter("{x:g}")
    ax.grid(alpha=0.3)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return Chart(title, data_uri("image/svg+xml", file.getvalue()), lines)
