"""One chunk's labels, bounds and sums, carried from one set of centres to the next."""

from functools import partial, reduce
from typing import Any

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.centers import sums
from gpukm.backends.cpu.centers.codes import CODES_PAY, word_count
from gpukm.backends.cpu.centers.grouped import GroupedScan
from gpukm.backends.cpu.centers.moves import squared_moves
from gpukm.backends.cpu.centers.narrow import NarrowScan
from gpukm.backends.cpu.centers.screen import CHAIN, GROW, Kept, make_screen
from gpukm.backends.cpu.simd import LANES, aligned, round_up
from gpukm.protocols import Chunk

_NO_LABELS, _NO_WEIGHTS = np.empty(0, np.int32), np.empty(0)
_LABEL_BYTES = 8  # a row's label, and the one under which it is in the sums
_VALUES_THAT_PAY_FOR_GROUPS = 1 << 18
_CYCLES_THAT_GROUPS_COST = 300  # for each row that fails a bound
_JUMP = 0.125  # squared moves over squared gaps between centres, past which bounds prune nothing
_SMALLEST = np.float32(2**-100)
_VALUES_PER_SWEEP = 1 << 26
_FEWEST_CODED_ROWS, _FEWEST_CODED_COLUMNS = 256, 32


def rows_per_task(n: int, d: int, k: int) -> int:
    """Long enough to hide a task's overhead and fill its queues, short enough for Ctrl-C."""
    cycles = round_up(k, LANES) * (d + 8) // LANES + d + 32
    longest = max(8_000_000 // cycles, min(4096, 400_000_000 // cycles), 1)
    shortest = max(3_000_000 // cycles, 64)
    return -(-n // -(-n // min(max(-(-n // 4), shortest), longest)))


class Assignment:
    """`lasting` says whether it fits the chunk's cache; if not, it serves one set of centres."""

    def __init__(self, chunk: Chunk, centers: np.ndarray) -> None:
        n, (k, d) = chunk.n_rows, centers.shape
        self.spans = pool.spans(n, rows_per_task(n, d, k))
        spare = (chunk.cache_bytes - 16 * k * sums.table_width(d)) // n - _LABEL_BYTES
        self.most_bounds = min(spare // 4 - 1, max(d * chunk.dtype.itemsize // 4, LANES))
        repays_arranging = n * min(d, CHAIN // 2) >= _VALUES_THAT_PAY_FOR_GROUPS
        self.groups_pay = self.most_bounds >= LANES and repays_arranging
        self.codes_pay = CODES_PAY and n >= _FEWEST_CODED_ROWS and d >= _FEWEST_CODED_COLUMNS
        self.row_bytes = d * chunk.dtype.itemsize
        self.scan = self._plan_scan(centers)
        self.lasting = 4 * self.scan.n_bounds <= spare
        self.bounds = np.empty((n, self.scan.n_bounds), np.float32) if self.lasting else None
        has_room = 4 * (self.scan.n_bounds + word_count(d) + 1) <= spare
        n_coded = n if self.scan.is_coded and has_room else 0
        self.words = aligned((n_coded, word_count(d)), np.int32)
        self.lengths = np.empty(n_coded, np.float32)
        self.labels = np.empty(n, np.int32)
        self.centers, self.unit = centers, 0.0
        self.table: Any = None  # sums of the rows under their `labels`
        self.peaks = np.zeros((k, 2))

    def _plan_scan(self, centers: np.ndarray) -> NarrowScan | GroupedScan:
        k, d = centers.shape
        narrow = round_up(k, 8) * (d + 6) // LANES + d  # cycles a row
        if self.groups_pay:  # kept codes spare most of the wait for a row
            grouped = _CYCLES_THAT_GROUPS_COST - self.codes_pay * self.row_bytes // 6
        elif self.codes_pay:
            grouped = _CYCLES_THAT_GROUPS_COST + d + -(-k // LANES) * (d // 2 + 25)
        else:
            grouped = narrow
        if d <= CHAIN and narrow <= grouped:
            return NarrowScan(k)
        return GroupedScan(centers, self.most_bounds, arrange=self.groups_pay, coded=self.codes_pay)

    def _drifts(self, centers: np.ndarray) -> np.ndarray | None:
        """How far each centre has moved; None if so far that bounds would prune nothing."""
        moves, gaps = np.empty(len(centers)), np.empty(len(centers))
        squared_moves(self.centers, centers, moves, gaps)
        return np.sqrt(moves) if moves.sum() <= _JUMP * gaps.sum() else None

    def is_labelled_for(self, centers: np.ndarray) -> bool:
        return bool(self.unit) and np.array_equal(self.centers, centers)

    def update(self, chunk: Chunk, centers: np.ndarray, *, with_sums: bool) -> None:
        (k, d), data = centers.shape, chunk.data
        drifts = self._drifts(centers) if self.unit else None
        if self.unit and drifts is None:  # the groups of nearby centres are out of date too
            self.scan = self._plan_scan(centers)
        wanted = {"with_points": drifts is not None, "coded": self.scan.is_coded}
        screen = make_screen(data, centers, self.scan.order, **wanted)
        if screen.unit != self.unit:
            self.lengths.fill(np.nan)
        losses = None
        if drifts is not None and screen.unit == self.unit:
            losses = self.scan.losses((drifts * self.unit).astype(np.float32) * GROW + _SMALLEST)
        table = self.table if with_sums else None
        if table is not None:
            sums.recenter(table, self.centers, centers)
            if not sums.still_accurate(table, self.peaks):
                table = None
        # Small sums are taken while a task's rows are in cache; large ones by cluster afterwards.
        fused = with_sums and (
            len(self.spans) == 1 or k * sums.table_width(d) <= 4 * self.spans[0].stop
        )
        before = _NO_LABELS if table is None or fused else self.labels.copy()
        weights = _NO_WEIGHTS if chunk.weights is None else chunk.weights

        spare: list[Any] = []  # scratch that tasks hand on, since fresh pages are slow

        def assign(span: slice) -> Any:
            rows, labels = data[span], self.labels[span]
            earlier = labels.copy() if fused and table is not None else _NO_LABELS
            if self.bounds is None:
                bounds = np.empty((len(rows), self.scan.n_bounds), np.float32)
            else:
                bounds = self.bounds[span]
            kept = Kept(labels, bounds, self.words[span], self.lengths[span])
            self.scan.run(rows, screen, kept, losses, spare)
            if not fused:
                return None
            part = sums.empty_table(k, d)
            sums.add_moves(rows, weights[span], centers, earlier, labels, part, slice(0, k))
            return part

        parts = pool.run(assign, self.spans)
        self.centers, self.unit, self.table = centers, screen.unit, None
        if not with_sums:
            return
        if fused:
            self.table = reduce(np.ndarray.__iadd__, parts if table is None else [table, *parts])
        else:
            self.table = self._sum_by_cluster(data, weights, before, table)
        if self.lasting:
            if table is None:
                self.peaks.fill(0)
            if not sums.still_accurate(self.table, self.peaks):
                self.table = self._sum_by_cluster(data, weights, _NO_LABELS, None)
                self.peaks.fill(0)
                sums.still_accurate(self.table, self.peaks)

    def _sum_by_cluster(
        self, data: np.ndarray, weights: np.ndarray, before: np.ndarray, table: np.ndarray | None
    ) -> np.ndarray:
        """Each cluster takes its rows in order, so the bits do not depend on who takes which."""
        k, d = self.centers.shape
        table = sums.empty_table(k, d) if table is None else table
        shares = pool.spans(k, -(-k // pool.thread_count()))
        for span in pool.spans(len(data), max(_VALUES_PER_SWEEP // d, 1)):
            rows = (data[span], weights[span], self.centers, before[span], self.labels[span])
            pool.run(partial(sums.add_moves, *rows, table), shares)
        return table
