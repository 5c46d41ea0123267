"""From a table to an explained clustering."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__all__ = ["cluster"]
_EXTRA = ("jinja2", "matplotlib", "openpyxl", "pandas", "pyarrow")


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `saving` works without the `tables` extra.
    if name != "cluster":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_part("workflow").cluster


def import_part(name: str) -> Any:
    """A module of this package that needs the `tables` extra."""
    if lacking := [module for module in _EXTRA if find_spec(module) is None]:
        raise ImportError(
            f"Clustering tables needs {', '.join(lacking)}. Install gpukm with its [tables] extra."
        )
    return import_module(f"gpukm.analysis.{name}")
