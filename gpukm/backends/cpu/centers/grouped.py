"""The scan for wide rows or many centres: centres in the lanes, with a bound per group of them.

Each row keeps an upper bound on the distance to its centre, and a lower bound for each group of
nearby centres (as in Yinyang k-means) or, where rows are wide enough to pay for it, for each
centre. Rows that fail a group's bound queue for that group, so the register tile stays full.
"""

import numpy as np

from gpukm.backends.cpu.centers.batch import CODES, FILTER_ROWS, PRODUCTS, Batch, Layout
from gpukm.backends.cpu.centers.codes import word_count
from gpukm.backends.cpu.centers.grouped_kernel import scan
from gpukm.backends.cpu.centers.screen import Kept, Screen
from gpukm.backends.cpu.simd import LANES, TILE, aligned, round_up
from gpukm.backends.grouping import arrange_centers

_BATCH_VALUES = 3 << 16


class GroupedScan:
    def __init__(
        self, centers: np.ndarray, most_bounds: int, *, arrange: bool, coded: bool
    ) -> None:
        k = len(centers)
        n_panels = -(-k // LANES)
        per_center = n_panels == 1 or (arrange and n_panels * LANES <= most_bounds)
        span = -(-n_panels // (max(most_bounds // LANES * LANES, LANES) if arrange else 64))
        self.n_groups = -(-n_panels // span)
        n_lower = n_panels * LANES if per_center else round_up(self.n_groups, LANES)
        order = np.arange(k, dtype=np.int32)
        if arrange:
            order = arrange_centers(centers, order, span * LANES)
        bound_of = np.argsort(order) // (1 if per_center else span * LANES)
        self.layout = Layout(bound_of.astype(np.int32), span, per_center, n_lower)
        self.order = np.concatenate([order, np.full(n_panels * LANES - k, order[-1])])
        self.n_bounds = n_lower + 1
        self.way = CODES if coded else PRODUCTS

    @property
    def is_coded(self) -> bool:
        return self.way == CODES

    def losses(self, drifts: np.ndarray) -> tuple[np.ndarray, ...]:
        """What upper bounds gain, by label, and what each lower bound loses."""
        lost = np.zeros(self.layout.n_lower, np.float32)
        np.maximum.at(lost, self.layout.bound_of, drifts)
        return drifts, lost

    def run(
        self,
        data: np.ndarray,
        screen: Screen,
        kept: Kept,
        losses: tuple[np.ndarray, ...] | None,
        spare: list[Batch],
    ) -> None:
        """Update `kept`, whose labels and bounds are read only if there are `losses`."""
        try:
            batch = spare.pop()
        except IndexError:
            batch = self._make_batch(len(data), len(screen.origin))
        gained, lost = losses or (screen.norms[:0], screen.norms[:0])
        scan(data, screen, self.layout, kept, gained, lost, batch)
        self.way = max(self.way, int(batch.way[0]))
        spare.append(batch)

    def _make_batch(self, n_rows: int, width: int) -> Batch:
        _, span, per_center, n_lower = self.layout
        stride, ranks = width + LANES, 0 if per_center else 1 if span == 1 else 3
        slots = max(_BATCH_VALUES // (stride + n_lower + ranks * self.n_groups * LANES), 4 * TILE)
        # With few groups the queues fill early, and a small batch stays in the nearest cache.
        slots = min(slots, 512, n_rows, max(TILE * self.n_groups**2, 4096 // stride // TILE * TILE))
        way = self.way  # read once, since other threads change it
        words = aligned((slots if way == CODES else 0, word_count(width) + LANES), np.int32)
        words[:, -2 * LANES :] = 0
        return Batch(
            np.empty(slots, np.int32),
            aligned((slots, stride), np.float32),
            np.empty(slots, np.float32),
            np.empty((n_lower // LANES, slots), np.uint16),
            aligned((slots, n_lower), np.float32),
            aligned((self.n_groups, slots, ranks, LANES), np.float32),
            np.zeros(slots + TILE, np.int32),
            aligned((TILE, LANES), np.float32),
            np.zeros(FILTER_ROWS + TILE, np.int32),
            np.empty(len(self.order), np.int32),
            words,
            np.zeros(slots + TILE, np.float32),
            np.array([way]),
        )
