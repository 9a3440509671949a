"""`dl.compile`: trace a function once, optimise its graph, and replay it."""

from dlcore.compiler.compiled import Compiled, compile

__all__ = ["Compiled", "compile"]
