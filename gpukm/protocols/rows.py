"""Rows of data, wherever they are and however they are chunked."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from gpukm.protocols.backend import Backend
from gpukm.protocols.memory import Array, Chunk

# A step must use the backend that it is given, which on a cluster is the worker's, and must be
# pure: it is run again after a lost worker or a failed allocation.
type Step[Record] = Callable[[Backend, Chunk], Record]
type Merge[Record] = Callable[[Backend, Record, Record], Record]


def pass_work(n_rows: int, n_columns: int, n_points: int) -> float:
    """The size of one comparison of all rows with `n_points` points."""
    return float(n_rows) * (n_columns + 16) * n_points


def add_records(backend: Backend, left: Any, right: Any) -> Any:
    """Add float64 arrays, or named tuples of them, field by field; None stays None."""
    if left is None:
        return None
    if isinstance(left, tuple):
        fields = (add_records(backend, *pair) for pair in zip(left, right, strict=True))
        return type(left)._make(fields)  # type: ignore[attr-defined]
    return backend.add(left, right)


class Rows(Protocol):
    backend: Backend  # where merged records, taken rows and parameters live
    n_rows: int
    n_columns: int
    dtype: np.dtype
    memory_limit: int  # bytes
    n_weighted: int  # rows of positive weight
    total_weight: float
    has_unequal_weights: bool
    is_streamed: bool  # whether a pass loads rows into this process's backend again

    def resident(self) -> Chunk | None:
        """All rows as one chunk, if they fit."""

    def reduce[Record](self, step: Step[Record], merge: Merge[Record] = add_records) -> Record:
        """Run `step` on each chunk and merge the records in chunk order.

        A record is an array, or a tuple or list of records, None and plain Python values.
        """

    def map(self, step: Step[Array]) -> Any:
        """Per-row output, as the same kind of array as the input."""

    def map_reduce[Record](self, step: Step[tuple[Array, Record]]) -> tuple[Any, Record]:
        """Per-row output for a fitted model (never on a GPU), and added records, in one pass."""

    def take(self, rows: np.ndarray) -> Chunk:
        """The given rows (int64, any order, repeats allowed) with their weights."""

    def close(self) -> None:
        """Release kept chunks and caches."""
