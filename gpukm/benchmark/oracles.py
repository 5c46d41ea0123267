"""Float64 reference answers that share no code with the backends."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.mixture import GaussianMixture

# Float64 values in one block of scores: 8 MB stays in a CPU's cache, and 256 MB fills a GPU.
_HOST_BLOCK_SIZE = 1 << 20
_GPU_BLOCK_SIZE = 1 << 25


def check_labels(
    xp: ModuleType, X: Any, centers: Any, labels: Mapping[str, Any]
) -> tuple[dict[str, float], float]:
    """Return the count of wrong labels in each entry of `labels`, and the inertia of `centers`.

    A label is wrong if its center is farther from the row than the nearest one is, by more than
    the rounding error of the float64 product. So either center of a tie is accepted.
    """
    centers = centers.astype(np.float64)
    origin = centers.mean(axis=0)
    centers -= origin
    center_norms = (centers * centers).sum(axis=1)
    relative_error = 4 * (X.shape[1] + 2) * np.finfo(np.float64).eps
    block_rows = max(1, (_HOST_BLOCK_SIZE if xp is np else _GPU_BLOCK_SIZE) // max(centers.shape))
    wrong_counts: dict[str, Any] = dict.fromkeys(labels, 0)
    inertia = 0.0
    for start_row in range(0, len(X), block_rows):
        block = slice(start_row, start_row + block_rows)
        rows = X[block] - origin
        row_norms = (rows * rows).sum(axis=1)
        # (k, block_rows): squared distances less `row_norms`
        scores = xp.dot(-2 * centers, rows.T)
        scores += center_norms[:, None]
        best_scores = scores.min(axis=0)
        inertia += (best_scores + row_norms).sum()
        max_scores = best_scores + relative_error * (row_norms + center_norms.max())
        row_indices = xp.arange(len(rows))
        for name, all_labels in labels.items():
            block_labels = all_labels[block].astype(np.int64)
            valid_labels = block_labels.clip(0, len(centers) - 1)
            is_farther = scores[valid_labels, row_indices] > max_scores
            wrong_counts[name] += (is_farther | (block_labels != valid_labels)).sum()
    return {name: int(count) for name, count in wrong_counts.items()}, float(inertia)


def compute_log_densities(model: Any, X: np.ndarray) -> np.ndarray:
    """Return the log density of each row of X under the parameters of the mixture `model`."""
    reference = GaussianMixture(model.n_components, covariance_type=model.covariance_type)
    for attribute in ("weights_", "means_", "precisions_cholesky_"):
        setattr(reference, attribute, getattr(model, attribute).astype(np.float64))
    return reference.score_samples(X.astype(np.float64))


def compute_silhouettes(xp: ModuleType, X: Any, labels: Any, row_indices: np.ndarray) -> np.ndarray:
    """Return the Euclidean silhouettes of the rows `row_indices`, from direct differences."""
    X = X.astype(np.float64)
    cluster_sizes = xp.bincount(labels)
    silhouettes = np.zeros(len(row_indices))
    for output_index, row_index in enumerate(row_indices.tolist()):
        label = int(labels[row_index])
        if cluster_sizes[label] == 1:
            continue
        distances = xp.linalg.norm(X - X[row_index], axis=1)
        distance_sums = xp.bincount(labels, weights=distances)
        within = float(distance_sums[label] / (cluster_sizes[label] - 1))
        is_other_cluster = (cluster_sizes > 0) & (xp.arange(len(cluster_sizes)) != label)
        between = float((distance_sums[is_other_cluster] / cluster_sizes[is_other_cluster]).min())
        silhouettes[output_index] = (between - within) / max(between, within)
    return silhouettes
