"""Packages that only some users need."""

from importlib import import_module
from typing import Any

from dlcore.core.errors import UsageError


def require(package: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(package)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs {package} ({error}): in dlcore's folder, run pip install '.[{extra}]'"
        ) from None
