"""What every strategy of assignment shares: labels, slacks, exact sums and the iteration.

An Assigner is the disposable cache of `nearest`. All strategies give the same labels, and the sums
depend on the labels alone, so no choice of strategy and no loss of the cache changes a bit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from gpukm.backends.cuda.buffers import Buffer, Launch, Limits
from gpukm.backends.cuda.kmeans.center_state import (
    ROW_THREADS,
    CenterFormat,
    CenterState,
    StopReason,
)
from gpukm.backends.cuda.kmeans.exact_sums import SumLayout, allocate_sums
from gpukm.backends.cuda.kmeans.programs import COSTS, get_item_variant
from gpukm.backends.cuda.launch import WARP, ceil_div, round_up
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.backends.cuda.programs import Program, Variant
from gpukm.protocols import Chunk
from gpukm.protocols.centers import LloydSteps

UNLIMITED_RECHECKS = 2**64 - 1
_RECHECK_COUNTER, _COUNTERS_PER_SEGMENT = 1, 2  # As in kernels/status.cuh.
# Kernels index a segment's rows with int32, and segments start at aligned addresses.
_MAX_SEGMENT_ROWS, _SEGMENT_ALIGNMENT = 1 << 30, 64
# Scratch that stays in the cache may take up to this many launches per pass.
_MAX_CACHED_SEGMENT_COUNT = 16
_MAX_STEPS_PER_WAIT = 16
_COLUMNS_PER_COST_LANE = 16


def choose_scale(top_exponent: int, scaled_top_exponent: int, real: np.dtype) -> float:
    """Return the power of two, a normal number in `real`, that takes one exponent to the other."""
    return 2.0 ** min(scaled_top_exponent - top_exponent, np.finfo(real).maxexp - 28)


class Assigner(ABC):
    """The labels of one chunk.

    Rows are processed in segments, which bound the scratch memory and the duration of a launch.
    Every buffer and launch argument is made once, so a later pass only starts launches.
    """

    name: ClassVar[str]
    program: ClassVar[Program]

    def __init__(
        self,
        backend: CudaMemory,
        chunk: Chunk,
        center_state: CenterState,
        *,
        with_sums: bool,
        may_reject: bool = True,
    ) -> None:
        self.backend, self.x, self.weights = backend, chunk.data, chunk.weights
        self.center_state = center_state
        (self.n, self.d), self.k = self.x.shape, len(center_state.centers[0])
        self.kernels = backend.kernels(self.program, **self.get_variant(self.x))
        self.nbytes = center_state.nbytes
        self.labels = self._allocate(self.n, np.int32)
        self.parity = 0  # Of the centers that were assigned, or that will be next.
        self._has_labels = False
        self._assigned_centers: Buffer | None = None
        self._launches: dict[tuple[int, bool], list[Launch]] = {}
        self.sum_layout = SumLayout()
        if with_sums:
            self.add_sums(chunk)

        available_bytes = chunk.cache_bytes - self.nbytes - 4 * self.n
        self.slacks = None
        min_scratch_bytes = self.n * self._get_scratch_row_bytes() // _MAX_CACHED_SEGMENT_COUNT
        if available_bytes >= min_scratch_bytes:
            self.slacks = self._allocate(self.n, np.float32)
        else:
            available_bytes = chunk.scratch_bytes
        self._plan_segments(available_bytes)
        segment_count = ceil_div(self.n, self.segment_rows)
        self.counters = self._allocate((segment_count, _COUNTERS_PER_SEGMENT), np.uint64)
        self.max_recheck_count = self._get_recheck_limit() if may_reject else UNLIMITED_RECHECKS

    @staticmethod
    def get_variant(x: Buffer) -> Variant:
        return get_item_variant(x.dtype)

    @classmethod
    @abstractmethod
    def supports_shape(cls, x: Buffer, k: int) -> bool: ...

    @classmethod
    @abstractmethod
    def get_center_format(cls, x: Buffer, real: np.dtype, top_exponent: int) -> CenterFormat:
        """Return the forms of centers for rows whose magnitudes are below 2**top_exponent."""

    @abstractmethod
    def _count_rows_per_launch(self, limits: Limits) -> int:
        """Return the most rows that one launch may search."""

    @abstractmethod
    def _bind_segment(self, rows: slice, arguments: dict[str, Any]) -> Iterator[Launch]:
        """Yield the launches that bring one segment's labels and sums up to date."""

    def _get_scratch_row_bytes(self) -> int:
        return 0

    def _get_recheck_limit(self) -> int:
        """Return the most rechecks in a segment for which this strategy is still the fastest."""
        return UNLIMITED_RECHECKS

    def _plan_segments(self, available_bytes: int) -> None:
        """Set `segment_rows`. Subclasses then allocate their scratch, within `available_bytes`."""
        max_rows = min(self._count_rows_per_launch(self.backend.device.limits), _MAX_SEGMENT_ROWS)
        if row_bytes := self._get_scratch_row_bytes():
            max_rows = min(max_rows, available_bytes // row_bytes)
        self.segment_rows = self.n
        if max_rows < self.n:
            max_rows = max(max_rows - max_rows % _SEGMENT_ALIGNMENT, _SEGMENT_ALIGNMENT)
            even_rows = ceil_div(self.n, ceil_div(self.n, max_rows))
            self.segment_rows = min(round_up(even_rows, _SEGMENT_ALIGNMENT), self.n)

    def _allocate(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        buffer = self.backend.device.empty(shape, dtype)
        self.nbytes += buffer.nbytes
        return buffer

    def _get_underflow_error(self) -> float:
        """Bound, in scaled units, what flushing rows or the reference's squares to 0 can hide."""
        center_format = self.center_state.format
        smallest = 2.0**-126 if center_format.real == np.float32 else 2.0**-511
        return min(2 * self.d**0.5 * smallest * center_format.scale, 1e30)

    def enable_row_costs(self) -> Buffer | None:
        """If the strategy can, make passes write weighted costs to the returned buffer."""
        return None

    def delegate_packing(self) -> dict[str, Buffer | None]:
        """Return the buffers, if any, that the caller must now fill with the packed rows."""
        return {"packed_rows": None, "row_stats": None}

    def is_reusable_for(self, chunk: Chunk, k: int) -> bool:
        return chunk.data is self.x and chunk.weights is self.weights and k == self.k

    def fits_cache(self, chunk: Chunk) -> bool:
        return self.slacks is not None and self.nbytes <= chunk.cache_bytes

    def add_sums(self, chunk: Chunk) -> None:
        """Start keeping sums, if it does not yet. The next pass then adds every row."""
        if self.sum_layout.sums is None:
            self.sum_layout = allocate_sums(self.backend, chunk, self.k)
            self.nbytes += self.sum_layout.sums.nbytes  # type: ignore[union-attr]
            self._has_labels, self._assigned_centers = False, None
            self._launches.clear()

    def bind_update(self, parity: int, **mode: Any) -> Launch:
        """Bind the update from the centers of `parity`, in a mode of kernels/centers.cu."""
        counters = {
            "counters": self.counters,
            "segment_count": len(self.counters),
            "max_recheck_count": self.max_recheck_count,
        }
        return self.center_state.bind_update(parity, self.sum_layout._asdict() | counters | mode)

    def set_centers(self, centers: Buffer) -> None:
        """Make `centers` the current ones, with their shifts from those of the labels."""
        previous = self.center_state.centers[self.parity] if self._has_labels else None
        self.bind_update(self.parity, source=centers, centers=previous)()
        self.parity = 1 - self.parity

    def adopt_centers(self) -> None:
        """Take the centers that a first `set_centers` of another assigner left in the state."""
        self.backend.device.fill_bytes(self.counters, 0)
        self.parity = 1

    def get_pass_launches(self, parity: int, has_labels: bool) -> list[Launch]:
        """Return the launches that assign all rows to the centers of `parity`."""
        if (parity, has_labels) not in self._launches:
            arguments = self.center_state.arguments[parity] | self.sum_layout._asdict()
            arguments |= {
                "has_labels": has_labels,
                "underflow_error": self._get_underflow_error(),
                "max_recheck_count": self.max_recheck_count,
            }
            launches: list[Launch] = []
            for index, start in enumerate(range(0, self.n, self.segment_rows)):
                rows = slice(start, min(start + self.segment_rows, self.n))
                arguments |= {
                    "n": rows.stop - start,
                    "x": self.x[rows],
                    "weights": self.weights and self.weights[rows],
                    "labels": self.labels[rows],
                    "slacks": self.slacks and self.slacks[rows],
                    "counters": self.counters[index : index + 1],
                }
                launches += self._bind_segment(rows, arguments)
            self._launches[parity, has_labels] = launches
        return self._launches[parity, has_labels]

    def assign_rows(self, centers: Buffer | None) -> bool:
        """Bring labels and sums up to date for `centers`, or for the adopted ones if None.

        Return False, and leave this assigner unusable, if its filter left too much to recheck.
        """
        if centers is not None:
            if centers is self._assigned_centers:
                return True
            self.set_centers(centers)
        for launch in self.get_pass_launches(self.parity, self._has_labels):
            launch()
        self._has_labels, self._assigned_centers = True, centers
        if self.max_recheck_count == UNLIMITED_RECHECKS:
            return True
        return self.read_recheck_count() <= self.max_recheck_count

    def read_recheck_count(self) -> int:
        """Return the most distances that a segment of the last pass left to recheck."""
        return int(self.backend.device.read(self.counters)[:, _RECHECK_COUNTER].max())

    def read_sums(self) -> tuple[Buffer, Buffer]:
        """Return each cluster's weight, and its sum of weight * (row - center)."""
        weights = self.backend.device.empty(self.k, np.float64)
        offsets = self.backend.device.empty((self.k, self.d), np.float64)
        outputs = {"cluster_weights": weights, "offsets": offsets}
        self.center_state.bind_read_sums(self.parity, self.sum_layout._asdict() | outputs)()
        return weights, offsets

    def bind_costs(self, parity: int, cost: Buffer, distances: Buffer | None = None) -> Launch:
        """Bind the pass that writes the rows' squared distances and their weighted sum."""
        team_size = min(WARP, 1 << ((self.d - 1) // _COLUMNS_PER_COST_LANE).bit_length())
        rows = {"x": self.x, "weights": self.weights, "labels": self.labels, "n": self.n}
        outputs = {"team_size": team_size, "distances": distances, "cost": cost}
        return self.backend.kernels(COSTS, **get_item_variant(self.x.dtype)).bind_by_name(
            "compute_costs",
            self.backend.grid(self.n * team_size, ROW_THREADS),
            ROW_THREADS,
            self.center_state.arguments[parity] | rows | outputs,
        )

    def count_steps_per_wait(self, max_steps: int) -> int:
        """Return how many passes may be queued at once, so that Ctrl-C is answered in time."""
        return max(
            1, min(self._count_rows_per_launch(self.backend.device.limits) // self.n, max_steps)
        )

    def run_lloyd_steps(
        self, centers: Buffer, max_steps: int, min_gain: float, unit_length: bool
    ) -> tuple[LloydSteps, StopReason]:
        """Queue whole iterations and wait once. It needs labels and sums from an earlier pass."""
        self.set_centers(centers)
        self._assigned_centers = None
        first_parity = self.parity
        iterations = [
            [
                *self.get_pass_launches(parity, True),
                self.bind_update(parity, min_gain=min_gain, unit_length=unit_length),
            ]
            for parity in (first_parity, 1 - first_parity)
        ]
        queued_count = self.count_steps_per_wait(min(max_steps, _MAX_STEPS_PER_WAIT))
        for step in range(queued_count):
            for launch in iterations[step % 2]:
                launch()
        last_parity = (first_parity + queued_count) % 2
        status = self.backend.device.read(self.center_state.statuses[last_parity])[0]
        step_count, stop_reason = int(status["step_count"]), StopReason(status["stop_reason"])
        current_parity = (first_parity + step_count) % 2
        # A step that did not complete had already assigned the rows to the current centers.
        is_blocked = stop_reason in (StopReason.EMPTY_CLUSTER, StopReason.FILTER_REJECTED)
        self.parity = current_parity if is_blocked else 1 - current_parity
        centers = self.backend.device.clone(self.center_state.centers[current_parity])
        return LloydSteps(centers, float(status["gain"]), step_count, is_blocked), stop_reason
