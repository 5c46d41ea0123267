"""The E and M steps that every way of fitting a Gaussian mixture shares.

Parameters and moments stay in the backend's memory. Only the log-likelihood and the components'
weights reach the host, once per E step.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpukm.algorithms.covariance import Structure
from gpukm.linalg import ILL_DEFINED, NOT_FINITE
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.mixture import (
    AMBIGUOUS,
    MIN_WEIGHT,
    Expectation,
    Floor,
    Gaussians,
    Mixture,
    Moments,
    RowOutput,
)

# By bytes. A component is spared rows whose probability is below this times its weight, so all of
# them together would have changed its weight by less than this share.
_NEGLIGIBLE = {4: 2.0**-24, 8: 2.0**-43}
_STARVED = 1e-2  # a weight that falls by this factor is no longer large beside what was skipped


class Sums(NamedTuple):
    """An E step's result. Of the moments, only the weights are sure to be on the host."""

    log_likelihood: float  # per unit of weight
    background: float
    centers: Array  # what the moments are about
    moments: Moments


def as_gaussians(
    backend: Backend, model: Mixture, dtype: np.dtype, *, skip: bool = True
) -> Gaussians:
    log_cutoff = math.log(_NEGLIGIBLE[dtype.itemsize]) if skip else -math.inf
    return backend.compute_gaussians(model, dtype, log_cutoff)


def validate_mixture(backend: Backend, model: Mixture) -> None:
    """Raise the ValueError of a failed M step that the backend has not reported yet."""
    if isinstance(model.whiteners, np.ndarray):  # An M step on the host raises at once.
        return
    if _has_failed(backend, as_gaussians(backend, model, np.dtype(np.float64))):
        is_finite = np.isfinite(backend.download(model.covariances)).all()
        raise ValueError(ILL_DEFINED if is_finite else NOT_FINITE)


def _has_failed(backend: Backend, gaussians: Gaussians) -> bool:
    return bool(np.isnan(backend.download(gaussians.log_scales)).any())


def _convert_to_float64(backend: Backend, chunk: Chunk) -> Chunk:
    converted = backend.load(backend.download_rows(chunk), np.dtype(np.float64), check=False)
    converted.weights, converted.scratch_bytes = chunk.weights, chunk.scratch_bytes
    return converted


def _label_float32_rows(backend: Backend, chunk: Chunk, gaussians: Gaussians) -> Array:
    """Return the labels, with the rows that the backend finds ambiguous scored in float64."""
    labels, has_ambiguous_rows = backend.label_rows(chunk, gaussians)
    if not has_ambiguous_rows:
        return labels
    labels = backend.download(labels)
    indices = np.flatnonzero(labels == AMBIGUOUS)
    step = max(1, chunk.scratch_bytes // (16 * chunk.n_columns))
    for start in range(0, len(indices), step):
        batch = indices[start : start + step]
        rows = _convert_to_float64(backend, backend.take(chunk, batch))
        labels[batch] = backend.download(_step(backend, rows, gaussians, per_row="labels").per_row)
    return backend.upload(labels)


def _step(backend: Backend, chunk: Chunk, gaussians: Gaussians, **wanted: Any) -> Expectation:
    """`mixture_step`, repeated in float64 if a row is too far out for float32."""
    result = backend.mixture_step(chunk, gaussians, **wanted)
    if np.isfinite(backend.download(result.totals)).all() or _has_failed(backend, gaussians):
        return result
    if chunk.dtype == np.float64:
        raise ValueError(
            "A row of X is so far from every component that its density is beyond float64."
        )
    result = _step(backend, _convert_to_float64(backend, chunk), gaussians, **wanted)
    if result.per_row is None:
        return result
    with np.errstate(over="ignore"):
        narrow = backend.download(result.per_row).astype(chunk.dtype)
    return result._replace(per_row=backend.upload(narrow))


def per_row(rows: Rows, model: Mixture, kind: RowOutput) -> Any:
    gaussians = as_gaussians(rows.backend, model, rows.dtype, skip=kind != "probabilities")

    def step(backend: Backend, chunk: Chunk) -> Array:
        chunk = replace(chunk, weights=None)
        if kind == "labels" and chunk.dtype == np.float32:
            return _label_float32_rows(backend, chunk, gaussians)
        return _step(backend, chunk, gaussians, per_row=kind).per_row

    return rows.map(step)


def log_likelihood(rows: Rows, model: Mixture) -> float:
    """Per unit of weight."""
    gaussians = as_gaussians(rows.backend, model, rows.dtype)
    totals = rows.reduce(lambda backend, chunk: _step(backend, chunk, gaussians).totals)
    total = float(rows.backend.download(totals)[0])
    if math.isnan(total):
        validate_mixture(rows.backend, model)
    return total / rows.total_weight


def expect(rows: Rows, model: Mixture, *, skip: bool = True) -> Sums:
    gaussians = as_gaussians(rows.backend, model, rows.dtype, skip=skip)
    result = rows.reduce(lambda backend, chunk: _step(backend, chunk, gaussians, moments=True))
    assert result.moments is not None
    total, background = rows.backend.download(result.totals).tolist()
    if math.isnan(total):
        validate_mixture(rows.backend, model)
    moments = result.moments._replace(weights=rows.backend.download(result.moments.weights))
    return Sums(total / rows.total_weight, background, gaussians.means, moments)


def expect_carefully(rows: Rows, model: Mixture) -> Sums:
    """Like `expect`, but a component far from all rows still finds its way to the nearest."""
    sums = expect(rows, model)
    starved = sums.moments.weights < _STARVED * rows.total_weight * model.weights
    if (starved & (model.weights > _NEGLIGIBLE[rows.dtype.itemsize])).any():
        return expect(rows, model, skip=False)
    return sums


def maximize(
    backend: Backend,
    sums: Sums,
    model: Mixture,
    structure: Structure,
    floor: Floor,
    past: np.ndarray | None = None,
) -> Mixture:
    """The M step. With `past`, each component of `model` stays in as that much weight of rows.

    A failure may be raised only by the next E step, or by `validate_mixture`.
    """
    total = sums.moments.weights.sum() + sums.background
    weights = np.maximum(sums.moments.weights / total, MIN_WEIGHT)
    if past is None:  # A component without rows keeps its old parameters.
        past = np.where(weights <= MIN_WEIGHT, 0.0 if structure.tied else total, 0.0)
    model = backend.update_mixture(model, sums.moments, sums.centers, floor, past)
    background = max(sums.background / total, MIN_WEIGHT) if model.background else 0.0
    return model._replace(weights=weights, background=background)
