"""The arguments of one call, split into the arrays that flow in and all that is fixed."""

from collections.abc import Iterable
from typing import Any

from dlcore.compiler.trace import Tracer
from dlcore.compiler.tree import is_branch, map_leaves
from dlcore.core import context
from dlcore.core.convert import is_array, native, storage_dtype
from dlcore.core.spec import Spec, check_size
from dlcore.core.tensor import Tensor


class Call:
    """Calls with equal keys, and the same `fixed` values, can share a program."""

    __slots__ = ("_given", "_positions", "data", "fixed", "key")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mode, backend = context.mode, context.backend()
        self.key: list[Any] = [mode.training, mode.tape is None, backend, backend.precision]
        self.data: list[Any] = []
        self.fixed: list[Any] = []
        self._given = (args, kwargs)
        self._positions: dict[int, int] = {}  # in `data`, by id: an array may be passed twice
        self._sort(args)
        if kwargs:
            self.key.append(list(kwargs))
            self._sort(kwargs.values())

    def _sort(self, items: Iterable[Any]) -> None:
        for item in items:
            # A pinned tensor is state, such as a weight: the function gets it, not a copy.
            if isinstance(item, Tensor) and not item.pinned:
                self.key.append((self._position(item, item), item.spec))
            elif is_array(item):
                array = native(item)
                self.key.append((self._position(item, array), (array.shape, storage_dtype(array))))
            elif is_branch(item):
                is_dict = isinstance(item, dict)
                self.key.append((type(item), list(item) if is_dict else len(item)))
                self._sort(item.values() if is_dict else item)
            else:
                self.key.append(None)
                self.fixed.append(item)

    def _position(self, given: Any, data: Any) -> int:
        position = self._positions.setdefault(id(given), len(self.data))
        if position == len(self.data):
            self.data.append(data)
        return position

    def stand_ins(self, tracer: Tracer) -> Any:
        """(args, kwargs), with the tracer's tensors in place of the arrays."""
        made = {}
        for given, data in zip(self._positions, self.data):
            check_size(data.shape)
            made[given] = tracer.argument(Spec(data.shape, storage_dtype(data)), data)
        return map_leaves(lambda leaf: made.get(id(leaf), leaf), self._given)
