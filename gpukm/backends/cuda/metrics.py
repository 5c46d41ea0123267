"""Distance and score primitives on CUDA. See kernels/distance_pairs.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.launch import TILE_SIDE, TILE_THREADS, WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import CudaMemory, probe_chunk
from gpukm.backends.cuda.programs import FLOATS, Program, variants
from gpukm.backends.cuda.workspace import Workspace, get_scratch_bytes
from gpukm.backends.halves import HalvesByNearest
from gpukm.protocols import Array, Chunk
from gpukm.protocols.metrics import METRICS

# As in kernels/distance_pairs.cuh and kernels/distance_products.cu.
_PAIR_SIDE, _BAND_HEIGHT, _STEP = 2 * TILE_SIDE, 16, 16
_BLOCKS_PER_MULTIPROCESSOR = 32
_RESIDENT_BLOCKS = 2
# Narrower rows are bound by their square roots and stores. Wider ones would add the rounding of a
# long sum to the cancellation.
_PRODUCT_COLUMN_COUNTS = range(24, 8193)
_MIN_PRODUCT_POINTS = 65  # Fewer fit in one column of quadrants.
# For narrower rows, the scattered stores of a mirrored quadrant cost more than its distances.
_MIN_MIRRORED_COLUMNS = 16


def _probe_distances(backend: Any, row_count: int, d: int, dtype: np.dtype) -> list[Any]:
    chunk, sizes = probe_chunk(backend, row_count, d, dtype), np.array([row_count - 3, 0, 3])
    results = [backend.distances(chunk, None), backend.distance_sums(chunk, sizes, None)]
    return list(map(backend.download, results))


DISTANCES = Program(
    "metrics.cu",
    variants(REAL=FLOATS),
    lambda backend, variant: _probe_distances(backend, 70, 5, variant["REAL"]),
    instructions={"sum_pieces_directly": ["FMA"]},
)
PRODUCTS = Program(
    "distance_products.cu",
    variants(REAL=FLOATS[:1]),
    lambda backend, variant: _probe_distances(backend, 70, 35, variant["REAL"]),
    instructions={"fill_matrix_by_products": ["HMMA"], "sum_pieces_by_products": ["HMMA"]},
)


class _Partition(NamedTuple):
    """Groups cut into parts of a bounded length."""

    part_starts: np.ndarray  # (parts + 1,) the first element of each part
    group_starts: np.ndarray  # (groups + 1,) the first part of each group


def _split_groups(sizes: np.ndarray, max_length: int) -> _Partition:
    part_counts = -(-sizes // max_length)
    group_starts = np.concatenate([[0], part_counts.cumsum()])
    group_offsets = sizes.cumsum() - sizes - group_starts[:-1] * max_length
    part_starts = np.repeat(group_offsets, part_counts) + np.arange(group_starts[-1]) * max_length
    return _Partition(np.append(part_starts, sizes.sum()), group_starts)


class CudaMetrics(HalvesByNearest, CudaMemory):
    def distances(self, chunk: Chunk, points: Array | None, metric: str = "euclidean") -> Buffer:
        workspace = self._open_workspace(chunk, points, metric)
        row_count, point_count = workspace["row_count"], workspace["point_count"]
        workspace["is_symmetric"] = points is None and chunk.n_columns >= _MIN_MIRRORED_COLUMNS
        matrix = workspace["matrix"] = self.device.empty((row_count, point_count), chunk.dtype)
        grid_shape = ceil_div(row_count, _PAIR_SIDE), ceil_div(point_count, _PAIR_SIDE)
        uses_products = self._split_operands(workspace, grid_shape, get_scratch_bytes(chunk))
        self._launch_blocks(workspace, "fill_matrix", uses_products, grid_shape, 1)
        return matrix

    def distance_sums(
        self, chunk: Chunk, sizes: np.ndarray, points: Array | None, metric: str = "euclidean"
    ) -> Buffer:
        workspace = self._open_workspace(chunk, points, metric)
        point_count, scratch_bytes = workspace["point_count"], get_scratch_bytes(chunk)
        tiles = _split_groups(sizes, _PAIR_SIDE)
        tile_counts, tile_count = np.diff(tiles.group_starts), int(tiles.group_starts[-1])
        point_tile_count = ceil_div(point_count, _PAIR_SIDE)

        # Clusters are cut into pieces where whole ones would leave the device idle or run long.
        block_count = _BLOCKS_PER_MULTIPROCESSOR * self.device.limits.multiprocessors
        max_piece_count = max(1, scratch_bytes // (16 * point_count))
        max_block_pairs = max(1, self._count_launch_pairs(workspace) // self._count_wave_blocks())
        piece_length = ceil_div(tile_count, min(math.isqrt(2 * block_count), max_piece_count))
        # Small clusters leave their tiles part empty, and symmetry would then pad both sides.
        is_symmetric = (
            points is None
            and tile_count < 2 * point_tile_count
            and piece_length**2 <= max_block_pairs
        )
        if not is_symmetric:
            piece_count = min(ceil_div(block_count, point_tile_count), max_piece_count)
            piece_length = min(ceil_div(tile_count, piece_count), max_block_pairs)
        pieces = _split_groups(tile_counts, piece_length)
        piece_count = int(pieces.group_starts[-1])
        workspace.update(
            is_symmetric=is_symmetric,
            tile_starts=self.upload(tiles.part_starts),
            piece_starts=self.upload(pieces.part_starts),
            piece_count=piece_count,
            piece_sums=self.device.zeros((piece_count, point_count), np.float64),
        )
        operand_tiles = tile_count, tile_count if is_symmetric else point_tile_count
        uses_products = self._split_operands(workspace, operand_tiles, scratch_bytes // 2)
        grid_shape = piece_count, piece_count if is_symmetric else point_tile_count
        block_pairs = piece_length**2 if is_symmetric else piece_length
        self._launch_blocks(workspace, "sum_pieces", uses_products, grid_shape, block_pairs)

        sums = self.device.empty((len(sizes), point_count), np.float64)
        workspace.update(cluster_starts=self.upload(pieces.group_starts), k=len(sizes))
        workspace["cluster_sums"] = sums
        kernels = self.kernels(DISTANCES, REAL=chunk.dtype)
        workspace.launch(kernels, "add_pieces", self.grid(sums.size, TILE_THREADS), TILE_THREADS)
        return sums

    def _open_workspace(self, chunk: Chunk, points: Array | None, metric: str) -> Workspace:
        x = self.rows_of(chunk)
        others = x if points is None else self.as_type(self.upload(points), chunk.dtype)
        workspace = Workspace(self.device, x=x, row_count=len(x), d=chunk.n_columns)
        workspace.update(points=others, point_count=len(others), tile_starts=None)
        workspace["metric"] = METRICS.index(metric)
        return workspace

    def _split_operands(
        self, workspace: Workspace, tile_counts: tuple[int, int], scratch_bytes: int
    ) -> bool:
        """Prepare both sides for products if those apply, and return whether they do."""
        padded_d = round_up(workspace["d"], _STEP)
        left_count, right_count = (count * _PAIR_SIDE for count in tile_counts)
        if not (
            workspace["x"].dtype == np.float32
            and workspace["metric"] != METRICS.index("manhattan")
            and workspace["d"] in _PRODUCT_COLUMN_COUNTS
            and workspace["point_count"] >= _MIN_PRODUCT_POINTS
            and 4 * (left_count + right_count) * (padded_d + 2) <= scratch_bytes
            and self.usable(PRODUCTS, REAL=workspace["x"].dtype)
        ):
            return False
        kernels = self.kernels(PRODUCTS, REAL=workspace["x"].dtype)
        workspace.allocate(
            origin=(padded_d, np.float32),
            left_operand=(left_count * padded_d, np.uint32),
            right_operand=(right_count * padded_d, np.uint32),
            left_summaries=(2 * left_count, np.float32),
            right_summaries=(2 * right_count, np.float32),
        )
        workspace.launch(kernels, "choose_origin", ceil_div(padded_d, WARP), WARP)
        sides = ("left", workspace["x"]), ("right", workspace["points"])
        for (side, source), tile_count in zip(sides, tile_counts, strict=True):
            has_cluster_tiles = side == "left" or workspace["is_symmetric"]
            kernels.launch(
                "split_rows", tile_count, _PAIR_SIDE,
                source, *source.shape, workspace["tile_starts"] if has_cluster_tiles else None,
                workspace["origin"], side == "left",
                workspace[f"{side}_operand"], workspace[f"{side}_summaries"],
            )  # fmt: skip
        return True

    def _count_wave_blocks(self) -> int:
        return _RESIDENT_BLOCKS * self.device.limits.multiprocessors

    def _count_launch_pairs(self, workspace: Workspace) -> int:
        """Return the tile pairs that one launch may measure, if all take direct differences."""
        pair_flops = 4 * _PAIR_SIDE**2 * (workspace["d"] + 16)
        return self.device.limits.get_launch_flops(workspace["x"].dtype) // pair_flops

    def _launch_blocks(
        self,
        workspace: Workspace,
        operation: str,
        uses_products: bool,
        grid_shape: tuple[int, int],
        block_pairs: int,
    ) -> None:
        """Cover a grid of blocks that measure up to `block_pairs` tile pairs each."""
        kernels = self.kernels(PRODUCTS if uses_products else DISTANCES, REAL=workspace["x"].dtype)
        name = f"{operation}_by_products" if uses_products else f"{operation}_directly"
        height, width = grid_shape
        block_count = width * (height if height < _BAND_HEIGHT else round_up(height, _BAND_HEIGHT))
        step = max(1, self._count_launch_pairs(workspace) // block_pairs)
        for first_block in range(0, block_count, step):
            workspace["first_block"] = first_block
            workspace.launch(kernels, name, min(step, block_count - first_block), TILE_THREADS)
