"""The E step of a tied model on whitened rows. See kernels/mixture_tied.cuh."""

from __future__ import annotations

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.launch import WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.backends.cuda.mixture_batches import GROUP_SIZE, THREADS, BatchedStep
from gpukm.backends.cuda.moments import MomentAccumulator
from gpukm.backends.cuda.row_lists import ITEM_ROWS, RowLists
from gpukm.backends.cuda.workspace import Workspace, get_scratch_bytes
from gpukm.backends.gaussians import get_max_whitened_magnitude
from gpukm.protocols import Chunk
from gpukm.protocols.mixture import Gaussians, RowOutput

# With fewer columns or components, a product for each pair costs no more than the extra passes.
_MIN_COLUMNS, _MIN_COMPONENTS = 9, 3


def supports_whitened_step(gaussians: Gaussians) -> bool:
    k, d = gaussians.means.shape
    return gaussians.is_full and gaussians.is_tied and d >= _MIN_COLUMNS and k >= _MIN_COMPONENTS


class WhitenedStep(BatchedStep):
    """The log-likelihood is NaN if the means are too far apart for it to be accurate."""

    def __init__(
        self, backend: CudaMemory, workspace: Workspace, chunk: Chunk, moments: bool
    ) -> None:
        k, d, pitch, dtype = (
            workspace["k"], workspace["d"], workspace["parameter_pitch"], chunk.dtype
        )  # fmt: skip
        tied = workspace.derive(tied_means=workspace["means"], tied_whitener=workspace["whiteners"])
        tied.allocate(tied_origin=(pitch, dtype))
        self._tied = tied
        diagonal = tied.derive(is_full=False, is_tied=False)
        diagonal["max_magnitude"] = get_max_whitened_magnitude(dtype)
        diagonal.allocate(
            means=(k * pitch, dtype),
            whiteners=(k * pitch, dtype),
            grouped_parameters=(2 * round_up(k, GROUP_SIZE) * pitch, dtype),
            scatter=(k * d if moments else 0, np.float64),  # Not needed, like the next two.
        )
        # All rows as one component, whose outer products start the scatter.
        self._pooled = tied.derive(
            k=1, means=tied["tied_origin"], scores=None, inverse_totals=None, labels=None
        )
        self._pooled.allocate(component_weights=(1, np.float64), offsets=(d, np.float64))
        self._product_accumulator = None
        if moments:
            self._product_accumulator = MomentAccumulator(
                backend, self._pooled, (dtype, dtype), get_scratch_bytes(chunk) // 4
            )
        super().__init__(backend, diagonal, chunk, moments)

    def run(self, per_row: RowOutput | None, output: Buffer | None) -> None:
        workspace, kernels, d = self._workspace, self._kernels, self._d
        workspace.allocate(transformed_rows=(self._batch_pitch * d, self._chunk.dtype))
        if workspace["keeps_pairs"]:
            self._pooled["batch_pitch"] = self._batch_pitch
            self._pooled["residuals"] = workspace["transformed_rows"]
            self._all_rows = RowLists(self._backend, self._pooled, self._batch_pitch)
        column_warps = ceil_div(workspace["parameter_pitch"] * WARP, THREADS)
        workspace.launch(kernels, "average_means", column_warps, THREADS)
        workspace.launch(kernels, "whiten_means", round_up(self._k, GROUP_SIZE), THREADS)
        super().run(per_row, output)
        if workspace["keeps_pairs"]:
            self._tied.launch(kernels, "center_tied_scatter", ceil_div(d * d, THREADS), THREADS)

    def _limit_batch_rows(self, max_rows: int, row_bytes: int, scratch_bytes: int) -> int:
        d, dtype = self._d, self._chunk.dtype
        max_rows = min(
            max_rows, self._backend.device.limits.get_launch_flops(dtype) // (d + 32) ** 2
        )
        if self._product_accumulator is not None:
            max_rows = min(max_rows, self._product_accumulator.get_max_pair_count())
            scratch_bytes -= get_scratch_bytes(self._chunk) // 4
        return min(max_rows, scratch_bytes // (row_bytes + d * dtype.itemsize + 5))

    def _transform_rows(self, x: Buffer) -> Buffer:
        self._workspace.launch(self._kernels, "whiten_rows", ceil_div(len(x), ITEM_ROWS), THREADS)
        return self._workspace["transformed_rows"].view(x.shape)

    def _add_moments(self, x: Buffer) -> None:
        """Sum the weights and offsets by component, and the outer products by row."""
        workspace, pooled = self._workspace, self._pooled
        whitened_means = workspace["means"]
        workspace.update(x=x, means=workspace["tied_means"])
        super()._add_moments(x)
        workspace["means"] = whitened_means
        vector_count = len(x) * ceil_div(self._d * x.dtype.itemsize, 16)
        grid = ceil_div(vector_count, THREADS)
        workspace.launch(self._kernels, "compute_residuals", grid, THREADS)
        pooled.update(x=x, row_count=len(x), weights=workspace["weights"])
        self._all_rows.mask_labels()
        assert self._product_accumulator is not None
        self._product_accumulator.add_batch(self._all_rows, len(x))
