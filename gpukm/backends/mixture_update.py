"""The M step and momentum in NumPy, for every backend whose parameters are on the host."""

import math
from collections.abc import Sequence

import numpy as np

from gpukm.linalg import NOT_FINITE, diagonals, from_precisions, outer, precisions_of, whiteners_of
from gpukm.protocols import Array
from gpukm.protocols.mixture import MIN_WEIGHT, Floor, Gaussians, Mixture, Moments


def compute_log_background(model: Mixture) -> float:
    """Return the weighted log density of the uniform component."""
    return math.log(model.background) - model.log_volume if model.background else -math.inf


class HostMixtureUpdate:
    def compute_gaussians(self, model: Mixture, dtype: np.dtype, log_cutoff: float) -> Gaussians:
        d = model.means.shape[1]
        log_weights = np.log(np.maximum(model.weights, MIN_WEIGHT))
        columns_per_entry = d // model.whiteners.shape[1]
        log_determinants = np.log(diagonals(model.whiteners)).sum(axis=1) * columns_per_entry
        return Gaussians(
            log_weights + log_determinants - d / 2 * math.log(2 * math.pi),
            model.means.astype(dtype).astype(np.float64),
            model.whiteners,
            log_weights + log_cutoff,
            compute_log_background(model),
        )

    def update_mixture(
        self, model: Mixture, moments: Moments, centers: Array, floor: Floor, past: np.ndarray
    ) -> Mixture:
        weights, offsets, scatter = moments
        if not np.isfinite(scatter).all():
            raise ValueError(NOT_FINITE)
        is_full = scatter.ndim == 3
        is_tied = len(scatter) < len(weights)
        is_spherical = model.covariances.shape[1] < scatter.shape[1]

        def pool(values: np.ndarray) -> np.ndarray:
            """Return per-component values in a shape that broadcasts to the covariances'."""
            if values.ndim == 1:
                values = values.reshape(-1, *[1] * (scatter.ndim - 1))
            if is_tied:
                return values.sum(axis=0, keepdims=True)
            return values.mean(axis=1, keepdims=True) if is_spherical else values

        def pool_squares(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
            if is_tied:
                return np.einsum("ci,cj->ij", vectors * weights[:, None], vectors)[None]
            return pool(outer(vectors * np.sqrt(weights)[:, None], is_full))

        scatter = scatter.copy()
        variances = diagonals(scatter)
        floor_weights = weights.sum(keepdims=True) if is_tied else weights
        variances += floor.relative * np.abs(variances) + floor_weights[:, None] * floor.absolute
        scatter = pool(scatter)
        if past.any():
            leads = model.means - centers
            weights = weights + past
            offsets = offsets + past[:, None] * leads
            scatter += pool(past) * model.covariances + pool_squares(leads, past)
        steps = offsets / np.where(weights > 0, weights, 1)[:, None]
        covariances = (scatter - pool_squares(steps, weights)) / pool(weights)
        is_regularized = bool(floor.absolute.any())
        if is_regularized:  # A long step can cancel more than the floor.
            min_variances = floor.absolute.mean() if is_spherical else floor.absolute
            np.maximum(diagonals(covariances), min_variances, out=diagonals(covariances))
        whiteners = whiteners_of(covariances, repair=is_regularized)
        return model._replace(means=centers + steps, covariances=covariances, whiteners=whiteners)

    def extrapolate_mixture(
        self, previous: Mixture, model: Mixture, momentum: float, max_change: float
    ) -> Mixture:
        """Whiteners stay valid under such a move, which does not depend on the columns' units."""
        weight_ratios = model.weights / previous.weights
        whitener_ratios = diagonals(model.whiteners) / diagonals(previous.whiteners)
        changes = np.maximum(abs(weight_ratios - 1), abs(whitener_ratios - 1).max(axis=1))
        momenta = np.where(changes < max_change, momentum, 0.0)
        weights = model.weights * weight_ratios**momenta
        weights *= model.weights.sum() / weights.sum()
        means = model.means + momenta[:, None] * (model.means - previous.means)
        if len(model.whiteners) < len(momenta):
            momenta = momenta.max(keepdims=True)
        moves = (momenta * (model.whiteners - previous.whiteners).T).T
        return model._replace(weights=weights, means=means, whiteners=model.whiteners + moves)

    def invert_precisions(self, precisions: np.ndarray, scratch_bytes: int) -> tuple[Array, Array]:
        return from_precisions(precisions)

    def export_covariances(self, model: Mixture, dtype: np.dtype) -> Sequence[np.ndarray]:
        factors = model.whiteners.mT if model.whiteners.ndim == 3 else model.whiteners
        arrays = model.covariances, factors, precisions_of(model.whiteners)
        with np.errstate(over="ignore"):
            return [np.array(array, dtype, order="C") for array in arrays]
