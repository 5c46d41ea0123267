"""Holding new data to the columns that an estimator was fitted on."""

import warnings
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from gpukm.data.sources import Source
from gpukm.inputs import as_source


def record_columns(estimator: Any, source: Source) -> None:
    """scikit-learn's attribute holds text names only, so names of any type are kept beside it."""
    estimator.n_features_in_ = source.n_columns
    estimator._column_names = _names(source)
    vars(estimator).pop("feature_names_in_", None)
    if source.columns is not None and all(isinstance(name, str) for name in source.columns):
        estimator.feature_names_in_ = np.array(source.columns, dtype=object)


def check_columns(estimator: Any, source: Source) -> None:
    owner = type(estimator).__name__
    fitted, given = getattr(estimator, "_column_names", None), _names(source)
    if fitted is not None and given is not None and fitted != given:
        raise ValueError(_mismatch(fitted, given))
    if given is None and hasattr(estimator, "feature_names_in_"):
        warnings.warn(
            f"X does not have valid feature names, but {owner} was fitted with feature names",
            stacklevel=4,
        )
    expected = getattr(estimator, "n_features_in_", source.n_columns)
    if source.n_columns != expected:
        raise ValueError(
            f"X has {source.n_columns} features, but {owner} is expecting {expected} features "
            "as input."
        )


def align_columns(points: Any, X: Any, parameter: str) -> Any:
    """Return `points` in the column order of X, if both are tables with column names."""
    frame = nw.from_native(points, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame) or (expected := _names(as_source(X))) is None:
        return points
    names = [str(name) for name in frame.columns]
    if names == [str(index) for index in range(len(names))] and sorted(names) != sorted(expected):
        return points  # pandas numbers the columns of a table that has no names
    if sorted(names) != sorted(expected):
        raise ValueError(f"{parameter} has the columns {names}, but X has {expected}.")
    return frame.to_numpy()[:, [names.index(name) for name in expected]]


def _names(source: Source) -> list[str] | None:
    return None if source.columns is None else [str(name) for name in source.columns]


def _mismatch(fitted: list[str], given: list[str]) -> str:
    """Worded like scikit-learn's error, which its estimator checks and users' handlers match."""
    differences = {
        "unseen at fit time": sorted(set(given) - set(fitted)),
        "seen at fit time, yet now missing": sorted(set(fitted) - set(given)),
    }
    details = "".join(
        f"Feature names {kind}:\n" + "".join(f"- {name}\n" for name in names[:5])
        for kind, names in differences.items()
        if names
    )
    return "The feature names should match those that were passed during fit.\n" + (
        details or "Feature names must be in the same order as they were in fit.\n"
    )
