"""The host's part of the compiled E steps."""

import math

import numpy as np

from gpukm.protocols.mixture import Gaussians

_NARROWEST_TIED = 5  # with fewer columns, whitening each row only once saves nothing


def get_max_whitened_magnitude(dtype: np.dtype) -> float:
    """Return the size of a whitened mean's terms beyond which half of the digits are lost."""
    return float(np.finfo(dtype).eps ** -0.5)


def whitened_means(gaussians: Gaussians, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | None:
    """An origin among a tied model's means and the means whitened about it, so that each row is
    whitened once. None for a model to treat as k triangles: one that is not tied, or so widely
    spread that whitening about one origin would lose half the digits.
    """
    if not gaussians.is_tied or gaussians.means.shape[1] < _NARROWEST_TIED:
        return None
    origin = gaussians.means.mean(axis=0).astype(dtype)
    gaps, whitener = gaussians.means - origin, gaussians.whiteners[0]
    reach = np.einsum("ij,j->i", abs(whitener), abs(gaps).max(axis=0)).max()
    if reach > get_max_whitened_magnitude(dtype):
        return None
    return origin, np.einsum("cj,ij->ci", gaps, whitener)


def tied_scatter(
    products: np.ndarray, offsets: np.ndarray, means: np.ndarray, origin: np.ndarray
) -> np.ndarray:
    """The summed scatter, from the sum over rows of (row - expected mean)(row - origin)ᵀ.

    That takes one product a row, not k. Its first factor is small, so rounding errors grow only
    in proportion to the distance between the means, as the rows' own do.
    """
    return products - np.einsum("ci,cj->ij", offsets, means - origin)


def get_min_log_cutoff(dtype: np.dtype) -> float:
    """Return the lowest cutoff whose exponential does not underflow `dtype`."""
    return math.log(np.finfo(dtype).tiny) + 1


def reachable_cutoffs(gaussians: Gaussians, dtype: np.dtype) -> np.ndarray:
    """The (k + 1,) cutoffs, the background's last, none so low that its exponential underflows."""
    underflow = get_min_log_cutoff(dtype)
    return np.append(np.maximum(gaussians.log_cutoffs, underflow), underflow)


def from_lower_triangles(matrices: np.ndarray) -> np.ndarray:
    return np.where(np.tri(matrices.shape[-1], dtype=bool), matrices, matrices.mT)
