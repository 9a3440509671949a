"""Writing LLVM IR as Python: loops are `with` blocks, vectors have operators, buffers are views.

No other package spells out IR.
"""

from dlcore.backends.cpu.builder.code import Code, Variable, unravel
from dlcore.backends.cpu.builder.values import INDEX, Index, Val, maximum, minimum, where
from dlcore.backends.cpu.builder.view import View

__all__ = [
    "INDEX",
    "Code",
    "Index",
    "Val",
    "Variable",
    "View",
    "maximum",
    "minimum",
    "unravel",
    "where",
]
