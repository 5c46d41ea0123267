"""The one-pass EM step for narrow diagonal models. See kernels/mixture_fused.cu."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpukm.backends.cuda.launch import WARP, ceil_div
from gpukm.backends.cuda.memory import CudaMemory, probe_chunk
from gpukm.backends.cuda.moments import TOTAL_COUNT
from gpukm.backends.cuda.programs import FLOATS, Program, Variant, variants
from gpukm.backends.cuda.workspace import Workspace, get_scratch_bytes, slice_optional
from gpukm.protocols import Chunk
from gpukm.protocols.mixture import Gaussians

# The widths for which kernels keep a row in registers.
NARROW_PITCHES = (4, 8, 16)
# As in kernels/mixture_fused.cu.
_THREADS, STATIC_SHARED_BYTES = 256, 1024
_RESIDENT_BLOCKS = 2


def _probe(backend: Any, variant: Variant) -> list[Any]:
    k, results = 3, []
    for d in (3, 8, 9):
        chunk = probe_chunk(backend, 70, d, variant["REAL"])
        whiteners = np.random.default_rng(0).uniform(0.1, 0.3, (k, d))
        gaussians = Gaussians(np.zeros(k), np.eye(k, d), whiteners, np.full(k, -30.0), -5.0)
        step = backend.mixture_step(chunk, gaussians, moments=True)
        results += [step.totals, *step.moments]
    return list(map(backend.download, results))


FUSED_STEP = Program("mixture_fused.cu", variants(REAL=FLOATS), _probe)


def _get_stage_rows(dtype: np.dtype) -> int:
    return _THREADS * 8 // dtype.itemsize


def _get_shared_bytes(pitch: int, dtype: np.dtype) -> int:
    stage_bytes = _get_stage_rows(dtype) * (pitch * dtype.itemsize + 16)
    return stage_bytes + (pitch + 1) * (_THREADS + 1) * dtype.itemsize


def _get_record_size(k: int, pitch: int) -> int:
    group_count = ceil_div(k, _THREADS)
    return TOTAL_COUNT + group_count * ceil_div(k, group_count) * (2 * pitch + 1)


def _count_blocks(backend: CudaMemory, chunk: Chunk) -> int:
    stage_count = ceil_div(chunk.n_rows, _get_stage_rows(chunk.dtype))
    return min(stage_count, _RESIDENT_BLOCKS * backend.device.limits.multiprocessors)


def supports_fused_step(backend: CudaMemory, workspace: Workspace, chunk: Chunk) -> bool:
    pitch = workspace["parameter_pitch"]
    if workspace["is_full"] or pitch not in NARROW_PITCHES:
        return False
    shared_bytes = _get_shared_bytes(pitch, chunk.dtype) + STATIC_SHARED_BYTES
    record_bytes = 8 * _get_record_size(workspace["k"], pitch) * _count_blocks(backend, chunk)
    return (
        shared_bytes <= backend.device.limits.shared_bytes
        and record_bytes <= get_scratch_bytes(chunk)
        and backend.usable(FUSED_STEP, REAL=chunk.dtype)
    )


def run_fused_step(backend: CudaMemory, workspace: Workspace, chunk: Chunk) -> None:
    """Add the chunk's rows to the workspace's totals and moments."""
    kernels, x = backend.kernels(FUSED_STEP, REAL=chunk.dtype), backend.rows_of(chunk)
    k, pitch, stage_rows = workspace["k"], workspace["parameter_pitch"], _get_stage_rows(x.dtype)
    record_size = workspace["record_size"] = _get_record_size(k, pitch)
    max_block_count = _count_blocks(backend, chunk)
    workspace.allocate(records=(max_block_count * record_size, np.float64))
    stage_flops = stage_rows * k * 16 * (pitch + 8)
    batch_rows = stage_rows * max(1, backend.device.limits.get_launch_flops(x.dtype) // stage_flops)
    for start in range(0, len(x), batch_rows):
        rows = slice(start, start + batch_rows)
        row_count = min(batch_rows, len(x) - start)
        block_count = min(max_block_count, ceil_div(row_count, stage_rows))
        workspace.update(x=x[rows], weights=slice_optional(chunk.weights, rows))
        workspace.update(row_count=row_count, record_count=block_count)
        shared_bytes = _get_shared_bytes(pitch, x.dtype)
        workspace.launch(kernels, "accumulate_narrow_rows", block_count, _THREADS, shared_bytes)
        workspace.launch(kernels, "add_narrow_records", ceil_div(record_size, WARP), _THREADS)
