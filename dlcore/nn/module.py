"""The base of all layers and models."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from dlcore.compiler.guard import Watched, variables_of
from dlcore.core.convert import checked_dtype, is_array
from dlcore.core.errors import InputError, UsageError
from dlcore.core.executor import executor
from dlcore.core.methods import Absent
from dlcore.core.spec import as_shape, check_size
from dlcore.core.tensor import Tensor, tensor, view
from dlcore.pages import show

if TYPE_CHECKING:
    from dlcore.nn.summary import Summary


class Buffer(Tensor):
    """A layer's tensor that is saved with the model but not trained."""

    __slots__ = ()

    @classmethod
    def of(cls, values: Any) -> Tensor:
        made = tensor(values)
        buffer = view(made, made.shape, cls)
        buffer.in_layer = True
        return buffer


class Module(Watched):
    """Subclass it, keep layers and tensors as attributes, and write `forward`.

    Attributes are searched in the order they were set, also through lists, tuples and
    dictionaries. Every floating-point Tensor found is a parameter, unless it is a `Buffer`.
    """

    train: Any = Absent("use dl.fit(model, data), or write the step inside `with dl.training():`")
    eval: Any = Absent("that is the mode outside `with dl.training():`, so leave it out")
    to: Any = Absent("models follow dl.set_device(name)")
    fit: Any = Absent("use dl.fit(model, (images, labels))")
    predict: Any = Absent("use dl.predict(model, images)")

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise UsageError(f"{type(self).__name__} needs a forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        executor().watch(self)
        named = kwargs and {name: _as_input(arg) for name, arg in kwargs.items()}
        return self.forward(*map(_as_input, args), **named)

    def named_modules(self) -> dict[str, "Module"]:
        """This module, named "", and all within it, by dotted path."""
        return {name: item for name, item in _walk(self, "", set()) if isinstance(item, Module)}

    def state(self) -> dict[str, Tensor]:
        """Parameters and buffers by dotted path. A shared tensor appears once."""
        return {name: item for name, item in _walk(self, "", set()) if isinstance(item, Tensor)}

    def named_parameters(self) -> dict[str, Tensor]:
        found = {
            name: item
            for name, item in self.state().items()
            if item.dtype.kind == "f" and not isinstance(item, Buffer)
        }
        for parameter in found.values():
            parameter.in_layer = True
        _warn_of_hidden_layers(self)
        return found

    def parameters(self) -> list[Tensor]:
        return list(self.named_parameters().values())

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments, for a layer that keeps each as an attribute."""
        names = list(inspect.signature(type(self).__init__).parameters)[1:]
        found = {name: getattr(self, name) for name in names if name in vars(self)}
        if not isinstance(found.get("bias", False), bool):
            found["bias"] = found["bias"] is not None
        return found

    def summary(self, shape: Any = None, dtype: Any = float) -> "Summary":
        """Show each layer's output, parameters and FLOPs, and return them.

        `shape` is one input's, such as (28, 28, 1), or a batch's if it has four lengths.
        """
        from dlcore.nn.summary import summarise, usual_shape

        if isinstance(shape, tuple | list) and shape and shape[0] is None:  # Keras's any batch
            shape = shape[1:]
        shape = usual_shape(self) if shape is None else as_shape(shape)
        if shape is not None:
            check_size(shape := shape if len(shape) == 4 else (1, *shape))
        found = summarise(self, shape, checked_dtype(dtype))
        show(found)
        return found

    def _repr_html_(self) -> str:
        from dlcore.nn.summary import summarise, usual_shape

        with suppress(InputError):  # its layers may have been changed since it took that shape
            return summarise(self, usual_shape(self))._repr_html_()
        return summarise(self, None)._repr_html_()

    def _members(self) -> dict[str, Any]:
        return vars(self)

    def __repr__(self) -> str:
        children = [
            f"  {name}: {item!r}".replace("\n", "\n  ")
            for name, item in self._members().items()
            if isinstance(item, Module)
        ]
        if children:
            return "\n".join([f"{type(self).__name__}(", *children, ")"])
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings().items())
        return f"{type(self).__name__}({settings})"


def _as_input(value: Any) -> Any:
    return value if isinstance(value, Tensor) or not is_array(value) else tensor(value)


def _walk(item: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    item = getattr(item, "__wrapped__", item)  # a compiled layer
    if isinstance(item, MethodType) and isinstance(item.__self__, Module):
        item = item.__self__
    if id(item) in seen:
        return
    seen.add(id(item))
    yield path, item
    members = item._members() if isinstance(item, Module) else item
    if isinstance(members, dict | list | tuple):
        for name, member in members.items() if isinstance(members, dict) else enumerate(members):
            yield from _walk(member, f"{path}.{name}" if path else str(name), seen)


def _warn_of_hidden_layers(model: Module) -> None:
    """As in `Sequential(lambda x: x + block(x))`, where `block` would silently not be trained."""
    own = {id(item): (path, item) for path, item in _walk(model, "", set())}
    for path, function in own.values():
        variables = variables_of(function) if isinstance(function, FunctionType) else {}
        for name, layer in variables.items():
            is_other = isinstance(layer, Module) and model not in layer.named_modules().values()
            if is_other and not own.keys() >= set(map(id, layer.state().values())):
                warnings.warn(
                    f"the function at {path!r} uses the layer `{name}`, which is not part of the "
                    "model and will be neither trained nor saved: keep it as a Module's attribute",
                    stacklevel=4,
                )


@contextmanager
def intercepted(
    layers: Iterable[Module],
    change: Callable[[Module, tuple[Any, ...], Any], Any],
    before: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """In the block, each layer calls `before`, and gives `change(layer, inputs, result)`."""

    def changed(layer: Module, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any, **named: Any) -> Any:
            before()
            return change(layer, inputs, forward(*inputs, **named))

        return run

    earlier = [(layer, vars(layer).get("forward")) for layer in layers]
    for layer, _ in earlier:
        vars(layer)["forward"] = changed(layer, layer.forward)
    try:
        yield
    finally:
        for layer, forward in earlier:
            del vars(layer)["forward"]
            vars(layer).update({"forward": forward} if forward else {})


class Sequential(Module):
    """Layers, or plain functions, applied one after another."""

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for layer in layers:
            if isinstance(layer, type) or not callable(layer):
                raise InputError(
                    f"Sequential takes layers, as in Sequential(nn.ReLU(), ...), but got {layer!r}"
                )
        self.layers = list(layers)

    def forward(self, x: Any) -> Any:
        for layer in self.layers:
            x = layer(x)
        return x

    def append(self, layer: Callable[..., Any]) -> None:
        self.layers.append(layer)

    def __getitem__(self, key: int | slice) -> Any:
        return Sequential(*self.layers[key]) if isinstance(key, slice) else self.layers[key]

    def __setitem__(self, key: int, layer: Callable[..., Any]) -> None:
        self.layers[key] = layer

    def __len__(self) -> int:
        return len(self.layers)

    def _members(self) -> dict[str, Any]:
        # Paths such as "0.weight", as in PyTorch.
        others = {name: item for name, item in vars(self).items() if name != "layers"}
        return {str(i): layer for i, layer in enumerate(self.layers)} | others
