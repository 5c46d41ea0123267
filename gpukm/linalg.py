"""Factors of covariances and precisions on the host.

Arrays have the shapes that `Gaussians` gives whiteners: (k, d, d), (1, d, d), (k, d) or (k, 1).
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri
from threadpoolctl import ThreadpoolController

ILL_DEFINED = (
    "Fitting the mixture model failed because some components have ill-defined empirical "
    "covariance (for instance caused by singleton or collapsed samples). Try to decrease the "
    "number of components, increase reg_covar, or scale the input data."
)
NOT_FINITE = "X is too widely spread for a covariance in its dtype. Rescale it."

JITTERS = 10.0 ** np.arange(-12, -1)
MAX_ASYMMETRY = 1e-4  # of a precision, relative to the geometric mean of two diagonal entries
_NARROWEST_THREADED = 32  # BLAS libraries keep smaller matrices on one thread by themselves
_blas_lock, _blas = threading.Lock(), cache(ThreadpoolController)


def diagonals(matrices: np.ndarray) -> np.ndarray:
    """A writable view of the variances, or of the whiteners' diagonals."""
    return np.einsum("cii->ci", matrices) if matrices.ndim == 3 else matrices


def outer(vectors: np.ndarray, full: bool) -> np.ndarray:
    return vectors[:, :, None] * vectors[:, None, :] if full else vectors * vectors


@contextmanager
def limit_blas_threads(d: int) -> Iterator[None]:
    """Idle BLAS threads would spin through the next E step, and their count would sway the bits."""
    if d < _NARROWEST_THREADED:
        yield
        return
    with _blas_lock, _blas().limit(limits=1, user_api="blas"):
        yield


def whiteners_of(covariances: np.ndarray, *, repair: bool) -> np.ndarray:
    """Inverse Cholesky factors. With `repair`, a matrix that rounding has left indefinite gets, in
    place, the least power of ten times its diagonal that cures it.
    """
    if not (diagonals(covariances) > 0).all():
        raise ValueError(ILL_DEFINED)
    if covariances.ndim == 2:
        return covariances**-0.5
    with limit_blas_threads(covariances.shape[1]):
        return np.array([_inverse(_cholesky(covariance, repair)) for covariance in covariances])


def _cholesky(covariance: np.ndarray, repair: bool) -> np.ndarray:
    factor, failed = dpotrf(covariance.T, lower=True)
    for jitter in JITTERS if failed and repair else ():
        diagonals(covariance[None])[0] *= 1 + jitter
        factor, failed = dpotrf(covariance.T, lower=True)
        if not failed:
            break
    if failed:
        raise ValueError(ILL_DEFINED)
    return factor


def _inverse(lower: np.ndarray) -> np.ndarray:
    return dtrtri(lower, lower=True)[0]


def bound_condition_numbers(whiteners: np.ndarray) -> np.ndarray:
    """Return for each whitener W an upper bound on the spectral norm of |W| |inverse of W|.

    Rounding errors in W x, relative to its length, grow by that factor. Column units do not matter.
    """
    if whiteners.ndim == 2:
        return np.ones(len(whiteners))
    with limit_blas_threads(whiteners.shape[1]):
        inverses = abs(np.array([_inverse(whitener) for whitener in whiteners]))
        magnitudes = abs(whiteners)
        row_sums = magnitudes @ inverses.sum(axis=2, keepdims=True)
        column_sums = magnitudes.sum(axis=1, keepdims=True) @ inverses
    return np.sqrt(row_sums.max(axis=(1, 2)) * column_sums.max(axis=(1, 2)))


def precisions_of(whiteners: np.ndarray) -> np.ndarray:
    if whiteners.ndim == 2:
        return whiteners**2
    with limit_blas_threads(whiteners.shape[1]):
        return whiteners.mT @ whiteners


def from_precisions(precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Covariances and whiteners. Raises LinAlgError unless the precisions are valid."""
    if (diagonals(precisions) <= 0).any():
        raise np.linalg.LinAlgError
    if precisions.ndim == 2:
        return 1 / precisions, np.sqrt(precisions)
    tolerances = outer(np.sqrt(MAX_ASYMMETRY * diagonals(precisions)), True)
    if (abs(precisions - precisions.mT) > tolerances).any():
        raise np.linalg.LinAlgError
    with limit_blas_threads(precisions.shape[1]):
        # Factoring from the last column back gives precision = WᵀW with W lower triangular.
        whiteners = np.linalg.cholesky(precisions[:, ::-1, ::-1])[:, ::-1, ::-1].mT.copy()
        roots = np.array([_inverse(whitener) for whitener in whiteners])
        return roots @ roots.mT, whiteners
