"""From what the user passed to `Rows` on a `Backend`."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from gpukm.backends import bind_to_current_gpu, choose_backend, open_backend
from gpukm.data.frames import frame_source
from gpukm.data.local import ALWAYS_FITS, LocalRows, default_limit
from gpukm.data.npy import NpySource
from gpukm.data.sources import ArraySource, Source, is_on_gpu, to_host
from gpukm.data.weights import check_weights
from gpukm.protocols import Backend, BackendUnavailableError, Rows, pass_work

__all__ = ["as_source", "check_weights", "open_rows", "parse_bytes", "to_host"]

_TINY_WORK = 1 << 20


def as_source(X: Any) -> Source:
    """Check the input's kind and shape. Its values are checked as they are loaded."""
    if isinstance(X, Source):
        return X
    if isinstance(X, np.ndarray):
        return ArraySource(_numeric_matrix(X))
    if isinstance(X, str | os.PathLike):
        return _open_paths([X])
    if isinstance(X, list | tuple) and X and all(isinstance(x, str | os.PathLike) for x in X):
        return _open_paths(X)
    if sparse.issparse(X):
        raise TypeError("Sparse input is not supported. Pass a dense array, such as X.toarray().")
    # Dask and pyarrow are optional and slow to import. Their objects exist only once they are.
    if _is_a(X, "dask.array", "Array") or _is_a(X, "dask.dataframe", "DataFrame", "Series"):
        from gpukm.data.dask_source import DaskSource

        return DaskSource(X)
    if _is_a(X, "pyarrow.dataset", "Dataset"):
        from gpukm.data.parquet import open_dataset

        return open_dataset(X)
    if is_on_gpu(X):
        if X.ndim != 2 or 0 in X.shape or "complex" in str(X.dtype):
            raise ValueError(f"Expected a non-empty, real 2D array. Got {X.dtype} {X.shape}.")
        return ArraySource(X, on_gpu=True)
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"X is a lazy {type(X).__name__}. Collect it, or write it to Parquet.")
    if isinstance(frame, nw.DataFrame) and 0 not in frame.shape:
        return frame_source(frame)
    return ArraySource(_numeric_matrix(X))


def as_labeled_source(X: Any, labels: Any, *, keeps_order: bool) -> tuple[Source, Any]:
    """Return a source and its labels. Without `keeps_order`, both may be permuted alike."""
    if _is_a(X, "dask.dataframe", "DataFrame") and _is_a(labels, "dask.dataframe", "Series"):
        from gpukm.data.dask_source import pair_labels

        X, labels = pair_labels(X, labels, keeps_order=keeps_order)
    return as_source(X), labels


def open_rows(
    X: Any,
    n_points: int,
    passes: float = 1,
    *,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    sample_weight: Any = None,
    unit_rows: bool = False,
    gpu_pays: bool = True,
    assigns_only: bool = False,
) -> Rows:
    """Rows for a job that compares them with `n_points` points about `passes` times.

    `assigns_only` says that it only assigns them to centers. On a GPU that reads float16 rows as
    they are, and does little float64 arithmetic whatever the rows' type.
    """
    source = as_source(X)
    limit = None if memory_limit is None else parse_bytes(memory_limit)
    work = pass_work(source.n_rows, source.n_columns, n_points)
    needs_float64 = source.dtype == np.float64 and not assigns_only
    if _is_a(source, "gpukm.data.dask_source", "DaskSource"):
        from gpukm.data.dask_gathered import GatheredRows, is_worth_gathering
        from gpukm.data.dask_rows import DaskRows

        if backend == "auto":  # workers may have been started before the variable was set
            backend = os.environ.get("GPUKM_BACKEND") or "auto"
        collection: Any = source
        small = limit or 2 * ALWAYS_FITS
        if passes > 1 and backend != "cuda" and is_worth_gathering(collection, work, small):
            chosen = choose_backend(backend, work, passes, gpu_pays=False)
            return GatheredRows(collection, chosen, small, sample_weight, unit_rows=unit_rows)
        return DaskRows(
            collection,
            _driver_backend(backend, work),
            bind_to_current_gpu(
                partial(choose_backend, backend, work, passes, needs_float64=needs_float64), backend
            ),
            limit,
            sample_weight,
            unit_rows=unit_rows,
            revisited=passes > 1,
        )
    weights = check_weights(sample_weight, source.n_rows)
    on_gpu = source.gpu_array is not None
    chosen = choose_backend(
        backend, work, passes, on_gpu=on_gpu, gpu_pays=gpu_pays, needs_float64=needs_float64
    )
    limit = limit or (ALWAYS_FITS if work <= _TINY_WORK else default_limit(chosen))
    return LocalRows(
        source,
        chosen,
        limit,
        weights,
        unit_rows=unit_rows,
        revisited=passes > 1,
        assigns_only=assigns_only,
    )


def parse_bytes(size: int | str) -> int:
    """A number of bytes, or text such as "2GB" (powers of 1000) or "512 MiB" (of 1024)."""
    match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if match:
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if 1 <= (count := float(number) * (1024 if binary else 1000) ** power) < np.inf:
            return int(count)
    raise ValueError(
        f"memory_limit must be a positive number of bytes, or text such as '2GB'. Got {size!r}."
    )


def _is_a(X: Any, module: str, *classes: str) -> bool:
    found = (getattr(sys.modules.get(module), name, ()) for name in classes)
    return isinstance(X, tuple(found))


def _open_paths(names: Sequence[Any]) -> Source:
    paths = [Path(name).expanduser() for name in names]
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"X is a path, but there is no file or folder {path}.")
        suffix = "" if path.is_dir() else path.suffix.lower()
        if suffix == ".npy" and len(paths) == 1:
            return NpySource(path)
        if suffix == ".npy":
            raise ValueError(f"A list of files must be Parquet, but X includes {path}.")
        if suffix in (".csv", ".tsv", ".txt", ".xlsx"):
            raise ValueError(f"X may be a .npy or Parquet file. For {path}, use gpukm.cluster.")
    if find_spec("pyarrow") is None:
        raise ImportError(f"Reading {path} as Parquet needs pyarrow: pip install 'gpukm[tables]'.")
    from gpukm.data.parquet import open_parquet

    return open_parquet(*paths)


def _driver_backend(requested: str, work: float) -> Backend:
    """Merges records and works on samples. It leaves the GPUs to the workers."""
    if requested not in ("auto", "cuda"):
        return choose_backend(requested, work)
    if work > _TINY_WORK:
        with suppress(BackendUnavailableError):
            return open_backend("cpu")
    return open_backend("numpy")


def _numeric_matrix(X: Any) -> np.ndarray:
    if np.ma.isMaskedArray(X) and np.ma.is_masked(X):
        place = np.argwhere(np.ma.getmaskarray(X))[0]
        raise ValueError(f"Input X has a masked value at row {place[0]}, column {place[-1]}.")
    if isinstance(X, np.ndarray) and X.dtype.kind in "mM":
        raise ValueError("Input X holds dates or times, not numbers.")
    if isinstance(X, np.ndarray) and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return np.asarray(X)
    return check_array(X, dtype=[np.float64, np.float32], ensure_all_finite=False, input_name="X")
