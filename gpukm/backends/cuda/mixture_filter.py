"""The tensor-core filter of the E step. See kernels/mixture_filter.cu."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpukm.backends.cuda.base import CudaBase
from gpukm.backends.cuda.launch import WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import probe_chunk
from gpukm.backends.cuda.programs import FLOATS, Program, Variant, variants
from gpukm.backends.cuda.workspace import Workspace
from gpukm.protocols.mixture import Gaussians

# As in kernels/mixture_filter.cu.
_THREADS, _PREPARE_THREADS, _STEP, _TILE_OUTPUTS, _SUMMARY_SIZE = 128, 256, 16, 64, 4
MAX_FILTERED_COLUMNS = 1 << 15


def _probe(backend: Any, variant: Variant) -> list[Any]:
    k, d, results = 40, 18, []
    chunk = probe_chunk(backend, 45, d, variant["REAL"])
    means = backend.download_rows(chunk)[:k].astype(np.float64)
    rng = np.random.default_rng(0)
    for shape in [(3, d, d), (k, d)]:
        whiteners = rng.uniform(0.2, 0.4, shape)
        if len(shape) == 3:
            whiteners = np.tril(whiteners) / 4 + np.eye(d) / 4
        count = shape[0]
        gaussians = Gaussians(np.zeros(count), means[:count], whiteners, np.full(count, -25.0))
        results.append(backend.mixture_step(chunk, gaussians, per_row="probabilities").per_row)
    return list(map(backend.download, results))


FILTER = Program(
    "mixture_filter.cu",
    variants(REAL=FLOATS),
    _probe,
    instructions={"filter_triangles": ["HMMA"], "filter_vectors": ["HMMA"]},
)


class ComponentFilter:
    """Needs the model of `cast_parameters` in the workspace, and for each batch its rows."""

    def __init__(self, backend: CudaBase, workspace: Workspace, dtype: np.dtype) -> None:
        self._kernels, self._workspace = backend.kernels(FILTER, REAL=dtype), workspace
        self._dtype = dtype
        self._padded_d = round_up(workspace["d"], _STEP)
        self._depth = self._padded_d if workspace["is_full"] else 2 * self._padded_d
        self._has_triangles = workspace["is_full"]
        if self._has_triangles:
            self._padded_k = workspace["k"]
            self._operand_size = math.comb(self._padded_d // _STEP + 1, 2) * _STEP * _STEP
        else:
            self._padded_k = round_up(workspace["k"], _TILE_OUTPUTS)
            self._operand_size = self._depth

    def get_row_bytes(self) -> int:
        """Return the scratch that a row of a batch takes."""
        return 2 * self._depth + 8

    def get_model_bytes(self) -> int:
        """Return an upper bound on the scratch that the components take."""
        return self._padded_k * (2 * self._operand_size + 4 * self._padded_d + 20)

    def round_components(self) -> None:
        """Allocate the scratch and round the model. The frame comes from the rows `x`."""
        workspace, kernels = self._workspace, self._kernels
        k, batch_pitch = workspace["k"], workspace["batch_pitch"]
        workspace.allocate(
            origin=(self._padded_d, self._dtype),
            column_scales=(self._padded_d, self._dtype),
            component_operands=(self._padded_k * self._operand_size, np.float16),
            summaries=(self._padded_k * _SUMMARY_SIZE, np.float32),
            biases=(k * self._padded_d if self._has_triangles else 0, np.float32),
            bias_errors=(k, np.float32),
            row_operands=(batch_pitch * self._depth, np.float16),
            row_errors=(batch_pitch, np.float32),
            thresholds=(batch_pitch, np.float32),
        )
        workspace.launch(kernels, "choose_frame", ceil_div(self._padded_d, WARP), _PREPARE_THREADS)
        name = "round_triangles" if self._has_triangles else "round_vectors"
        workspace.launch(kernels, name, self._padded_k, _PREPARE_THREADS)

    def select_candidates(self) -> None:
        """Write the batch's `row_masks` and `component_masks`."""
        workspace, kernels = self._workspace, self._kernels
        grid = ceil_div(workspace["row_count"], _THREADS)
        name = "filter_triangles" if self._has_triangles else "filter_vectors"
        workspace.launch(kernels, "round_rows", grid, _THREADS)
        workspace.launch(kernels, name, grid, _THREADS)
        workspace.launch(kernels, "select_candidates", grid, _THREADS)
