"""Primitives behind moments and Gaussian mixtures."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

import numpy as np

from gpukm.protocols.memory import Array, Chunk

type RowOutput = Literal["labels", "log_densities", "probabilities"]

AMBIGUOUS = -2  # the label of a row that float32 cannot decide
MIN_WEIGHT = 1e-30  # of a component without rows, which keeps its mean and covariance


class Moments(NamedTuple):
    """Weighted float64 sums about given means. They add across chunks."""

    weights: Array  # (k,)
    offsets: Array  # (k, d), sum of weight * (row - mean)
    scatter: Array  # (k, d) squares or (k, d, d) outer products of (row - mean), weighted


class Mixture(NamedTuple):
    """Float64 parameters. Covariances and whiteners have the shapes that `Gaussians` lists."""

    weights: Array  # (k,); they add to 1 with `background`. On the host unless extrapolated.
    means: Array  # (k, d)
    covariances: Array
    whiteners: Array
    background: float = 0.0  # the weight of the uniform component, if there is one
    log_volume: float = 0.0  # of its box


class Floor(NamedTuple):
    """What is added to variances: `absolute`, and `relative` times themselves."""

    absolute: np.ndarray  # (d,)
    relative: float
    resolution: np.ndarray | None = None  # (d,) usual steps between values, if it follows them


class Gaussians(NamedTuple):
    """Float64 arrays that give component c the weighted log density

        log_scales[c] - |whiteners[c] (row - means[c])|² / 2.

    The shape of `whiteners` says what they are: (k, d, d) lower triangles, (1, d, d) one triangle
    for all, (k, d) diagonals or (k, 1) scalars.
    """

    log_scales: Array  # (k,), -inf for a component without weight
    means: Array  # (k, d), representable in the chunk's dtype
    whiteners: Array
    # (k,), negative. A density below exp(log_cutoffs[c]) times the row's largest may count as 0.
    log_cutoffs: Array
    log_background: float = -np.inf  # the weighted log density of a uniform component

    @property
    def is_full(self) -> bool:
        return len(self.whiteners.shape) == 3

    @property
    def is_tied(self) -> bool:
        return len(self.whiteners) < len(self.means)

    @property
    def n_outcomes(self) -> int:
        return len(self.means) + bool(self.log_background > -np.inf)


class Expectation(NamedTuple):
    """What `mixture_step` was asked for; the rest is None. The first two fields add."""

    totals: Array  # (2,) float64: the weighted log-likelihood, and the background's weight
    moments: Moments | None = None  # scatter is (1, d, d), summed over components, if tied
    # (n,) int32 labels, -1 for the background; or, in the chunk's dtype, (n,) log densities or
    # (n, n_outcomes) probabilities, the background's last
    per_row: Array | None = None


def output_layout(
    chunk: Chunk, gaussians: Gaussians, kind: RowOutput
) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and dtype of `Expectation.per_row`."""
    shape = (chunk.n_rows, gaussians.n_outcomes) if kind == "probabilities" else (chunk.n_rows,)
    return shape, np.dtype(np.int32) if kind == "labels" else chunk.dtype


class MixturePrimitives(Protocol):
    def moments(
        self, chunk: Chunk, labels: Array | None, means: Array, *, full: bool = False
    ) -> Moments:
        """Moments about (k, d) float64 `means` for int32 `labels`; None puts all in cluster 0."""

    def mixture_step(
        self,
        chunk: Chunk,
        gaussians: Gaussians,
        *,
        moments: bool = False,
        per_row: RowOutput | None = None,
    ) -> Expectation:
        """The E step in one pass, with `moments` about the means weighted by responsibility.

        It computes in at least the chunk's precision. If every density of a row of positive weight
        vanishes in that precision, the log-likelihood is not finite. Ties go to the lowest label.
        Where labels alone are asked for, of rows without weights, only that finiteness is defined.
        """

    def label_rows(self, chunk: Chunk, gaussians: Gaussians) -> tuple[Array, bool]:
        """Return labels, and whether any row is `AMBIGUOUS` and must be scored in float64.

        The chunk is float32, and the Gaussians are on the host. The other labels are those of
        float64, by a proven bound.
        """

    def compute_gaussians(self, model: Mixture, dtype: np.dtype, log_cutoff: float) -> Gaussians:
        """Return the model's densities for rows of `dtype`.

        A component's cutoff is `log_cutoff` plus the logarithm of its weight.
        """

    def update_mixture(
        self, model: Mixture, moments: Moments, centers: Array, floor: Floor, past: np.ndarray
    ) -> Mixture:
        """Return `model` with the means, covariances and whiteners of the M step.

        `moments` are about `centers`, with their weights on the host. Each component of `model`
        counts as rows of weight `past` (k,). With a positive floor, a covariance that rounding has
        left indefinite is repaired. Any other invalid covariance either raises ValueError, or
        gives NaN whiteners, whose log-likelihood is NaN: a device reports it without a wait.
        """

    def extrapolate_mixture(
        self, previous: Mixture, model: Mixture, momentum: float, max_change: float
    ) -> Mixture:
        """Continue the move from `previous` to `model` by the fraction `momentum`.

        Only components whose weight and whitener's diagonal changed by a fraction below
        `max_change` move. Weights move geometrically. The covariances remain those of `model`.
        """

    def invert_precisions(self, precisions: np.ndarray, scratch_bytes: int) -> tuple[Array, Array]:
        """Return covariances and whiteners. Raises LinAlgError unless the precisions are valid."""

    def export_covariances(self, model: Mixture, dtype: np.dtype) -> Sequence[np.ndarray]:
        """Return the covariances, transposed whiteners and precisions as host arrays of `dtype`."""
