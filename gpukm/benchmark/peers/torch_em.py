"""EM as a PyTorch user would write it for speed: batched over components, with no host waits."""

import math
from typing import Any

import torch

_BLOCK_SIZE = 1 << 28  # Values in the largest temporary tensor: 1 GB in float32.


def run_em(
    X: Any, weights: Any, means: Any, precisions: Any, iterations: int, reg_covar: float
) -> float:
    """Return the mean log-likelihood before the last M step.

    `precisions` has the shape (k, d, d) for full covariances, or (k, d) for diagonal ones.
    """
    origin = X.mean(dim=0)  # Raw second moments about the mean lose fewer digits.
    X = X - origin
    means = means - origin
    is_full = precisions.ndim == 3
    factors = torch.linalg.cholesky_ex(precisions).L if is_full else precisions.sqrt()
    for _ in range(iterations):
        log_likelihood, counts, sums, second_moments = _run_e_step(X, weights, means, factors)
        counts = counts + 10 * torch.finfo(X.dtype).eps
        weights = counts / len(X)
        means = sums / counts[:, None]
        if is_full:
            identity = torch.eye(X.shape[1], dtype=X.dtype, device=X.device)
            covariances = second_moments / counts[:, None, None] + reg_covar * identity
            covariances -= means[:, :, None] * means[:, None, :]
            lower = torch.linalg.cholesky_ex(covariances).L
            factors = torch.linalg.solve_triangular(lower, identity, upper=False).mT
        else:
            factors = (second_moments / counts[:, None] - means.square() + reg_covar).rsqrt()
    return float(log_likelihood) / len(X)


def _run_e_step(X: Any, weights: Any, means: Any, factors: Any) -> list[Any]:
    """Return the sums of log-likelihoods, responsibilities, and first and second moments.

    Component j has the precision `factors[j] @ factors[j].T`, or `factors[j] ** 2` if diagonal.
    """
    k, d = means.shape
    is_full = factors.ndim == 3
    diagonals = factors.diagonal(dim1=1, dim2=2) if is_full else factors
    log_scales = weights.log() + diagonals.log().sum(dim=1) - d / 2 * math.log(2 * math.pi)
    if is_full:  # One product whitens a block for all components.
        coefficients = factors.permute(1, 0, 2).reshape(d, k * d)
        offsets = -(means[:, None, :] @ factors).reshape(k * d)
    else:  # One product over [x, x²] gives the log densities.
        precisions = factors.square()
        coefficients = torch.cat([means * precisions, -precisions / 2], dim=1).T
        offsets = log_scales - (means.square() * precisions).sum(dim=1) / 2

    block_sums = []
    for rows in X.split(max(1, _BLOCK_SIZE // (k * d if is_full else max(k, 2 * d)))):
        if is_full:
            whitened = torch.addmm(offsets, rows, coefficients).view(-1, k, d)
            log_densities = log_scales - torch.linalg.vector_norm(whitened, dim=2).square() / 2
        else:
            features = torch.cat([rows, rows.square()], dim=1)
            log_densities = torch.addmm(offsets, features, coefficients)
        log_likelihoods = log_densities.logsumexp(dim=1, keepdim=True)
        responsibilities = log_densities.sub_(log_likelihoods).exp_()
        if is_full:
            weighted_rows = (responsibilities[:, :, None] * rows[:, None, :]).view(-1, k * d)
            moments = [responsibilities.T @ rows, (weighted_rows.T @ rows).view(k, d, d)]
        else:
            moments = list((responsibilities.T @ features).split(d, dim=1))
        block_sums.append([log_likelihoods.sum(), responsibilities.sum(dim=0), *moments])
    return [sum(parts) for parts in zip(*block_sums, strict=True)]
