"""From what the user passed, rows or distances, to a linkage matrix."""

import math
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import numpy as np
from scipy.cluster import hierarchy
from scipy.spatial.distance import pdist
from sklearn.utils.validation import check_memory

from gpukm.algorithms.distances import (
    POINTS_PER_GIVEN_DISTANCE,
    checked_distances,
    count_points,
    resolve_metric,
)
from gpukm.algorithms.linkage import MEAN_METHODS, STORED_METHODS, link_distances, link_points
from gpukm.backends import open_backend
from gpukm.data.sources import Source
from gpukm.inputs import as_source, open_rows, to_host
from gpukm.protocols import BadValueError, Rows
from gpukm.protocols.metrics import METRICS
from gpukm.room import require_room

Metric = str | Callable[[np.ndarray, np.ndarray], float]

_PASSES = 4  # a tree costs about this many comparisons of all pairs
_FEW_COLUMNS = 8  # up to here the CPU's search is far below quadratic, which the GPU's is not
_BYTES_PER_VALUE = 20  # a search keeps two float64 copies of the rows and one in float32


def is_condensed(X: Any) -> bool:
    if isinstance(X, list | tuple):
        return np.ndim(X[:1]) == 1
    return getattr(X, "ndim", None) == 1


def describe(X: Any, metric: Metric) -> Source:
    """The rows or square distances; for condensed ones, a stand-in of the square's shape."""
    if metric == "precomputed" and is_condensed(X):
        source = as_source(np.broadcast_to(0.0, 2 * (count_points((len(X),)),)))
    else:
        source = as_source(X)
    if metric == "precomputed":
        count_points((source.n_rows, source.n_columns))
    if source.n_rows < 2:
        raise ValueError("Found 1 sample(s) while a minimum of 2 is required to build a tree.")
    return source


def build_tree(
    X: Any,
    source: Source,
    method: str,
    metric: Metric,
    backend: str,
    memory_limit: int | str | None,
    memory: Any = None,
) -> tuple[np.ndarray, str]:
    """The linkage matrix, and the name of the backend that built it."""
    with suppress(ValueError):  # the metrics that backends lack are left to SciPy
        metric = resolve_metric(metric)
    if method in MEAN_METHODS and metric != "euclidean":
        raise ValueError(
            f"{metric} was provided as metric. {method.title()} can only work with euclidean "
            "distances (i.e. 'euclidean' and 'l2') between rows."
        )
    cached = check_memory(memory).cache
    n_points = POINTS_PER_GIVEN_DISTANCE if metric == "precomputed" else source.n_rows
    options: dict[str, Any] = {"backend": backend, "memory_limit": memory_limit}
    # Centroid linkage waits for the host at every merge, and given distances are on the host.
    gpu_pays = method != "centroid" and metric in METRICS and source.n_columns > _FEW_COLUMNS
    with closing(open_rows(source, n_points, _PASSES, gpu_pays=gpu_pays, **options)) as rows:
        _require_room(rows, method, metric)
        if metric in METRICS:
            link, points = cached(link_points, ignore=["backend"]), _gather(rows, source, metric)
            _warn_if_distance_matrix(points)
            return link(rows.backend, points, method, metric), rows.backend.name
        if metric == "haversine":
            distances = _compute_haversine_distances(_gather(rows, source, metric))
        elif metric != "precomputed":
            distances = pdist(_gather(rows, source, metric), metric)
        elif is_condensed(X):
            distances = _as_condensed(X)
        else:
            distances = _square(rows, source)
        link = cached(link_distances, ignore=["backend"])
        return link(rows.backend, distances, method), rows.backend.name


def link_euclidean_distances(X: Any, method: str) -> np.ndarray:
    """The Ward or centroid tree of condensed distances, by SciPy: the backends need the rows."""
    describe(X, "precomputed")
    distances = checked_distances(open_backend("numpy"), _as_condensed(X)).values
    return hierarchy.linkage(np.maximum(distances, 0), method)


def _compute_haversine_distances(points: np.ndarray) -> np.ndarray:
    """Return condensed angles between rows of (latitude, longitude) in radians."""
    if points.shape[1] != 2 or np.abs(points[:, 0]).max() > np.float32(np.pi / 2):
        raise ValueError(
            "metric='haversine' needs two columns, latitude and longitude, in radians. Got "
            f"{points.shape[1]} columns, the first reaching {np.abs(points[:, 0]).max():g}."
        )
    latitude, longitude = points.astype(np.float64).T
    radius = np.cos(latitude)
    on_sphere = np.c_[radius * np.cos(longitude), radius * np.sin(longitude), np.sin(latitude)]
    half_chords = pdist(on_sphere / 2)
    np.minimum(half_chords, 1, out=half_chords)
    return np.multiply(np.arcsin(half_chords, out=half_chords), 2, out=half_chords)


def _as_condensed(X: Any) -> np.ndarray:
    return np.ascontiguousarray(np.ma.asarray(to_host(X), np.float64).filled(np.nan))


def _warn_if_distance_matrix(points: np.ndarray) -> None:
    is_square = points.shape[0] == points.shape[1]
    if (
        is_square
        and not points.diagonal().any()
        and points.min() >= 0
        and points.max() > 0
        and np.allclose(points, points.T)
    ):
        warnings.warn(
            "X is symmetric with a zero diagonal, like a distance matrix, but its rows are "
            "clustered as observations. If it holds distances, pass metric='precomputed'.",
            stacklevel=4,
        )


def _require_room(rows: Rows, method: str, metric: Metric) -> None:
    n, limit = rows.n_rows, rows.memory_limit
    if per_pair := 8 * (method in STORED_METHODS) + 4 * (metric not in (*METRICS, "precomputed")):
        require_room(
            per_pair * n**2,
            f"Under {method} linkage with metric {metric!r}, the distances between {n:,} rows",
            f"Raise memory_limit, sample {math.isqrt(limit // per_pair):,} rows, or use ward, "
            "centroid or single linkage on Euclidean rows, whose memory is linear.",
            limit,
            on_gpu=rows.backend.name == "cuda",
        )
    if metric != "precomputed":
        require_room(
            _BYTES_PER_VALUE * n * rows.n_columns,
            f"A tree holds all {n:,} rows in one process, and they",
            "Raise memory_limit, or build the tree on a sample or on the centres of KMeans.",
            limit,
        )


def _square(rows: Rows, source: Source) -> np.ndarray:
    """A checked matrix of distances: the user's own where it can be read in place."""
    given = getattr(source, "array", None)
    if isinstance(given, np.ndarray) and given.dtype == rows.dtype and given.flags.forc:
        rows.reduce(lambda *_: None)
        rows.close()
        return given if given.flags.c_contiguous else given.T
    require_room(
        rows.dtype.itemsize * rows.n_rows**2,
        "Copied into an array of floats, these distances",
        "Raise memory_limit, or pass such an array.",
        rows.memory_limit,
    )
    return _gather(rows, source, "precomputed")


def _gather(rows: Rows, source: Source, metric: Metric) -> np.ndarray:
    """All rows on the host, checked."""
    values = rows.backend.download_rows(rows.resident() or rows.take(np.arange(rows.n_rows)))
    rows.close()
    if metric == "cosine" and not (nonzero := values.any(axis=1)).all():
        raise source.explain(BadValueError(int(nonzero.argmin()), None, 0.0), 0)
    return values
