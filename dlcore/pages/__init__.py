"""HTML for notebooks and reports. Its libraries are slow to import, so each is loaded on use."""

import base64
import io
import sys
from functools import cache
from typing import Any

import numpy as np


def _ipython() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt."""
    return _ipython() is not None or hasattr(sys, "ps1")


def is_notebook() -> bool:
    return hasattr(_ipython(), "kernel")


def show(item: Any) -> None:
    """Show what a function is about to return. Python's own prompt will do that itself."""
    if is_notebook():
        from IPython.display import display

        display(item)
        item._ipython_display_ = lambda: None  # or a cell's last line would show it twice
    elif not is_interactive():
        print(item)


@cache
def _templates() -> Any:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dlcore.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["as"] = lambda value, style: "" if value is None else format(value, style)
    return environment


def render(template: str, **values: Any) -> str:
    """A file of templates/, filled in. Every value is escaped, so users' names stay text."""
    page = _templates().get_template(f"{template}.html").render(values)
    return page.encode(errors="backslashreplace").decode()  # file names need not be Unicode


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def picture(pixels: np.ndarray) -> str:
    """8-bit (height, width) or (height, width, 3), as the `src` of an <img>."""
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=1)
    return data_uri("image/png", file.getvalue())
