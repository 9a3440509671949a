"""The operations that graphs are lowered to. Each is one job of a launch, or a few."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from dlcore.backends.cuda.layout import View
from dlcore.backends.cuda.products import Gemm
from dlcore.core.op import Op
from dlcore.core.spec import Spec
from dlcore.ops.fused import Chain, Map

# A smaller product cannot fill a card. It shares a launch, and its tile is not searched for.
LARGE_PRODUCT = 1 << 29  # multiply-adds


@dataclass(frozen=True)
class Product(Op):
    """Two inputs -> one result, which `gemms` fill between them; or `splits` terms of it."""

    name: str
    gemms: tuple[Gemm, ...]
    splits: int = 1

    @property
    def label(self) -> str:
        return self.name

    @property
    def is_large(self) -> bool:
        return sum(math.prod(gemm.sizes) for gemm in self.gemms) >= LARGE_PRODUCT


@dataclass(frozen=True)
class SumParts(Op):
    """The sum over the first axis of a split `Product`."""


@dataclass(frozen=True)
class Gather(Op):
    """A copy of the elements that the one row of `source` lists."""

    name: str
    source: View

    @property
    def label(self) -> str:
        return self.name


def product_in(op: Op) -> Product | None:
    return op.head if isinstance(op, Chain) and isinstance(op.head, Product) else None


@dataclass(frozen=True)
class Part:
    """An operation with its arrays' specs, whose dtypes say how each is stored."""

    op: Map | Chain
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    slots: tuple[int, ...]  # of those arrays, among the Bundle's inputs and then its results


@dataclass(frozen=True)
class Strand:
    """Parts that run one after another in the same `blocks`, each block on its own rows."""

    parts: tuple[Part, ...]
    blocks: int | None = None  # None: a single part, with as many blocks as suit it


@dataclass(frozen=True)
class Bundle(Op):
    """One launch: strands that do not depend on one another, side by side in the grid."""

    strands: tuple[Strand, ...]
    outputs: tuple[Spec, ...]
    in_place: frozenset[tuple[int, int]]  # (input, result) pairs that may be one buffer

    @property
    def label(self) -> str:
        labels = Counter("; ".join(part.op.label for part in s.parts) for s in self.strands)
        return " | ".join(f"{n} x ({text})" if n > 1 else text for text, n in labels.items())

    @property
    def is_large_product(self) -> bool:
        product = product_in(self.strands[0].parts[0].op)
        return product is not None and product.is_large

    def infer(self, *inputs: Spec) -> list[Spec]:
        return list(self.outputs)
