"""The functions behind Tensor's operators. They live with their operations, which need Tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from dlcore.core.errors import UsageError

if TYPE_CHECKING:
    from dlcore.core.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_functions: dict[str, Callable[..., Any]] = {}


def register(function: Function) -> Function:
    _functions[function.__name__] = function
    return function


def call(name: str, *arguments: Any) -> Any:
    return _functions[name](*arguments)


class Absent:
    """Stands for a method that PyTorch or Keras has, and says what to write in its place."""

    def __init__(self, advice: str) -> None:
        self.advice = advice

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: object, owner: type) -> Any:
        raise AttributeError(f"{owner.__name__} has no `{self.name}`: {self.advice}")


def forwarded(name: str, *fixed: str, swap: bool = False) -> Callable[..., Tensor]:
    """A method that calls a function with `fixed`, then the tensor and its arguments."""

    def method(self: Tensor, *others: Any) -> Tensor:
        return _functions[name](*fixed, *((*others, self) if swap else (self, *others)))

    return method


def augmented(name: str, symbol: str) -> Callable[..., Tensor]:
    """`x += y` makes a new tensor, so on a layer's own it would silently change nothing."""

    def method(self: Tensor, other: Any) -> Tensor:
        if self.in_layer:
            raise UsageError(
                f"`{symbol}=` would make a new tensor and leave the layer's as it is: "
                f"change it with x.assign(x {symbol} y), or write z = x {symbol} y"
            )
        return _functions["pointwise"](name, self, other)

    return method
