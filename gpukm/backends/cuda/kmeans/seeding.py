"""The primitives that choose rows. None waits per seed or downloads a value per row."""

from __future__ import annotations

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.kmeans.center_state import ROW_THREADS
from gpukm.backends.cuda.kmeans.programs import SEEDING, get_item_variant
from gpukm.backends.cuda.launch import WARP, Kernels, ceil_div, round_up
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.backends.host_centers import find_highest_scores
from gpukm.protocols import Array, Chunk
from gpukm.protocols.centers import Draw

# As in kernels/seeding.cu.
_FAN_OUT, _TRIALS_PER_BLOCK, _ROWS_PER_PASS = 256, 8, 128
_WARPS = ROW_THREADS // WARP
_SEEDING_BLOCKS_PER_SM = 2


class CudaSeeding(CudaMemory):
    def _get_seeding_kernels(self, chunk: Chunk) -> Kernels:
        return self.kernels(SEEDING, **get_item_variant(chunk.data.dtype))

    def draw_rows(
        self, chunk: Chunk, uniforms: np.ndarray, closest: Array | None = None, floor: float = 0.0
    ) -> Draw:
        widths = [chunk.n_rows]
        while widths[-1] > _FAN_OUT:
            widths.append(ceil_div(widths[-1], _FAN_OUT))
        nodes = self.device.empty((sum(widths[1:]), 2), np.float64)
        tree = chunk.weights, self.upload_optional(closest), floor, chunk.n_rows, nodes
        kernels = self._get_seeding_kernels(chunk)
        for level in range(1, len(widths)):
            block_count = ceil_div(widths[level], _WARPS)
            kernels.launch("build_mass_level", block_count, ROW_THREADS, *tree, level)
        count = len(uniforms)
        draw = Draw(self.device.empty(count, np.int64), self.device.empty(count, np.float64))
        kernels.launch(
            "draw_rows", ceil_div(count, _WARPS), ROW_THREADS,
            *tree, len(widths) - 1, self.upload(uniforms), count, *draw,
        )  # fmt: skip
        return draw

    def choose_seeds(self, chunk: Chunk, uniforms: np.ndarray) -> np.ndarray:
        k, trial_count = uniforms.shape
        uniforms = uniforms.copy()
        uniforms[0] = uniforms[0, 0]
        device_uniforms = self.upload(uniforms.ravel())
        rows_by_weight = self.draw_rows(chunk, device_uniforms).rows  # type: ignore[arg-type]
        return self._add_seeds(chunk, k, trial_count, device_uniforms, rows_by_weight)

    def choose_farthest_seeds(self, chunk: Chunk, uniform: float, k: int) -> np.ndarray:
        return self._add_seeds(chunk, k, 1, None, self.draw_rows(chunk, np.array([uniform])).rows)

    def _add_seeds(
        self,
        chunk: Chunk,
        k: int,
        trial_count: int,
        uniforms: Buffer | None,
        rows_by_weight: Buffer,
    ) -> np.ndarray:
        (n, d), device = chunk.data.shape, self.device
        max_span_count = _SEEDING_BLOCKS_PER_SM * device.limits.multiprocessors
        span = round_up(ceil_div(n, max_span_count), _ROWS_PER_PASS)
        grid = ceil_div(n, span), ceil_div(trial_count, _TRIALS_PER_BLOCK)
        seeds = device.empty(k, np.int64)
        arguments = {
            "x": chunk.data, "weights": chunk.weights, "n": n, "d": d, "span": span, "k": k,
            "trial_count": trial_count, "uniforms": uniforms, "rows_by_weight": rows_by_weight,
            "seeds": seeds,
        }  # fmt: skip
        states = [
            {
                "step_index": device.zeros(1, np.int32),
                "trial_rows": device.empty(trial_count, np.int32),
                "closest": device.empty((trial_count, n), np.float64),
                "span_scores": device.empty((trial_count, grid[0]), np.float64),
            }
            for _ in range(2)
        ]
        launches = []
        for state, next_state in (states, states[::-1]):
            outputs = {f"next_{name}": buffer for name, buffer in next_state.items()}
            launches.append(
                self._get_seeding_kernels(chunk).bind_by_name(
                    "add_seed", grid, ROW_THREADS, arguments | state | outputs
                )
            )
        for step in range(k + 1):
            launches[step % 2]()
        return device.read(seeds)

    def find_highest_scores(
        self, chunk: Chunk, scores: Array, count: int, floor: float
    ) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(scores, np.ndarray):
            weights = None if chunk.weights is None else self.download(chunk.weights)
            return find_highest_scores(scores, weights, count, floor)
        n, kernels, reduction = (
            chunk.n_rows,
            self._get_seeding_kernels(chunk),
            self.reduction_buffers,
        )
        block_count = self.grid(n, 16 * ROW_THREADS)
        span = round_up(ceil_div(n, block_count), ROW_THREADS)
        top_scores, top_rows = (
            self.device.empty(count, np.float64),
            self.device.empty(count, np.int64),
        )
        for rank in range(count):
            previous_score = top_scores[rank - 1 : rank] if rank else None
            kernels.launch(
                "find_next_highest", block_count, ROW_THREADS,
                scores, chunk.weights, n, span, floor, rank, previous_score, top_scores, top_rows,
                reduction["partial_sums"], reduction["finished_block_count"],
            )  # fmt: skip
        highest, rows = self.device.read(top_scores), self.device.read(top_rows)
        return highest[highest > floor], rows[highest > floor]
