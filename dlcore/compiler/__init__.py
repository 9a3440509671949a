"""`dl.compile`: trace a function once, optimise its graph, and replay it."""

from dlcore.compiler.compiled import Compiled, compile
from dlcore.compiler.routine import Routine

__all__ = ["Compiled", "Routine", "compile"]
