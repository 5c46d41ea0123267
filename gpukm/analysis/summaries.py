"""Reducing a clustering to the few numbers that profiles and plots show."""

from typing import Any

import numpy as np

from gpukm.algorithms.silhouette import group_by_label
from gpukm.algorithms.tree import cut
from gpukm.analysis.cases import Cases
from gpukm.analysis.methods import cut_tree
from gpukm.analysis.principal import Axes
from gpukm.analysis.records import Biplot, Fit, Profile, TreeTop
from gpukm.analysis.univariate import moments, observed, quantiles

_BOX_SHARES = [0.05, 0.25, 0.5, 0.75, 0.95]
_TREE_LEAVES = 50


def number_by_size(labels: np.ndarray, k: int, counts: np.ndarray | None) -> np.ndarray:
    """Each cluster's number: 0 for the most rows, and in order of appearance among equals."""
    return _ranks(np.bincount(labels, counts, k), _first_rows(labels, k))


def _first_rows(labels: np.ndarray, k: int) -> np.ndarray:
    first = np.full(k, len(labels))
    np.minimum.at(first, labels, np.arange(len(labels)))
    return first


def _ranks(sizes: Any, first_rows: Any) -> np.ndarray:
    return np.lexsort((first_rows, np.negative(sizes))).argsort().astype(np.int32)


def make_profile(
    cases: Cases, labels: np.ndarray, k: int, box_shares: list[float] = _BOX_SHARES
) -> Profile:
    """Of the values that the table holds: imputed ones do not count."""
    order, sizes = group_by_label(labels, k)
    all_weights, owners = None if cases.weights is None else cases.weights[order], labels[order]
    names = [column.name for column in cases.variables if column.kind != "nominal"]
    table, shares = np.full((k, len(names), 3 + len(box_shares)), np.nan), {}
    for column, all_values in zip(cases.variables, cases.values, strict=True):
        values, weights, own = observed(all_values[order], all_weights, owners)
        if column.kind == "nominal":
            cells = own.astype(np.intp) * column.width + values.astype(np.intp)
            counts = np.bincount(cells, weights, k * column.width).reshape(k, -1)
            totals = counts.sum(axis=1, keepdims=True)
            shares[column.name] = counts / np.where(totals > 0, totals, np.nan)
            continue
        found, ends = table[:, names.index(column.name)], own.searchsorted(np.arange(k + 1))
        lengths = np.diff(ends)
        found[lengths > 0, :3] = moments(values, weights, lengths[lengths > 0])
        n = np.fmax(found[:, 0], lengths)
        found[:, 2] *= np.sqrt(n / np.where(n > 1, n - 1, np.nan))
        for cluster in np.flatnonzero(lengths) if box_shares else ():
            run = slice(ends[cluster], ends[cluster + 1])
            run_weights = None if weights is None else weights[run]
            found[cluster, 3:] = quantiles(values[run], run_weights, box_shares)
    weights = (
        None if cases.weights is None else cases.weight_unit * np.bincount(labels, cases.weights, k)
    )
    counts, means, deviations = np.nan_to_num(table[..., 0]), table[..., 1], table[..., 2]
    return Profile(names, sizes, weights, counts, means, deviations, table[..., 3:], shares)


def make_biplot(
    cases: Cases, axes: Axes, shown: np.ndarray, labels: np.ndarray, fit: Fit
) -> Biplot:
    """The rows `shown`, and the clusters, on the first two principal components."""
    order, loadings, covariances = fit.numbers.argsort(), axes.loadings, None
    if structure := getattr(fit.estimator, "covariance_type", None):
        spread = fit.estimator.covariances_
        if structure in ("diag", "spherical"):
            covariances = loadings.T @ (spread.reshape(len(order), -1, 1) * loadings)
        else:
            covariances = np.broadcast_to(loadings.T @ spread @ loadings, (len(order), 2, 2))
    return Biplot(
        points=(cases.encode(shown) - axes.mean) @ loadings,
        labels=labels[shown],
        centers=(fit.centers[order] - axes.mean) @ loadings,
        covariances=None if covariances is None else covariances[order],
        names=cases.coordinate_names,
        loadings=loadings,
        shares=np.append(axes.squares, 0)[:2] / (axes.squares.sum() or 1),
    )


def make_tree_top(cases: Cases, tree: Any, k: int, shown: np.ndarray) -> TreeTop:
    matrix = tree.linkage_matrix_
    n = len(matrix) + 1
    count = min(n, max(k, _TREE_LEAVES))
    leaf_of = cut(matrix, count)

    def renumbered(node: int) -> int:
        if node >= 2 * n - count:
            return node - 2 * (n - count)
        while node >= n:
            node = int(matrix[node - n, :2].min())
        return int(leaf_of[node])

    last = matrix[n - count :]
    merges = np.array([renumbered(int(node)) for node in last[:, :2].flat], int).reshape(-1, 2)
    leaves = cut_tree(tree, count)
    profile = make_profile(cases, leaves, count, box_shares=[])
    sizes, first_rows = profile.sizes.tolist(), _first_rows(leaves, count).tolist()
    tops = np.tile(np.arange(count), (count, 1))  # row k - 1: each leaf's node among k clusters
    for row, (left, right) in zip(range(count - 2, -1, -1), merges.tolist(), strict=True):
        below = tops[row + 1]
        tops[row] = np.where((below == left) | (below == right), len(sizes), below)
        sizes.append(sizes[left] + sizes[right])
        first_rows.append(min(first_rows[left], first_rows[right]))
    ranks, is_top = _ranks(sizes, first_rows)[tops], np.zeros((count, len(sizes)), bool)
    np.put_along_axis(is_top, ranks, True, axis=1)
    numbers = np.take_along_axis(is_top.cumsum(axis=1, dtype=np.int32) - 1, ranks, axis=1)
    return TreeTop(merges, last[:, 2].copy(), profile, numbers, leaves[shown])
