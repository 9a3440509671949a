"""Arguments and results may nest arrays in tuples, lists and dictionaries."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from dlcore.core.convert import is_array
from dlcore.core.tensor import Tensor


def is_data(value: object) -> bool:
    return isinstance(value, Tensor) or is_array(value)


def is_branch(tree: object) -> bool:
    is_named_tuple = isinstance(tree, tuple) and hasattr(tree, "_make")
    return type(tree) in (tuple, list, dict, OrderedDict) or is_named_tuple


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not is_branch(tree):
        return function(tree)
    if isinstance(tree, dict):
        return type(tree)({key: map_leaves(function, item) for key, item in tree.items()})
    return getattr(tree, "_make", type(tree))([map_leaves(function, item) for item in tree])
