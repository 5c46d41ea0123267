"""Moments by component on CUDA, for labels or for responsibilities."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpukm.backends.cuda.base import CudaBase
from gpukm.backends.cuda.buffers import Device
from gpukm.backends.cuda.launch import MAX_GRID, WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import CudaMemory, probe_chunk
from gpukm.backends.cuda.mixture_update import fits_on_device
from gpukm.backends.cuda.programs import FLOATS, Program, Variant
from gpukm.backends.cuda.row_lists import ITEM_ROWS, MAX_BATCH_PAIRS, RowLists
from gpukm.backends.cuda.workspace import Workspace, get_scratch_bytes, slice_optional
from gpukm.protocols import Array, Chunk
from gpukm.protocols.mixture import Gaussians, Moments

FLOAT32, FLOAT64 = FLOATS
TOTAL_COUNT = 2  # The length of `Expectation.totals`.
_THREADS = 256  # As in kernels/moments.cu.
_BLOCKS_PER_MULTIPROCESSOR = 6  # Whole waves at two or three resident blocks.


def _probe(backend: Any, variant: Variant) -> list[Any]:
    k, d, results = 3, 10, []
    chunk = probe_chunk(backend, 140, d, variant["ITEM"])
    for whiteners in (np.full((k, d), 0.1), np.tile(0.1 * np.eye(d), (k, 1, 1))):
        if variant["SUM"] == FLOAT64:
            labels = np.arange(140, dtype=np.int32) % k
            results += backend.moments(chunk, labels, np.ones((k, d)), full=whiteners.ndim == 3)
        else:
            gaussians = Gaussians(np.zeros(k), np.eye(k, d), whiteners, np.full(k, -30.0))
            step = backend.mixture_step(chunk, gaussians, moments=True, per_row="log_densities")
            results += step.moments
    return list(map(backend.download, results))


MOMENTS = Program(
    "moments.cu",
    [
        {"ITEM": FLOAT32, "SUM": FLOAT32},
        {"ITEM": FLOAT32, "SUM": FLOAT64},
        {"ITEM": FLOAT64, "SUM": FLOAT64},
    ],
    _probe,
    instructions={"accumulate_outer_products": ["FMA"]},
)


class MomentAccumulator:
    """Adds the moments of one batch after another. It needs `d`, `k`, `is_full` and `is_tied` in
    the workspace, and for each batch the other parameters of `accumulate_squares`.
    """

    def __init__(
        self,
        backend: CudaBase,
        workspace: Workspace,
        dtypes: tuple[np.dtype, np.dtype],
        scratch_bytes: int,
    ) -> None:
        """`dtypes` are those of the rows and of the short sums."""
        item_dtype, self._sum_dtype = dtypes
        self._kernels = backend.kernels(MOMENTS, ITEM=item_dtype, SUM=self._sum_dtype)
        self._workspace, self._limits = workspace, backend.device.limits
        k, d, is_full = workspace["k"], workspace["d"], workspace["is_full"]
        self._blocks_per_item, record_size = _get_record_layout(d, is_full, self._sum_dtype)
        workspace["record_size"] = record_size
        self._max_record_count = max(1, scratch_bytes // (8 * record_size))
        block_count = _BLOCKS_PER_MULTIPROCESSOR * self._limits.multiprocessors
        self._extra_items = min(
            (block_count - 1) // self._blocks_per_item, self._max_record_count // 2
        )
        self._component_step = min(k, self._max_record_count - self._extra_items, MAX_GRID[1])

    def get_max_pair_count(self) -> int:
        """Return the most (row, component) pairs that one launch may add."""
        d = self._workspace["d"]
        pair_flops = (d + 16) * (d + 16 if self._workspace["is_full"] else 8)
        block_count = (self._extra_items + 1) * self._blocks_per_item
        occupancy = min(1, block_count / self._limits.multiprocessors)
        return int(self._limits.get_launch_flops(self._sum_dtype) * occupancy / pair_flops)

    def add_batch(self, lists: RowLists, max_pair_count: int) -> None:
        """Add the pairs of `component_masks` to the arrays of `allocate_moments`."""
        workspace = self._workspace
        k, d, is_full = workspace["k"], workspace["d"], workspace["is_full"]
        extra_items = min(self._extra_items, max_pair_count // ITEM_ROWS)
        record_count = self._component_step + extra_items
        if "records" not in workspace:  # The first batch is the largest.
            workspace.allocate(records=(record_count * workspace["record_size"], FLOAT64))
        lists.build_lists(extra_items)
        name = "accumulate_outer_products" if is_full else "accumulate_squares"
        entry_blocks = ceil_div(1 + d + (d * d if is_full else d), _THREADS)
        for start in range(0, k, self._component_step):
            component_count = min(self._component_step, k - start)
            workspace.update(first_component=start, end_component=start + component_count)
            grid = component_count + extra_items, self._blocks_per_item
            workspace.launch(self._kernels, name, grid, _THREADS)
            workspace.launch(
                self._kernels, "add_records", (entry_blocks, component_count), _THREADS
            )


def _get_record_layout(d: int, is_full: bool, sum_dtype: np.dtype) -> tuple[int, int]:
    """Return the blocks and the float64 values of one work item, as `RecordLayout` has them."""
    vector = 16 // sum_dtype.itemsize
    side, panel = 2 * vector, WARP * vector
    panel_count = ceil_div(d, panel)
    lanes_per_row = max(2, 1 << (ceil_div(min(d, panel), vector) - 1).bit_length())
    column_sums_size = panel_count * (2 * vector + 1) * lanes_per_row
    if not is_full:
        return panel_count, column_sums_size
    pair_count = math.comb(panel_count + 1, 2)
    tile_count = _THREADS if panel_count > 1 else math.comb(ceil_div(d, side) + 1, 2)
    return pair_count, column_sums_size + pair_count * tile_count * side * side


def allocate_moments(workspace: Workspace) -> None:
    """Add zeroed totals and moments to the workspace. `report` is the totals and the weights, and
    `moment_sums` the offsets and the scatter.
    """
    k, d = workspace["k"], workspace["d"]
    scatter_shape = (1 if workspace["is_tied"] else k, d, d) if workspace["is_full"] else (k, d)
    report_size = TOTAL_COUNT + k
    workspace.allocate(all_sums=(report_size + k * d + math.prod(scatter_shape), FLOAT64))
    workspace.fill_zeros(workspace["all_sums"])
    report, moment_sums = workspace["all_sums"][:report_size], workspace["all_sums"][report_size:]
    workspace.update(
        report=report,
        totals=report[:TOTAL_COUNT],
        component_weights=report[TOTAL_COUNT:],
        moment_sums=moment_sums,
        offsets=moment_sums[: k * d].view((k, d)),
        scatter=moment_sums[k * d :].view(scatter_shape),
    )


def collect_moments(workspace: Workspace, weights: Array, chunk: Chunk) -> Moments:
    """Return a copy of the moments: on the host if the chunk's scratch cannot hold an M step."""
    device: Device = workspace.device
    offsets, scatter = workspace["offsets"], workspace["scatter"]
    if not fits_on_device(scatter.shape, device.limits, chunk.scratch_bytes):
        return Moments(weights, device.read(offsets), device.read(scatter))
    sums = device.clone(workspace["moment_sums"])
    return Moments(weights, sums.view(offsets.shape), sums[offsets.size :].view(scatter.shape))


class CudaMoments(CudaMemory):
    def moments(
        self, chunk: Chunk, labels: Array | None, means: Array, *, full: bool = False
    ) -> Moments:
        x, labels, means = self.rows_of(chunk), self.upload_optional(labels), self.upload(means)
        (k, d), half_scratch = means.shape, get_scratch_bytes(chunk) // 2
        workspace = Workspace(self.device, k=k, d=d, is_full=full, is_tied=False)
        workspace.update(
            means=means, mean_pitch=d, scores=None, inverse_totals=None, residuals=None
        )
        accumulator = MomentAccumulator(self, workspace, (x.dtype, FLOAT64), half_scratch)
        row_bytes = 4 + ceil_div(k, 8)
        max_rows = min(
            half_scratch // row_bytes, accumulator.get_max_pair_count(), MAX_BATCH_PAIRS // k
        )
        batch_pitch = round_up(max(1, min(len(x), max_rows)), WARP)
        workspace["batch_pitch"] = batch_pitch
        lists = RowLists(self, workspace, batch_pitch)
        allocate_moments(workspace)
        for start in range(0, len(x), batch_pitch):
            rows = slice(start, start + batch_pitch)
            row_count = min(batch_pitch, len(x) - start)
            workspace.update(x=x[rows], row_count=row_count, labels=slice_optional(labels, rows))
            workspace["weights"] = slice_optional(chunk.weights, rows)
            lists.mask_labels()
            accumulator.add_batch(lists, row_count)
        return collect_moments(workspace, workspace["component_weights"], chunk)
