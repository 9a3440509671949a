"""Winograd convolution: up to 6 times fewer multiplications (see `toom_cook`).

images  --spread-->  V  \\                            maps     = collect(V @ U)
weights --spread-->  U   >  one product a point       dimages  = collect(dM @ U.T)
dmaps   --spread--> dM  /                             dweights = collect(V.T @ dM)
"""

from collections.abc import Iterator

from dlcore.backends.cpu.kernels.layer import Layer
from dlcore.backends.cpu.kernels.winograd.passes import Winograd
from dlcore.backends.cpu.kernels.winograd.phases import PhasedWinograd, Phases
from dlcore.backends.cpu.kernels.winograd.tiling import tilings
from dlcore.backends.cpu.plan import Plan


def options(k: Plan, layer: Layer) -> Iterator[tuple[float, Winograd | PhasedWinograd]]:
    """The ways to run a layer, each with its estimated cycles."""
    plain = list(tilings(layer))
    for tiling in plain:
        yield tiling.cycles(k), Winograd(tiling)
    phases = Phases(layer)
    if phases.is_possible and not plain:
        for tiling in tilings(phases.inner):
            yield tiling.cycles(k) + phases.cycles(k), PhasedWinograd(phases, Winograd(tiling))
