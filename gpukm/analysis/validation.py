"""Checking that the parts of a loaded result have consistent types and shapes."""

import math
from dataclasses import fields
from types import UnionType
from typing import Any, get_args, get_origin

import numpy as np

from gpukm.analysis.methods import ESTIMATOR_NAMES, LINKAGES
from gpukm.analysis.records import DROPPED, Biplot, Column, Profile, TreeTop
from gpukm.analysis.result import Result


def validate_field_types(record: Any) -> None:
    """Raise ValueError unless each field of the dataclass `record` has its annotated type."""
    for field in fields(record):
        if not _has_type(getattr(record, field.name), field.type):
            raise ValueError(f"{type(record).__name__}.{field.name} is not of type {field.type}")


def validate_result(result: Result) -> None:
    """Raise ValueError unless the arrays of `result` agree with its k and its columns."""
    k, overview = result.k, result.overview
    _require_condition(k >= 1 and bool(result.variables), "k or the number of columns is below 1")
    _require_condition(k in [line.get("k") for line in result.lines], f"the comparison lacks k={k}")
    _require_condition(
        len(result.checksums) <= len(result.variables), "there are too many checksums"
    )
    _require_condition(
        result.notation.keys() <= {"decimal", "thousands"}, "notation has an unknown key"
    )
    for column in result.variables:
        _validate_column(column)
    coordinate_count = sum(column.width for column in result.variables)
    _validate_indices("row_labels", result.row_labels, (None,), k, start=DROPPED)
    _validate_fit(result, coordinate_count)
    _validate_profile(overview.profile, k)
    expected_names = [column.name for column in result.variables if column.kind != "nominal"]
    _require_condition(
        overview.profile.names == expected_names, "the profile describes other columns"
    )
    for column in result.variables:
        if column.kind == "nominal":
            _validate_array("shares", overview.profile.shares[column.name], (k, column.width))
    _validate_biplot(overview.biplot, k, coordinate_count)
    _validate_array("silhouettes", overview.silhouettes, (None,))
    _validate_indices(
        "silhouette_labels", overview.silhouette_labels, overview.silhouettes.shape, k
    )
    if overview.tree is not None:
        _validate_tree(overview.tree, k, len(overview.biplot.points))


def _validate_column(column: Column) -> None:
    is_numeric = column.kind == "numeric"
    has_levels = column.kind in ("ordinal", "nominal") and bool(column.levels)
    _require_condition(
        is_numeric or has_levels, f"column {column.name!r} has an invalid kind or no levels"
    )
    is_finite = all(map(math.isfinite, (column.center, column.scale, column.fill or 0)))
    _require_condition(
        is_finite and column.scale > 0, f"column {column.name!r} has an invalid scaling"
    )


def _validate_fit(result: Result, coordinate_count: int) -> None:
    fit, k, estimator = result.fit, result.k, result.fit.estimator
    _require_condition(
        type(estimator).__name__ == ESTIMATOR_NAMES.get(result.method),
        f"the estimator does not belong to method {result.method!r}",
    )
    if result.method not in LINKAGES:  # a linkage assigns without its estimator's fit
        centers = estimator.means_ if result.method == "mixture" else estimator.cluster_centers_
        has_k_clusters = len(centers) >= k if result.method == "bisecting" else len(centers) == k
        _require_condition(
            has_k_clusters and centers.shape[1] == coordinate_count,
            f"the estimator does not have k={k} clusters of {coordinate_count} columns",
        )
    _validate_array("centers", fit.centers, (k, coordinate_count))
    _require_condition(bool(np.isfinite(fit.centers).all()), "centers are not finite")
    _validate_indices("numbers", fit.numbers, (k,), k)
    _require_condition(len(np.unique(fit.numbers)) == k, "cluster numbers are repeated")
    if fit.training_rows is not None:
        row_count = int(np.count_nonzero(result.row_labels != DROPPED))
        _require_condition(
            result.method in LINKAGES and row_count >= k, "training_rows are unexpected"
        )
        _validate_array("training_rows", fit.training_rows, (row_count, coordinate_count))
        _require_condition(
            bool(np.isfinite(fit.training_rows).all()), "training_rows are not finite"
        )


def _validate_profile(profile: Profile, cluster_count: int) -> None:
    shape = (cluster_count, len(profile.names))
    _validate_array("sizes", profile.sizes, (cluster_count,), "iu")
    if profile.weights is not None:
        _validate_array("weights", profile.weights, (cluster_count,))
    for name in ("counts", "means", "deviations"):
        _validate_array(name, getattr(profile, name), shape)
    _validate_array("quantiles", profile.quantiles, (*shape, None))


def _validate_biplot(biplot: Biplot, k: int, coordinate_count: int) -> None:
    _validate_array("biplot points", biplot.points, (None, 2))
    _validate_indices("biplot labels", biplot.labels, (len(biplot.points),), k)
    _validate_array("biplot centers", biplot.centers, (k, 2))
    if biplot.covariances is not None:
        _validate_array("biplot covariances", biplot.covariances, (k, 2, 2))
    _validate_array("biplot loadings", biplot.loadings, (coordinate_count, 2))
    _validate_array("biplot shares", biplot.shares, (2,))
    _require_condition(len(biplot.names) == coordinate_count, "the biplot names other columns")


def _validate_tree(tree: TreeTop, k: int, point_count: int) -> None:
    _validate_array("tree heights", tree.heights, (None,))
    leaf_count = len(tree.heights) + 1
    _validate_indices("tree merges", tree.merges, (leaf_count - 1, 2), 2 * leaf_count - 2)
    is_ordered = (tree.merges < np.arange(leaf_count, 2 * leaf_count - 1)[:, None]).all()
    is_tree = is_ordered and len(np.unique(tree.merges)) == tree.merges.size
    _require_condition(
        bool(is_tree) and leaf_count >= k, f"the merges are not a tree of k={k} clusters"
    )
    _validate_indices("tree numbers", tree.numbers, (leaf_count, leaf_count), leaf_count)
    _validate_indices("tree point_leaves", tree.point_leaves, (point_count,), leaf_count)
    _validate_profile(tree.profile, leaf_count)


def _validate_array(
    name: str, array: np.ndarray, shape: tuple[int | None, ...], dtype_kinds: str = "f"
) -> None:
    """A None in `shape` matches any length."""
    has_shape = array.ndim == len(shape) and all(
        expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
    )
    _require_condition(has_shape, f"{name} has shape {array.shape}, expected {shape}")
    _require_condition(
        array.dtype.kind in dtype_kinds, f"{name} has the unexpected dtype {array.dtype}"
    )


def _validate_indices(
    name: str, array: np.ndarray, shape: tuple[int | None, ...], stop: int, start: int = 0
) -> None:
    _validate_array(name, array, shape, "i")
    is_in_range = not array.size or (start <= array.min() and array.max() < stop)
    _require_condition(bool(is_in_range), f"{name} has values outside range({start}, {stop})")


def _has_type(value: Any, annotation: Any) -> bool:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if isinstance(annotation, UnionType):
        return any(_has_type(value, argument) for argument in arguments)
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and _has_type(list(value.values()), list[arguments[1]])  # type: ignore[valid-type]
    return annotation is Any or isinstance(value, annotation)


def _require_condition(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
