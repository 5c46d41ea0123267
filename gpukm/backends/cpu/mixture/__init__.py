"""Moments and the EM step."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.mixture.labelled import add_labelled_moments
from gpukm.backends.cpu.mixture.step import Model, Outputs, Scratch, add_expectation
from gpukm.backends.cpu.mixture.strips import STRIP_BYTES
from gpukm.backends.cpu.simd import aligned, round_up
from gpukm.backends.gaussians import (
    from_lower_triangles,
    reachable_cutoffs,
    tied_scatter,
    whitened_means,
)
from gpukm.backends.mixture_update import HostMixtureUpdate
from gpukm.backends.reference.mixture import empty_output
from gpukm.backends.score_bounds import compute_score_bounds
from gpukm.protocols import Array, Chunk
from gpukm.protocols.mixture import AMBIGUOUS, Expectation, Gaussians, Moments, RowOutput

_TASK_WORK = 4e6  # multiply-adds, or their like: about what waking a thread costs
_FEWEST_TASK_ROWS = 1024
_ENOUGH_TASKS = 32
_WAVE_BYTES = 8 << 20  # of partial sums waiting to be added
_LABELLED_TILE = 256
_TILE_BYTES = 96 << 10


class CpuMixture(HostMixtureUpdate):
    def moments(
        self, chunk: Chunk, labels: np.ndarray | None, means: np.ndarray, *, full: bool = False
    ) -> Moments:
        k, d = means.shape
        shape = k, d if full else 1, d
        means = np.require(means, np.float64, ["C", "A", "W"])
        labels = np.require(() if labels is None else labels, np.int32, ["C", "A", "W"])
        weights = np.require(
            () if chunk.weights is None else chunk.weights, np.float64, ["C", "A", "W"]
        )

        def add(span: slice, sums: np.ndarray) -> None:
            lists = np.full((3, max(k, _LABELLED_TILE)), -1, np.int32)
            panels = _panels(_LABELLED_TILE if full else 0, d, means.dtype)
            scratch = lists, np.empty(_LABELLED_TILE), panels
            given = chunk.data[span], weights[span], labels[span], means
            add_labelled_moments(*given, *scratch, *_split(sums, k, shape)[1:])

        spans = _spans(chunk.n_rows, d * (8 + shape[1]) + 128, 16 * k)
        sums = _sum_over_tasks(add, spans, k, shape)
        return _moments(sums[1], sums[2], sums[3], full)

    def mixture_step(
        self,
        chunk: Chunk,
        gaussians: Gaussians,
        *,
        moments: bool = False,
        per_row: RowOutput | None = None,
    ) -> Expectation:
        return self._run_step(chunk, gaussians, _model(gaussians, chunk.dtype), moments, per_row)

    def label_rows(self, chunk: Chunk, gaussians: Gaussians) -> tuple[Array, bool]:
        model = _model(gaussians, chunk.dtype)
        bounds = compute_score_bounds(gaussians, is_whitened=len(model.origin) > 0)
        model = model._replace(score_bounds=bounds)
        labels: Array = self._run_step(chunk, gaussians, model, False, "labels").per_row
        return labels, bool(labels.min(initial=0) == AMBIGUOUS)

    def _run_step(
        self,
        chunk: Chunk,
        gaussians: Gaussians,
        model: Model,
        moments: bool,
        per_row: RowOutput | None,
    ) -> Expectation:
        (k, d), dtype, full = gaussians.means.shape, chunk.dtype, gaussians.is_full
        tied = len(model.origin) > 0
        n_summed = k if moments else 0
        shape = min(n_summed, 1 if tied else k), d if full else 1, d
        output = empty_output(chunk, gaussians, per_row)
        unwanted = _unwanted_outputs(dtype)

        def add(span: slice, sums: np.ndarray) -> None:
            data = chunk.data[span]
            weights, unit = _relative_weights(chunk, span)
            outputs = unwanted if output is None else unwanted | {str(per_row): output[span]}
            scratch = _scratch(len(data), k, d, dtype, full and moments)
            out = Outputs(*_split(sums, n_summed, shape), **outputs)
            add_expectation(data, weights, model, scratch, out)
            if unit != 1:
                sums *= unit

        work = k * (2 * d + 32) + len(model.triangles) * d * d / 2
        spans = _spans(chunk.n_rows, (work + 64) * dtype.itemsize / 4)
        totals, weights, offsets, scatter = _sum_over_tasks(add, spans, n_summed, shape)
        if not moments:
            return Expectation(totals, None, output)
        if tied:
            scatter = tied_scatter(scatter, offsets, gaussians.means, model.origin)
        elif gaussians.is_tied:
            scatter = scatter.sum(axis=0, keepdims=True)
        return Expectation(totals, _moments(weights, offsets, scatter, full), output)


def _spans(n_rows: int, work_per_row: float, fewest_rows: int = 0) -> list[slice]:
    """Equal tasks, long enough to repay their own partial sums. A small job gets a power of two."""
    shortest = max(_TASK_WORK / work_per_row, _FEWEST_TASK_ROWS, fewest_rows)
    count = 1 << max(int(n_rows / shortest).bit_length() - 1, 0)
    count = max(min(count, _ENOUGH_TASKS), count // 8)
    return pool.spans(n_rows, round_up(-(-n_rows // count), 64) or 1)


def _model(gaussians: Gaussians, dtype: np.dtype) -> Model:
    (k, d), whiteners = gaussians.means.shape, gaussians.whiteners
    centers, origin = gaussians.means, np.empty(0)
    triangles, scales = np.empty((0, 0, 0)), np.empty((0, 0))
    # Cycles per row: with rows in lanes, and with a listed row's columns in lanes.
    lanes = 64 // dtype.itemsize
    groups = -(-d // lanes)
    if not gaussians.is_full:
        scales, crowded = whiteners, (2.5 * d + 3) / lanes / (3 + 4 * groups)
    elif whitened := whitened_means(gaussians, dtype):
        origin, centers = whitened
        triangles, scales, crowded = whiteners, np.ones((k, 1)), np.inf
    else:
        triangles = whiteners.repeat(k, axis=0) if gaussians.is_tied else whiteners
        listed = 3 + 5 * groups + round_up(d, 8) * (groups + 1) / 2
        crowded = (d * d + 2.5 * d + 3) / lanes / listed
    cutoffs = reachable_cutoffs(gaussians, dtype)
    log_scales, cutoffs, means, triangles, scales, origin, centers = (
        np.array(array, dtype, order="C")
        for array in (
            gaussians.log_scales,
            cutoffs,
            gaussians.means,
            triangles,
            scales,
            origin,
            centers,
        )
    )
    background = dtype.type(gaussians.log_background)
    return Model(
        log_scales,
        cutoffs,
        background,
        means,
        triangles,
        scales,
        origin,
        centers,
        crowded,
        np.empty((0, 4), dtype),
    )


def _relative_weights(chunk: Chunk, span: slice) -> tuple[np.ndarray, float]:
    """Weights over their largest, which float32 can hold, and that largest."""
    if chunk.weights is None:
        return np.ones(span.stop - span.start, chunk.dtype), 1.0
    unit = float(chunk.weights[span].max()) or 1.0
    return (chunk.weights[span] / unit).astype(chunk.dtype), unit


@lru_cache
def _unwanted_outputs(dtype: np.dtype) -> dict[str, np.ndarray]:
    return {
        "labels": np.empty(0, np.int32),
        "log_densities": np.empty(0, dtype),
        "probabilities": np.empty((0, 0), dtype),
    }


def _panels(n_rows: int, d: int, dtype: np.dtype) -> np.ndarray:
    lanes = 64 // dtype.itemsize
    return aligned((2, -(-d // lanes), n_rows + 1, lanes), dtype)


def _scratch(n_rows: int, k: int, d: int, dtype: np.dtype, outer_products: bool) -> Scratch:
    lanes = STRIP_BYTES // dtype.itemsize
    tile_rows = min(max(_TILE_BYTES // ((k + 2 * d) * dtype.itemsize), 256), 1024, n_rows)
    n_strips = -(-tile_rows // lanes)
    tile_rows = n_strips * lanes
    factors, weights = aligned((2, tile_rows), dtype)
    return Scratch(
        aligned((n_strips, round_up(d, 64 // dtype.itemsize), lanes), dtype),
        aligned((n_strips, k + 1, lanes), dtype),
        np.empty((n_strips, k), np.int64),
        factors,
        np.empty(tile_rows, np.int32),
        weights,
        _panels(tile_rows if outer_products else 0, d, dtype),
    )


def _split(sums: np.ndarray, k: int, shape: tuple[int, int, int]) -> list[np.ndarray]:
    """Totals, weights, offsets and a scatter of `shape`, as views of one array."""
    end = 2 + k * (1 + shape[2])
    offsets = sums[2 + k : end].reshape(k, shape[2])
    return [sums[:2], sums[2 : 2 + k], offsets, sums[end:].reshape(shape)]


def _sum_over_tasks(
    add: Callable[[slice, np.ndarray], None],
    spans: list[slice],
    k: int,
    shape: tuple[int, int, int],
) -> list[np.ndarray]:
    """Each span is summed from zero and the results are added in order, a wave at a time."""
    total = np.zeros(2 + k * (1 + shape[2]) + shape[0] * shape[1] * shape[2])

    def partial_sums(span: slice) -> np.ndarray:
        sums = np.zeros(total.size)
        add(span, sums)
        return sums

    wave = max(_WAVE_BYTES // total.nbytes, pool.thread_count()) if len(spans) > 1 else 1
    for part in pool.spans(len(spans), wave):
        for sums in pool.run(partial_sums, spans[part]):
            total += sums
    return _split(total, k, shape)


def _moments(weights: np.ndarray, offsets: np.ndarray, scatter: np.ndarray, full: bool) -> Moments:
    return Moments(weights, offsets, from_lower_triangles(scatter) if full else scatter[:, 0])
