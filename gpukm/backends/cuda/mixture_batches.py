"""The E step on CUDA, in batches of rows. See kernels/mixture.cu."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.launch import WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import CudaMemory, probe_chunk
from gpukm.backends.cuda.mixture_filter import FILTER, MAX_FILTERED_COLUMNS, ComponentFilter
from gpukm.backends.cuda.mixture_fused import NARROW_PITCHES
from gpukm.backends.cuda.moments import (
    TOTAL_COUNT,
    MomentAccumulator,
)
from gpukm.backends.cuda.programs import FLOATS, Program, Variant, variants
from gpukm.backends.cuda.row_lists import ITEM_ROWS, MAX_BATCH_PAIRS, RowLists
from gpukm.backends.cuda.workspace import Workspace, get_scratch_bytes, slice_optional
from gpukm.protocols import Chunk
from gpukm.protocols.mixture import Gaussians, RowOutput

logger = logging.getLogger(__name__)

# As in kernels/mixture.cu.
THREADS, _TOTALS_THREADS, GROUP_SIZE = 128, 1024, 8
_ROW_OUTPUTS: tuple[RowOutput, ...] = ("labels", "log_densities", "probabilities")
_RESIDENT_BLOCKS = 3  # Per multiprocessor, of the filters.
# A diagonal model of fewer components is scored in less time than its filter takes.
_MIN_FILTERED_DIAGONALS = 17
# A listed diagonal pair costs about as much as this many pairs of `score_all_diagonal`.
_LISTED_DIAGONAL_COST = 4


def _probe(backend: Any, variant: Variant) -> list[Any]:
    results = []
    cases = [
        (3, (3, 3, 3)),
        (3, (3, 5)),
        (3, (1, 7, 7)),
        (2, (2, 9, 9)),
        (3, (1, 9, 9)),
        (1, (1, 18, 18)),
    ]
    for k, shape in cases:
        chunk = probe_chunk(backend, 40, shape[1], variant["REAL"])
        means = backend.download_rows(chunk)[:k].astype(np.float64)
        whiteners = np.random.default_rng(0).uniform(0.02, 0.1, shape)
        whiteners = np.tril(whiteners) if len(shape) == 3 else 3 * whiteners
        gaussians = Gaussians(np.zeros(k), means, whiteners, np.full(k, -30.0), -5.0)
        step = backend.mixture_step(chunk, gaussians, per_row="probabilities")
        results += [step.totals, step.per_row]
    if variant["REAL"] == np.float32:
        results += backend.label_rows(chunk, gaussians)
    return list(map(backend.download, results))


E_STEP = Program(
    "mixture.cu", variants(REAL=FLOATS), _probe, instructions={"score_listed_full": ["FMA"]}
)


class BatchedStep:
    """One model on one chunk, whose scores are kept for a batch of rows at a time.

    Narrow rows, and diagonal models of few components, score all pairs with rows in lanes. Other
    models score the pairs that the filter leaves; where it cannot run, those are all pairs.
    """

    def __init__(
        self, backend: CudaMemory, workspace: Workspace, chunk: Chunk, moments: bool
    ) -> None:
        self._backend, self._workspace, self._chunk = backend, workspace, chunk
        self._kernels = backend.kernels(E_STEP, REAL=chunk.dtype)
        self._x = backend.rows_of(chunk)
        self._k, self._d = k, d = workspace["k"], workspace["d"]
        self._is_full = workspace["is_full"]
        workspace.update(list_starts=None, component_masks=None, residuals=None)
        workspace["keeps_pairs"] = moments

        quarter_scratch = get_scratch_bytes(chunk) // 4
        self._filter = self._choose_filter(quarter_scratch)
        self._is_listed = self._filter is not None or (self._is_full and d > NARROW_PITCHES[-1])
        self._accumulator = None
        if moments:
            dtypes = chunk.dtype, chunk.dtype
            self._accumulator = MomentAccumulator(backend, workspace, dtypes, quarter_scratch)
        filter_bytes = self._filter.get_model_bytes() if self._filter else 0
        self._batch_pitch = self._choose_batch_pitch(3 * quarter_scratch - filter_bytes)
        workspace["batch_pitch"] = self._batch_pitch
        self._lists = None
        if self._is_listed or moments:
            self._lists = RowLists(backend, workspace, k * self._batch_pitch)
        logger.debug(
            "E step: filtered=%s, listed=%s, batches of %d rows.",
            self._filter is not None,
            self._is_listed,
            self._batch_pitch,
        )

    def run(self, per_row: RowOutput | None, output: Buffer | None) -> None:
        """Add to the workspace's totals and moments, and fill `output`."""
        workspace, dtype = self._workspace, self._chunk.dtype
        workspace.allocate(
            scores=(self._k * self._batch_pitch, dtype),
            row_masks=(ceil_div(self._k, WARP) * self._batch_pitch, np.uint32),
            inverse_totals=(self._batch_pitch, dtype),
            block_totals=(TOTAL_COUNT * ceil_div(self._batch_pitch, THREADS), np.float64),
        )
        if output is not None and per_row == "probabilities":
            workspace.fill_zeros(output)
        for start in range(0, len(self._x), self._batch_pitch):
            rows = slice(start, start + self._batch_pitch)
            for name in _ROW_OUTPUTS:
                workspace[name] = slice_optional(output, rows) if name == per_row else None
            self._process_batch(rows)

    def _choose_filter(self, scratch_bytes: int) -> ComponentFilter | None:
        min_component_count = 2 if self._is_full else _MIN_FILTERED_DIAGONALS
        is_useful = (
            self._k >= min_component_count and NARROW_PITCHES[-1] < self._d <= MAX_FILTERED_COLUMNS
        )
        if not (is_useful and self._backend.usable(FILTER, REAL=self._chunk.dtype)):
            return None
        component_filter = ComponentFilter(self._backend, self._workspace, self._chunk.dtype)
        return component_filter if component_filter.get_model_bytes() <= scratch_bytes else None

    def _choose_batch_pitch(self, scratch_bytes: int) -> int:
        """Return the rows in a batch, for the case that no pair is ruled out."""
        k, d, dtype = self._k, self._d, self._chunk.dtype
        limits = self._backend.device.limits
        pair_flops = (d + 32) * (d + 32 if self._is_full else 4)
        max_pair_count = min(limits.get_launch_flops(dtype) // pair_flops, MAX_BATCH_PAIRS)
        if self._accumulator is not None:
            max_pair_count = min(max_pair_count, self._accumulator.get_max_pair_count())
        row_bytes = (k + 1) * dtype.itemsize + 4 * ceil_div(k, WARP) + 1
        if self._is_listed or self._accumulator is not None:
            row_bytes += 4 * k + ceil_div(k, 8)
        if self._filter is not None:
            row_bytes += self._filter.get_row_bytes()
        max_rows = self._limit_batch_rows(max_pair_count // k, row_bytes, scratch_bytes)
        if len(self._x) <= max_rows:
            return round_up(max(len(self._x), 1), WARP)
        wave_rows = limits.multiprocessors * _RESIDENT_BLOCKS * THREADS
        unit = wave_rows if max_rows >= wave_rows else WARP
        return max(max_rows // unit, 1) * unit

    def _limit_batch_rows(self, max_rows: int, row_bytes: int, scratch_bytes: int) -> int:
        return min(max_rows, scratch_bytes // row_bytes)

    def _process_batch(self, rows: slice) -> None:
        workspace, x = self._workspace, self._x[rows]
        workspace.update(x=x, row_count=len(x), weights=slice_optional(self._chunk.weights, rows))
        workspace["x"] = self._transform_rows(x)
        if self._filter is not None and rows.start == 0:
            self._filter.round_components()
        self._score_candidates(len(x))
        block_count = workspace["block_count"] = ceil_div(len(x), THREADS)
        workspace.launch(self._kernels, "normalize_scores", block_count, THREADS)
        if workspace["score_bounds"] is not None:
            workspace.launch(self._kernels, "mark_ambiguous_labels", block_count, THREADS)
        totals_threads = min(round_up(block_count, WARP), _TOTALS_THREADS)
        workspace.launch(self._kernels, "add_block_totals", 1, totals_threads)
        if workspace["keeps_pairs"]:
            self._add_moments(x)

    def _transform_rows(self, x: Buffer) -> Buffer:
        """Return the rows that the model scores."""
        return x

    def _add_moments(self, x: Buffer) -> None:
        assert self._accumulator is not None and self._lists is not None
        self._accumulator.add_batch(self._lists, self._k * len(x))

    def _score_candidates(self, row_count: int) -> None:
        workspace, kernels = self._workspace, self._kernels
        thread_rows = (8 if self._is_full else 16) // self._chunk.dtype.itemsize
        dense_grid = ceil_div(row_count, THREADS * thread_rows)
        if not self._is_listed or self._lists is None:
            workspace["max_listed_pairs"] = -1
            name = "score_all_full" if self._is_full else "score_all_diagonal"
            workspace.launch(kernels, name, dense_grid, THREADS)
            return
        if self._filter is not None:
            self._filter.select_candidates()
        else:
            workspace.launch(kernels, "select_all_pairs", ceil_div(row_count, THREADS), THREADS)
        self._lists.build_lists()
        listed_grid = self._backend.grid(self._k * round_up(row_count, ITEM_ROWS), ITEM_ROWS)
        if self._is_full:
            workspace.launch(kernels, "score_listed_full", listed_grid, THREADS)
            return
        # The device chooses between these two, by the number of pairs that remain.
        workspace["max_listed_pairs"] = self._k * row_count // _LISTED_DIAGONAL_COST
        workspace.launch(kernels, "score_listed_diagonal", listed_grid, THREADS)
        workspace.launch(kernels, "score_all_diagonal", dense_grid, THREADS)
