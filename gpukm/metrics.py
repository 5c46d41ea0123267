"""Distances and scores of a clustering."""

import copy
import math
import numbers
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from gpukm.algorithms import criteria
from gpukm.algorithms.distances import POINTS_PER_GIVEN_DISTANCE, checked_distances, resolve_metric
from gpukm.algorithms.sampling import make_generator
from gpukm.algorithms.silhouette import matrix_silhouettes, silhouettes
from gpukm.backends import choose_backend, open_backend
from gpukm.data.sources import Source
from gpukm.inputs import as_labeled_source, as_source, open_rows, parse_bytes, to_host
from gpukm.protocols import Array, Backend, pass_work
from gpukm.room import require_output_room

Limit = int | str | None


def pairwise_distances(
    X: Any,
    Y: Any = None,
    metric: str = "euclidean",
    *,
    n_jobs: int | None = None,
    backend: str = "auto",
    memory_limit: Limit = None,
) -> Any:
    """The (n, m) distances between the rows of X and of Y, or among those of X.

    `metric` is "euclidean" ("l2"), "sqeuclidean", "manhattan" ("cityblock", "l1") or "cosine".
    The result is float32 if both inputs are, and the same kind of array as X. One larger than
    `memory_limit`, or than the free memory, raises `MemoryError`. `n_jobs` is ignored.
    """
    metric = resolve_metric(metric)
    source = as_source(X)
    other = source if Y is None or Y is X else as_source(Y)
    if other.n_columns != source.n_columns:
        raise ValueError(
            "Incompatible dimension for X and Y matrices: "
            f"X.shape[1] == {source.n_columns} while Y.shape[1] == {other.n_columns}"
        )
    if other.dtype != source.dtype:
        source, other = copy.copy(source), copy.copy(other)
        source.dtype = other.dtype = np.dtype(np.float64)
    limit = math.inf if memory_limit is None else parse_bytes(memory_limit)
    require_output_room(source, other.n_rows, "distances", limit)

    options: Any = {"unit_rows": metric == "cosine", "memory_limit": memory_limit}
    with closing(open_rows(source, other.n_rows, backend=backend, **options)) as rows:
        if other is source and rows.resident() is not None:
            points = None
        else:
            name = "X" if other is source else "Y"
            with _name_input_in_errors(name):
                points = _load_points(other, rows.backend, unit_rows=metric == "cosine")
        return rows.map(lambda backend, chunk: backend.distances(chunk, points, metric))


def silhouette_samples(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    n_jobs: int | None = None,
    backend: str = "auto",
    memory_limit: Limit = None,
) -> Any:
    """Each row's exact silhouette, in the precision of X; 0 for a row alone in its cluster.

    `metric` is one of those of `pairwise_distances`, or "precomputed". `n_jobs` is ignored.
    """
    source, labels = as_labeled_source(X, labels, keeps_order=True)
    values = _silhouettes(source, labels, metric, None, backend, memory_limit).astype(source.dtype)
    if source.gpu_array is None:
        return values
    gpu = open_backend("cuda")
    return gpu.export([gpu.upload(values)], source.gpu_array)


def silhouette_score(
    X: Any,
    labels: Any,
    *,
    metric: str = "euclidean",
    sample_size: int | None = None,
    random_state: Any = None,
    n_jobs: int | None = None,
    backend: str = "auto",
    memory_limit: Limit = None,
) -> float:
    """The mean of `silhouette_samples`.

    With `sample_size`, that many random rows are scored, each against all rows. The estimate is
    unbiased, and no small cluster is lost.
    """
    source, labels = as_labeled_source(X, labels, keeps_order=True)
    sample = None
    if sample_size is not None:
        if not isinstance(sample_size, numbers.Integral) or sample_size < 1:
            raise ValueError(f"sample_size must be None or a positive int. Got {sample_size!r}.")
        if sample_size < source.n_rows:
            rng = make_generator(random_state)
            sample = np.sort(rng.choice(source.n_rows, sample_size, replace=False))
    return float(_silhouettes(source, labels, metric, sample, backend, memory_limit).mean())


def calinski_harabasz_score(
    X: Any, labels: Any, *, backend: str = "auto", memory_limit: Limit = None
) -> float:
    """The pseudo-F ratio of the spread between clusters to that within them. Larger is better."""
    source, labels = as_labeled_source(X, labels, keeps_order=False)
    codes, k = _encode(labels, source.n_rows)
    with closing(open_rows(source, 1, 2, backend=backend, memory_limit=memory_limit)) as rows:
        spread = criteria.measure_spread(rows, codes, k)
    return criteria.pseudo_f(spread.between, spread.within, source.n_rows, k)


def davies_bouldin_score(
    X: Any, labels: Any, *, backend: str = "auto", memory_limit: Limit = None
) -> float:
    """The mean over clusters of the worst ratio of two radii to their gap. Smaller is better."""
    source, labels = as_labeled_source(X, labels, keeps_order=False)
    codes, k = _encode(labels, source.n_rows)
    with closing(open_rows(source, 1, 4, backend=backend, memory_limit=memory_limit)) as rows:
        means = criteria.measure_spread(rows, codes, k).means
        return criteria.davies_bouldin(means, criteria.mean_radii(rows, codes, means))


def cubic_clustering_criterion(
    X: Any,
    labels: Any,
    *,
    axes: str = "principal",
    backend: str = "auto",
    memory_limit: Limit = None,
) -> float:
    """How far R² exceeds that of clustering a uniform box (Sarle, 1983). Larger is better.

    The box lies along the data's "principal" `axes`, or along its "columns", which mistakes
    correlation for clusters.
    """
    if axes not in ("principal", "columns"):
        raise ValueError(f"axes must be 'principal' or 'columns'. Got {axes!r}.")
    source, labels = as_labeled_source(X, labels, keeps_order=False)
    codes, k = _encode(labels, source.n_rows)
    with closing(open_rows(source, 1, 4, backend=backend, memory_limit=memory_limit)) as rows:
        spread = criteria.measure_spread(rows, codes, k)
        scales = criteria.axis_scales(rows, axes)
    value = criteria.cubic_clustering(spread.between, spread.within, scales, source.n_rows, k)
    if math.isnan(value):
        raise ValueError("The criterion is undefined: within each cluster, all rows are equal.")
    return value


def _silhouettes(
    source: Source, labels: Any, metric: str, sample: np.ndarray | None, backend: str, limit: Limit
) -> np.ndarray:
    metric = resolve_metric(metric, "precomputed")
    codes, k = _encode(labels, source.n_rows)
    if metric == "precomputed":
        if source.n_rows != source.n_columns:
            shape = source.n_rows, source.n_columns
            raise ValueError(f"A precomputed distance matrix must be square. Got {shape}.")
        matrix = _on_host(source, backend)
        work = pass_work(len(matrix), len(matrix), POINTS_PER_GIVEN_DISTANCE)
        checked_distances(choose_backend(backend, work, gpu_pays=False), matrix)
        return matrix_silhouettes(matrix, codes, k, sample)
    n_scored = source.n_rows if sample is None else len(sample)
    options: Any = {"backend": backend, "memory_limit": limit, "unit_rows": metric == "cosine"}
    with closing(open_rows(source, n_scored // 2 + 1, 2, **options)) as rows:
        return silhouettes(rows, codes, k, metric, sample)


def _encode(labels: Any, n_rows: int) -> tuple[np.ndarray, int]:
    """Labels of any kind as int32 codes from 0, and how many there are."""
    if np.ma.isMaskedArray(labels) and np.ma.is_masked(labels):
        raise ValueError(f"labels has a missing value at row {labels.mask.argmax()}.")
    values = column_or_1d(np.asarray(to_host(labels)))
    if len(values) != n_rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {[n_rows, len(values)]}"
        )
    if values.dtype.kind in "iu" and int(values.max()) - int(values.min()) < n_rows:
        steps = np.subtract(values, values.min(), dtype=np.intp, casting="unsafe")
        codes = (np.cumsum(np.bincount(steps) > 0, dtype=np.int32) - 1)[steps]
    else:
        try:
            if (missing := values != values).any():
                raise ValueError(f"labels has a missing value at row {missing.argmax()}.")
            codes = np.unique(values, return_inverse=True)[1].astype(np.int32)
        except TypeError as error:
            raise ValueError(f"labels must be of one type, with none missing: {error}") from error
    k = int(codes.max()) + 1
    if not 1 < k < n_rows:
        raise ValueError(
            f"Number of labels is {k}. Valid values are 2 to n_samples - 1 (inclusive)"
        )
    return codes, k


@contextmanager
def _name_input_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(str(error).replace("Input X", f"Input {name}", 1)) from None


def _load_points(source: Source, backend: Backend, *, unit_rows: bool) -> Array:
    """Return a source's checked rows: in place if they are on `backend`'s GPU, else on the host."""
    if source.gpu_array is not None:
        with closing(open_rows(source, 1, backend="cuda", unit_rows=unit_rows)) as rows:
            if rows.backend is backend and (chunk := rows.resident()) is not None:
                return chunk.data
    return _on_host(source, backend.name, unit_rows=unit_rows)


def _on_host(source: Source, backend: str, *, unit_rows: bool = False) -> np.ndarray:
    """All of a source's rows, checked. An array on the host is not copied."""
    if source.gpu_array is not None or backend == "cuda":
        backend = "numpy" if source.gpu_array is None else "cuda"
    with closing(open_rows(source, 1, backend=backend, unit_rows=unit_rows)) as rows:
        parts = rows.reduce(
            lambda backend, chunk: [backend.download_rows(chunk)],
            lambda _, left, right: left + right,
        )
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
