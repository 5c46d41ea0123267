"""Removing from a result the values from which input rows can be recovered."""

import copy
from dataclasses import replace
from typing import Any

from gpukm.algorithms.tree import cut
from gpukm.analysis.methods import LINKAGES
from gpukm.analysis.records import TreeTop
from gpukm.analysis.result import Result


def remove_rows(result: Result) -> Result:
    """Return a copy of `result` without training rows, biplot points or the means of tree leaves.

    A biplot point of a two-column table is the row itself, as is the mean of a one-row leaf.
    """
    biplot, tree = result.overview.biplot, result.overview.tree
    overview = replace(
        result.overview,
        biplot=replace(biplot, points=biplot.points[:0], labels=biplot.labels[:0]),
        tree=None if tree is None else _remove_leaf_values(tree),
    )
    fit = replace(result.fit, estimator=_remove_lower_tree(result), training_rows=None)
    return replace(result, overview=overview, fit=fit)


def _remove_lower_tree(result: Result) -> Any:
    """Return the estimator without the part of its tree below the chosen k, which `assign` ignores.

    A linkage's heights are distances between rows, and a bisecting leaf may be a single row.
    """
    estimator = result.fit.estimator
    if result.method in LINKAGES:
        return type(estimator)(**estimator.get_params())
    if result.method == "bisecting":
        estimator = copy.copy(estimator)
        leaf_clusters = cut(estimator.linkage_matrix_, result.k)
        estimator.cluster_centers_ = result.fit.centers[leaf_clusters]
        estimator._split_centers = estimator._split_centers.copy()
        estimator._split_centers[: len(leaf_clusters) - result.k] = 0
    return estimator


def _remove_leaf_values(tree: TreeTop) -> TreeTop:
    profile = replace(
        tree.profile,
        names=[],
        counts=tree.profile.counts[:, :0],
        means=tree.profile.means[:, :0],
        deviations=tree.profile.deviations[:, :0],
        quantiles=tree.profile.quantiles[:, :0],
        shares={},
    )
    return replace(tree, profile=profile, point_leaves=tree.point_leaves[:0])
