"""Arguments and results may nest arrays in tuples, lists and dictionaries."""

from collections.abc import Callable
from typing import Any

from dlcore.core.convert import is_array
from dlcore.core.tensor import Tensor


def is_data(value: object) -> bool:
    return isinstance(value, Tensor) or is_array(value)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(function, item) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(map_leaves(function, item) for item in tree)
    return function(tree)
