"""Each component's rows in a batch, as lists cut into work items. See kernels/row_lists.cuh."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpukm.backends.cuda.base import CudaBase
from gpukm.backends.cuda.launch import WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import probe_chunk
from gpukm.backends.cuda.programs import Program, Variant, variants
from gpukm.backends.cuda.workspace import Workspace

# As in kernels/row_lists.cu and kernels/mixture.cu.
_THREADS, _SCAN_THREADS, ITEM_ROWS = 256, 1024, 128
_SEGMENT_ROWS = _THREADS * WARP
MAX_BATCH_PAIRS = 1 << 30  # List offsets are int32.


def _probe(backend: Any, variant: Variant) -> list[Any]:
    chunk = probe_chunk(backend, 140, 2, np.dtype(np.float64))
    labels = np.minimum(np.arange(140, dtype=np.int32) % 9, 2)
    return list(map(backend.download, backend.moments(chunk, labels, np.ones((4, 2)))))


ROW_LISTS = Program("row_lists.cu", variants(), _probe)


class RowLists:
    """Needs `k` and `batch_pitch` in the workspace, and for each batch `row_count`."""

    def __init__(self, backend: CudaBase, workspace: Workspace, max_pair_count: int) -> None:
        self._kernels, self._workspace = backend.kernels(ROW_LISTS), workspace
        k, batch_pitch = workspace["k"], workspace["batch_pitch"]
        workspace.allocate(
            component_masks=(k * batch_pitch // WARP, np.uint32),
            segment_starts=(k * ceil_div(batch_pitch, _SEGMENT_ROWS), np.int32),
            list_starts=(k + 1, np.int32),
            item_starts=(k + 1, np.int32),
            item_length=(1, np.int32),
            row_list=(max_pair_count, np.int32),
        )

    def mask_labels(self) -> None:
        """Set `component_masks` from the batch's `labels`."""
        workspace = self._workspace
        workspace.fill_zeros(workspace["component_masks"])
        grid = ceil_div(workspace["row_count"], _THREADS)
        workspace.launch(self._kernels, "mask_labels", grid, _THREADS)

    def build_lists(self, extra_items: int = MAX_BATCH_PAIRS) -> None:
        """List `component_masks`, in at most `extra_items` items besides one per component.

        By default, an item has `ITEM_ROWS` rows.
        """
        workspace = self._workspace
        segment_count = ceil_div(workspace["row_count"], _SEGMENT_ROWS)
        workspace.update(
            segment_count=segment_count, length_unit=ITEM_ROWS, extra_items=extra_items
        )
        grid = workspace["k"] * segment_count
        threads = min(round_up(ceil_div(workspace["row_count"], WARP), WARP), _THREADS)
        scan_threads = min(round_up(grid, WARP), _SCAN_THREADS)
        workspace.launch(self._kernels, "count_segments", grid, threads)
        workspace.launch(self._kernels, "plan_work_items", 1, scan_threads)
        workspace.launch(self._kernels, "fill_row_lists", grid, threads)
