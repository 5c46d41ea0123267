"""Fitting each method for a series of k."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

import gpukm
from gpukm.algorithms.tree import cut
from gpukm.analysis.options import validate_option_names

LINKAGES = ("ward", "centroid", "single", "average", "complete")
ESTIMATOR_NAMES = {
    "kmeans": "KMeans",
    "minibatch": "MiniBatchKMeans",
    "mixture": "GaussianMixture",
    "bisecting": "BisectingKMeans",
    "som": "SelfOrganizingMap",
} | dict.fromkeys(LINKAGES, "AgglomerativeClustering")
METHODS = tuple(ESTIMATOR_NAMES)
TREES = (*LINKAGES, "bisecting")
_DEFAULTS: dict[str, dict[str, Any]] = {"mixture": {"reg_covar": "rounding"}, "som": {"grid": None}}

# Set by `cluster` itself, or a start in coordinates that the user does not see.
_RESERVED = {
    *("n_clusters", "n_components", "linkage", "distance_threshold", "random_state"),
    *("backend", "memory_limit"),
    *("weights_init", "means_init", "precisions_init"),
}


class Partition(NamedTuple):
    k: int
    estimator: Any
    labels: np.ndarray  # int32, in the model's own numbering; k for a mixture's outliers

    @property
    def group_count(self) -> int:
        """The clusters, plus one group for a mixture's outliers."""
        return self.k + bool(getattr(self.estimator, "outlier_component", False))


def make_estimator(
    method: str, options: dict[str, Any], general_names: Collection[str], **shared: Any
) -> Any:
    """An unfitted estimator with the user's `options`, and such `shared` ones as it takes.

    `general_names` are the options of `cluster` itself, which an error may suggest.
    """
    estimator = getattr(gpukm, ESTIMATOR_NAMES[method])()
    known = estimator.get_params()
    known_names = {*general_names, *(known.keys() - _RESERVED)}
    validate_option_names(options, known_names, f"The method {method!r}")
    if options.get("metric") == "precomputed":
        raise ValueError(
            "The table must hold measurements. For a matrix of distances, use gpukm.linkage or "
            "gpukm.AgglomerativeClustering with metric='precomputed'."
        )
    if np.ndim(options.get("init", "")):
        raise ValueError("Here init must name a way of seeding: the columns are rescaled first.")
    shared["linkage"] = method
    options = _DEFAULTS.get(method, {}) | options
    return type(estimator)(**options, **{key: shared[key] for key in shared.keys() & known})


def partitions(
    method: str, template: Any, X: Any, ks: list[int], weights: np.ndarray | None
) -> Iterator[Partition]:
    """A partition for each k, ascending. A tree is built once, and cut."""
    weighted = {} if weights is None else {"sample_weight": weights}

    def configured(**size: Any) -> Any:
        return type(template)(**vars(template) | size)

    if method in TREES:
        tree = configured(n_clusters=ks[-1]).fit(X, **weighted)
        for k in ks:
            yield Partition(k, tree, cut_tree(tree, k))
        return
    for k in ks:
        if method == "som":
            model = configured(grid=template.grid or _squarest_grid(k))
        else:
            model = configured(**{"n_components" if method == "mixture" else "n_clusters": k})
        labels = np.asarray(model.fit_predict(X, **weighted), np.int32)
        if getattr(model, "outlier_component", False):
            labels = np.where(labels < 0, k, labels)
        yield Partition(k, model, labels)


def cut_tree(tree: Any, k: int) -> np.ndarray:
    """Each row's cluster when all but the last k - 1 merges are made."""
    labels = cut(tree.linkage_matrix_, k).astype(np.int32)
    return labels[tree.labels_] if isinstance(tree, gpukm.BisectingKMeans) else labels


def _squarest_grid(k: int) -> tuple[int, int]:
    rows = max(side for side in range(1, math.isqrt(k) + 1) if k % side == 0)
    return rows, k // rows
