"""The primitives that assign rows and move centers."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.kmeans.assigner import Assigner
from gpukm.backends.cuda.kmeans.center_state import CENTER_THREADS, CenterState, StopReason
from gpukm.backends.cuda.kmeans.minibatch import BatchRunner
from gpukm.backends.cuda.kmeans.programs import CENTERS
from gpukm.backends.cuda.kmeans.selection import StrategySelector
from gpukm.backends.cuda.kmeans.strategies import STRATEGIES
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.protocols import Array, Chunk
from gpukm.protocols.centers import BatchStep, LloydSteps, Move, Nearest


class _PreparedCenters(NamedTuple):
    host_centers: np.ndarray
    state: CenterState


class CudaCenters(CudaMemory):
    # The last model that scored rows. Its state is only read, so threads may share it.
    _prepared: _PreparedCenters | None = None

    @cached_property
    def selector(self) -> StrategySelector:
        return StrategySelector(self)

    def nearest(
        self,
        chunk: Chunk,
        centers: Array,
        *,
        labels: bool = False,
        distances: bool = False,
        sums: bool = False,
        cost: bool = False,
        strategy: str | None = None,
    ) -> Nearest:
        """`strategy` forces one of `STRATEGIES`, however much it rechecks."""
        assigner = self._assign_rows(chunk, centers, sums, strategy)
        weights, offsets = assigner.read_sums() if sums else (None, None)
        squared = self.device.empty(chunk.n_rows, np.float64) if distances else None
        total = None
        if distances or cost:
            total = self.device.empty(1, np.float64)
            assigner.bind_costs(assigner.parity, total, squared)()
        assigned = assigner.labels if labels else None
        if assigner.fits_cache(chunk):
            assigned = assigned and self.device.clone(assigned)
            chunk.cache["assigner"] = assigner
        return Nearest(assigned, squared, weights, offsets, total if cost else None)

    def _assign_rows(
        self, chunk: Chunk, centers: Array, with_sums: bool, strategy: str | None
    ) -> Assigner:
        k = len(centers)
        # Out of the cache while it changes, so that a failure leaves nothing half done.
        assigner: Assigner | None = chunk.cache.pop("assigner", None)
        if assigner and not (
            assigner.is_reusable_for(chunk, k) and strategy in (None, assigner.name)
        ):
            assigner = None
        while True:
            if assigner is None and chunk.cache_bytes == 0 and isinstance(centers, np.ndarray):
                assigner, is_assigned = self._score_rows(chunk, centers, with_sums, strategy)
            else:
                assigner = assigner or self._make_assigner(chunk, k, with_sums, strategy)
                if with_sums:
                    assigner.add_sums(chunk)
                is_assigned = assigner.assign_rows(self.upload(centers))
            if is_assigned:
                return assigner
            self.selector.reject_filter(assigner)
            assigner = None

    def _score_rows(
        self, chunk: Chunk, centers: np.ndarray, with_sums: bool, strategy: str | None
    ) -> tuple[Assigner, bool]:
        """Assign rows that are seen once, reusing the last call's centers if they are the same."""
        prepared = self._prepared
        is_same_model = prepared is not None and np.array_equal(prepared.host_centers, centers)
        state = prepared.state if prepared and is_same_model else None
        assigner = self._make_assigner(chunk, len(centers), with_sums, strategy, state)
        if assigner.center_state is state:
            assigner.adopt_centers()
            return assigner, assigner.assign_rows(None)
        is_assigned = assigner.assign_rows(self.upload(centers))
        self._prepared = _PreparedCenters(centers.copy(), assigner.center_state)
        return assigner, is_assigned

    def _make_assigner(
        self,
        chunk: Chunk,
        k: int,
        with_sums: bool,
        strategy: str | None = None,
        center_state: CenterState | None = None,
    ) -> Assigner:
        """`center_state` is used if it has the forms that the strategy needs."""
        x = chunk.data
        assigner_type = STRATEGIES[strategy] if strategy else self.selector.select_strategy(x, k)
        top_exponent = self.get_value_range(x).top_exponent
        center_format = assigner_type.get_center_format(x, chunk.dtype, top_exponent)
        if center_state is None or center_state.format != center_format:
            center_state = CenterState(self, x, k, center_format)
        return assigner_type(
            self, chunk, center_state, with_sums=with_sums, may_reject=strategy is None
        )

    def run_lloyd_steps(
        self, chunk: Chunk, centers: Array, max_steps: int, min_gain: float, unit_length: bool
    ) -> LloydSteps:
        assigner: Assigner | None = chunk.cache.get("assigner")
        if not (
            assigner and assigner.is_reusable_for(chunk, len(centers)) and assigner.sum_layout.sums
        ):
            return LloydSteps(centers, np.inf, 0, True)
        del chunk.cache["assigner"]
        steps, stop_reason = assigner.run_lloyd_steps(
            self.upload(centers), max_steps, min_gain, unit_length
        )
        if stop_reason == StopReason.FILTER_REJECTED:
            self.selector.reject_filter(assigner)
        else:
            chunk.cache["assigner"] = assigner
        return steps

    def iter_batch_steps(
        self,
        pool: Chunk,
        batch_indices: np.ndarray,
        keeps: np.ndarray,
        centers: Array,
        seen: np.ndarray,
        unit_length: bool,
    ) -> Iterator[BatchStep]:
        batch_size, k = batch_indices.shape[1], len(centers)
        while len(keeps):
            runner: BatchRunner | None = pool.cache.pop("batch_runner", None)
            if runner is None or not runner.is_reusable_for(pool, batch_size, k):
                make_assigner = partial(self._make_assigner, k=k, with_sums=True)
                runner = BatchRunner(self, pool, batch_size, make_assigner)
            steps, is_rejected = runner.run_steps(
                batch_indices, keeps, self.upload(centers), seen, unit_length
            )
            if is_rejected:
                self.selector.reject_filter(runner.assigner)
            else:
                pool.cache["batch_runner"] = runner
            yield from steps
            if steps:
                centers, seen = steps[-1].centers, steps[-1].seen
                batch_indices, keeps = batch_indices[len(steps) :], keeps[len(steps) :]

    def move_centers(
        self,
        centers: Array,
        sums: Nearest,
        dtype: np.dtype,
        *,
        seen: Array | None = None,
        keep: float = 1.0,
        unit_length: bool = False,
    ) -> Move:
        (k, d), empty = centers.shape, self.device.empty
        moved, total_weights = empty((k, d), np.float64), empty(k, np.float64)
        report, reduction = empty(2, np.float64), self.reduction_buffers
        self.kernels(CENTERS, REAL=np.dtype(dtype)).launch(
            "move_centers", self.grid(k, 1), CENTER_THREADS,
            *map(self.upload, (centers, sums.weights, sums.offsets)), self.upload_optional(seen),
            keep, unit_length, k, d, moved, total_weights,
            reduction["partial_sums"], reduction["finished_block_count"], report,
        )  # fmt: skip
        gain, empty_count = self.device.read(report).tolist()
        return Move(moved, total_weights, gain, int(empty_count))

    def replace_centers(self, centers: Array, indices: np.ndarray, points: np.ndarray) -> Buffer:
        replaced, sources = self.device.clone(self.upload(centers)), self.upload(points)
        for source, target in enumerate(indices.tolist()):
            self.device.copy(replaced[target : target + 1], sources[source : source + 1])
        return replaced
