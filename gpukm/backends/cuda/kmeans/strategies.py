"""The strategies of assignment: one fused pass, or a filter followed by refinement."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, Launch, Limits
from gpukm.backends.cuda.kmeans.assigner import Assigner, choose_scale
from gpukm.backends.cuda.kmeans.center_state import PACK_TEAM_SIZE, ROW_THREADS, CenterFormat
from gpukm.backends.cuda.kmeans.programs import (
    FILTER,
    FILTER_SHAPES,
    FUSED,
    REFINE,
    SLICE_COLUMNS,
    FilterShape,
    get_item_variant,
)
from gpukm.backends.cuda.launch import TILE_SIDE, TILE_THREADS, WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import HALF
from gpukm.backends.cuda.programs import Variant

# Scaled rows stay below these powers of two. Float32 then holds a sum of squared differences, and
# float16 holds centers that are 256 times as large as the rows.
_FLOAT32_TOP_EXPONENT, _FLOAT16_TOP_EXPONENT = 56, 8
# Reading and adding a value takes about as long as this many operations.
_FLOPS_PER_VALUE = 200
# How many times as fast tensor cores are as CUDA cores in float32, by architecture.
_TENSOR_SPEEDUPS, _MIN_TENSOR_SPEEDUP = {75: 8, 80: 16, 90: 16, 100: 16}, 2

# As in kernels/candidates.cuh and kernels/refine.cu.
_QUAD, _SUBTILE_SIZE, _INDEX_BITS = 4, 32, 11
_SLACKS_PER_THREAD = 8


class FusedAssigner(Assigner):
    """One pass of direct differences that also updates the sums, for narrow rows."""

    name = "fused"
    program = FUSED
    THREADS = 128
    ROWS_PER_BLOCK = 512
    BLOCKS_PER_SM = 12  # Whole waves, whether 3, 4 or 6 blocks fit.
    MAX_SHARED_BYTES = 24 << 10  # With the kernel's own, this fits the 64 KB of sm_75.

    @staticmethod
    def get_variant(x: Buffer) -> Variant:
        return {"ITEM": x.dtype, "WIDTH": max(4, 1 << (x.shape[1] - 1).bit_length())}

    @classmethod
    def supports_shape(cls, x: Buffer, k: int) -> bool:
        variant = cls.get_variant(x)
        return variant in FUSED.variants and 4 * k * variant["WIDTH"] <= cls.MAX_SHARED_BYTES

    @classmethod
    def get_center_format(cls, x: Buffer, real: np.dtype, top_exponent: int) -> CenterFormat:
        scale = choose_scale(top_exponent, _FLOAT32_TOP_EXPONENT, real)
        return CenterFormat(real, scale, has_origin=real == np.float64, has_scaled_centers=True)

    def _count_rows_per_launch(self, limits: Limits) -> int:
        row_flops = (4 * self.k + _FLOPS_PER_VALUE) * self.get_variant(self.x)["WIDTH"]
        return limits.get_launch_flops(np.float32) // row_flops

    def _bind_segment(self, rows: slice, arguments: dict[str, Any]) -> Iterator[Launch]:
        shared_bytes = 4 * self.k * self.get_variant(self.x)["WIDTH"]
        sums, shared_cell_count = self.sum_layout.sums, 0
        if sums is not None and shared_bytes + sums[:1].nbytes <= self.MAX_SHARED_BYTES:
            shared_cell_count = sums[:1].size
        max_block_count = self.BLOCKS_PER_SM * self.backend.device.limits.multiprocessors
        yield self.kernels.bind_by_name(
            "assign_fused",
            min(ceil_div(arguments["n"], self.ROWS_PER_BLOCK), max_block_count),
            self.THREADS,
            arguments | {"shared_cell_count": shared_cell_count},
            shared=shared_bytes + 8 * shared_cell_count,
        )


class FilteringAssigner(Assigner):
    """Lists the stale rows, filters their candidates, and refines those, for any d and k."""

    WARPS_PER_SM = 32  # Of refine_candidates.
    _row_costs: Buffer | None = None

    @abstractmethod
    def _bind_filter(self, rows: slice, arguments: dict[str, Any]) -> Iterator[Launch]: ...

    def enable_row_costs(self) -> Buffer:
        self._row_costs = self._allocate(self.n, np.float64)
        return self._row_costs

    def _get_scratch_row_bytes(self) -> int:
        return 4 + 4 * _QUAD

    def _plan_segments(self, available_bytes: int) -> None:
        super()._plan_segments(available_bytes)
        self._row_kernels = self.backend.kernels(REFINE, **get_item_variant(self.x.dtype))
        self._stale_rows = self.slacks and self._allocate(self.segment_rows, np.int32)
        self._candidates = self._allocate((self.segment_rows, _QUAD), np.uint32)

    def _bind_segment(self, rows: slice, arguments: dict[str, Any]) -> Iterator[Launch]:
        row_count = arguments["n"]
        subtile_bits = (ceil_div(self.k, _SUBTILE_SIZE) - 1).bit_length()
        index_shift = max(subtile_bits - _INDEX_BITS, 0)
        # Few rows are spread over more warps, since each serves its moved rows one by one.
        warp_count = self.WARPS_PER_SM * self.backend.device.limits.multiprocessors
        rows_per_warp = min(ceil_div(row_count, warp_count), WARP)
        arguments = arguments | {
            "stale_rows": self._stale_rows,
            "candidates": self._candidates,
            "row_costs": self._row_costs and self._row_costs[rows],
            "index_shift": index_shift,
            "index_mask": (1 << (subtile_bits - index_shift)) - 1,
            "rows_per_warp": rows_per_warp,
        }
        bind = self._row_kernels.bind_by_name
        if arguments["has_labels"]:
            block_count = ceil_div(row_count, ROW_THREADS * _SLACKS_PER_THREAD)
            yield bind("list_stale_rows", block_count, ROW_THREADS, arguments)
        yield from self._bind_filter(rows, arguments)
        block_count = ceil_div(row_count, rows_per_warp * ROW_THREADS // WARP)
        yield bind("refine_candidates", block_count, ROW_THREADS, arguments)


class DirectAssigner(FilteringAssigner):
    """Filters by direct differences on CUDA cores, in the rows' precision."""

    name = "direct"
    program = REFINE

    @classmethod
    def supports_shape(cls, x: Buffer, k: int) -> bool:
        return True

    @classmethod
    def get_center_format(cls, x: Buffer, real: np.dtype, top_exponent: int) -> CenterFormat:
        return CenterFormat(real, choose_scale(top_exponent, _FLOAT32_TOP_EXPONENT, real))

    def _count_rows_per_launch(self, limits: Limits) -> int:
        row_flops = (4 * round_up(self.k, TILE_SIDE) + _FLOPS_PER_VALUE) * self.d
        return limits.get_launch_flops(self.center_state.format.real) // row_flops

    def _bind_filter(self, rows: slice, arguments: dict[str, Any]) -> Iterator[Launch]:
        block_count = self.backend.grid(arguments["n"], TILE_SIDE)
        yield self.kernels.bind_by_name("filter_directly", block_count, TILE_THREADS, arguments)


class TensorAssigner(FilteringAssigner):
    """Filters by float16 products on tensor cores, with `mma.sync`."""

    name = "tensor"
    program = FILTER
    MAX_COLUMNS = 1 << 16  # The limit of the error bound's proof.
    # A recheck reads a center for one row, where the direct filter reads it for 64.
    DIRECT_DISTANCES_PER_RECHECK = 32
    SWIZZLE_BYTES = 1024

    @classmethod
    def get_shape(cls, x: Buffer) -> FilterShape:
        slice_count = ceil_div(x.shape[1], SLICE_COLUMNS)
        resident = (shape for shape in FILTER_SHAPES if slice_count <= shape.RESIDENT_SLICES)
        return next(resident, FILTER_SHAPES[-1])

    @classmethod
    def get_variant(cls, x: Buffer) -> Variant:
        return cls.get_shape(x)._asdict()

    @classmethod
    def supports_shape(cls, x: Buffer, k: int) -> bool:
        return x.shape[1] <= cls.MAX_COLUMNS

    @classmethod
    def get_center_format(cls, x: Buffer, real: np.dtype, top_exponent: int) -> CenterFormat:
        shape = cls.get_shape(x)
        depth = shape.RESIDENT_SLICES * SLICE_COLUMNS or round_up(x.shape[1], 2 * SLICE_COLUMNS)
        scale = choose_scale(top_exponent, _FLOAT16_TOP_EXPONENT, real)
        return CenterFormat(real, scale, has_origin=True, depth=depth, tile_size=shape.TILE_SIZE)

    def _count_rows_per_launch(self, limits: Limits) -> int:
        center_format = self.center_state.format
        speedup = _TENSOR_SPEEDUPS.get(limits.architecture, _MIN_TENSOR_SPEEDUP)
        column_flops = 2 * round_up(self.k, center_format.tile_size) // speedup
        row_flops = (column_flops + _FLOPS_PER_VALUE) * center_format.depth
        return limits.get_launch_flops(np.float32) // row_flops

    def _get_recheck_limit(self) -> int:
        return self.segment_rows * (2 + self.k // self.DIRECT_DISTANCES_PER_RECHECK)

    def _get_scratch_row_bytes(self) -> int:
        return super()._get_scratch_row_bytes() + 2 * self.center_state.format.depth + 8

    def _plan_segments(self, available_bytes: int) -> None:
        """Keep all packed rows if they fit. Otherwise each pass packs each segment again."""
        super()._plan_segments(available_bytes)
        fits = self.n * self._get_scratch_row_bytes() <= available_bytes
        self._keeps_packed_rows = fits and self.slacks is not None
        row_count = self.n if self._keeps_packed_rows else self.segment_rows
        self._packed_rows = self._allocate((row_count, self.center_state.format.depth), HALF)
        self._row_stats = self._allocate((row_count, 2), np.float32)
        self._is_packed = False

    def delegate_packing(self) -> dict[str, Buffer | None]:
        if self.segment_rows < self.n:
            return super().delegate_packing()
        self._is_packed = True
        return {"packed_rows": self._packed_rows, "row_stats": self._row_stats}

    def _bind_filter(self, rows: slice, arguments: dict[str, Any]) -> Iterator[Launch]:
        row_count, shape = arguments["n"], self.get_shape(self.x)
        stored = rows if self._keeps_packed_rows else slice(row_count)
        packed = {"packed_rows": self._packed_rows[stored], "row_stats": self._row_stats[stored]}
        arguments = arguments | packed
        if not self._is_packed:
            block_count = ceil_div(row_count * PACK_TEAM_SIZE, ROW_THREADS)
            pack = self._row_kernels.bind_by_name("pack_rows", block_count, ROW_THREADS, arguments)
            if self._keeps_packed_rows:
                pack()
                self._is_packed = rows.stop == self.n
            else:
                yield pack
        max_block_count = shape.BLOCKS_PER_SM * self.backend.device.limits.multiprocessors
        stage_bytes = 2 * shape.TILE_SIZE * max(shape.RESIDENT_SLICES, 1) * SLICE_COLUMNS
        yield self.kernels.bind_by_name(
            "filter_candidates",
            min(ceil_div(row_count, 16 * shape.ROW_TILES * shape.WARPS), max_block_count),
            WARP * shape.WARPS,
            arguments,
            shared=shape.STAGES * stage_bytes + self.SWIZZLE_BYTES,
        )


STRATEGIES: dict[str, type[Assigner]] = {
    strategy.name: strategy for strategy in (FusedAssigner, DirectAssigner, TensorAssigner)
}
