"""The rule by which a fitted model maps rows to its clusters."""

import copy
from contextlib import closing
from typing import Any

import numpy as np

from gpukm.algorithms.tree import cut
from gpukm.analysis.cases import Cases
from gpukm.analysis.methods import LINKAGES
from gpukm.analysis.records import DROPPED, Fit
from gpukm.analysis.result import Result
from gpukm.inputs import open_rows

_MAX_MISMATCH_FRACTION = 0.05
_BLOCK_CELLS = 1 << 20


def choose_linkage_rule(
    fit: Fit, cases: Cases, coordinates: np.ndarray, labels: np.ndarray, **running: Any
) -> list[str]:
    """Make `fit` assign by the nearest training row, unless its means reproduce `labels`.

    `labels` are in the model's own numbering. Returns the notes that describe the rule.
    """
    nearest = _find_nearest(cases, fit.centers, fit.estimator.metric, **running)
    mismatch_count = int(np.count_nonzero(nearest != labels))
    if mismatch_count > _MAX_MISMATCH_FRACTION * len(labels):
        fit.assigns_by_row, fit.training_rows = True, coordinates
        return [
            "New rows get the cluster of the nearest clustered row, because the nearest mean is "
            f"wrong for {mismatch_count / len(labels):.0%} of the rows. A saved result can assign "
            "only if it includes those rows."
        ]
    if mismatch_count:
        return [
            "New rows get the cluster with the nearest mean, which differs from the tree for "
            f"{mismatch_count:,} of the {len(labels):,} clustered rows."
        ]
    return []


def validate_can_assign(fit: Fit) -> None:
    if fit.assigns_by_row and fit.training_rows is None:
        raise ValueError(
            "This result assigns by the nearest clustered row, but was saved without its rows. "
            "Cluster the table again, and save the result with `include_rows=True`."
        )


def predict_labels(result: Result, cases: Cases, **running: Any) -> np.ndarray:
    """Return each row's cluster in the model's own numbering, or -1 for a mixture's outlier."""
    fit = result.fit
    if not cases.n_rows:
        return np.empty(0, np.intp)
    if result.method not in LINKAGES:
        labels = _configure_estimator(fit, **running).predict(cases)
        if result.method == "bisecting":  # the tree may have more leaves than the chosen k
            return cut(fit.estimator.linkage_matrix_, result.k)[labels]
        return labels
    if fit.training_rows is None:
        return _find_nearest(cases, fit.centers, fit.estimator.metric, **running)
    training_labels = fit.numbers.argsort()[result.row_labels[result.row_labels != DROPPED]]
    return training_labels[_find_nearest(cases, fit.training_rows, fit.estimator.metric, **running)]


def predict_probabilities(result: Result, cases: Cases, **running: Any) -> np.ndarray:
    """Return a mixture's (rows, components) probabilities, with any outlier component last."""
    if not cases.n_rows:
        return np.empty((0, result.k + result.fit.estimator.outlier_component))
    return _configure_estimator(result.fit, **running).predict_proba(cases)


def _configure_estimator(fit: Fit, **running: Any) -> Any:
    return copy.copy(fit.estimator).set_params(**running)


def _find_nearest(cases: Cases, points: np.ndarray, metric: Any, **running: Any) -> np.ndarray:
    """Return the index of the nearest of `points` to each row, under the linkage's `metric`."""
    points = np.ascontiguousarray(points, np.float64)
    # SciPy estimates the last two metrics' parameters from the data, so they are not stored.
    if metric in ("euclidean", "l2", "sqeuclidean", "seuclidean", "mahalanobis"):
        with closing(open_rows(cases, len(points), **running)) as rows:
            return rows.map(
                lambda backend, chunk: backend.nearest(chunk, points, labels=True).labels
            )
    from scipy.spatial.distance import cdist

    metric = "cityblock" if metric in ("l1", "manhattan") else metric
    blocks = cases.blocks(0, max(1, _BLOCK_CELLS // max(len(points), cases.n_columns)))
    return np.concatenate([cdist(block, points, metric).argmin(axis=1) for block in blocks])
