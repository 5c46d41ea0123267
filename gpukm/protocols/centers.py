"""Primitives of the methods that assign rows to centres. Centres are (k, d) float64."""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from gpukm.protocols.memory import Array, Chunk


class Nearest(NamedTuple):
    """What `nearest` was asked for; the rest is None. The last three fields add across chunks."""

    labels: Array = None  # (n,) int32
    distances: Array = None  # (n,) float64, squared, unweighted
    weights: Array = None  # (k,) float64, exactly 0 for a cluster without weight
    offsets: Array = None  # (k, d) float64, sum of weight * (row - its centre)
    cost: Array = None  # (1,) float64, sum of weight * squared distance


class Move(NamedTuple):
    centers: Array
    seen: Array  # (k,) float64, the weight behind each new centre
    gain: float  # sum of new weight * squared length of the step that the centre took
    n_empty: int  # centres with no weight behind them; they did not move


class Draw(NamedTuple):
    rows: Array  # (m,) int64
    stands_for: Array  # (m,) float64, total mass / (closest + floor): a lone draw's unbiased weight


class LloydSteps(NamedTuple):
    centers: Array
    gain: float  # of the last step taken
    step_count: int
    is_blocked: bool  # whether the caller must take the next step itself


class BatchStep(NamedTuple):
    centers: Array
    seen: np.ndarray  # (k,) float64 on the host, the weight behind each center
    cost: float  # of the batch, before the centers moved
    gain: float


class CenterPrimitives(Protocol):
    def nearest(
        self,
        chunk: Chunk,
        centers: Array,
        *,
        labels: bool = False,
        distances: bool = False,
        sums: bool = False,
        cost: bool = False,
    ) -> Nearest:
        """Assign each row to its nearest centre; `sums` asks for `weights` and `offsets`.

        The label is the one that squared float64 differences give, added in column order without
        fused multiply-adds; ties go to the lowest index. This holds for float32 rows of any
        magnitude, and for centres that float32 cannot represent. Successive calls on a chunk may
        bring unrelated centres, or another k.
        """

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
        """Move each centre by `offsets / (keep * seen + weights)`, then round it to `dtype`.

        With `unit_length`, a centre is divided by its length before it is rounded, and stays where
        it was if that length is 0.
        """

    def run_lloyd_steps(
        self, chunk: Chunk, centers: Array, max_steps: int, min_gain: float, unit_length: bool
    ) -> LloydSteps:
        """Take up to `max_steps` steps of `nearest` and `move_centers` without the caller.

        `chunk` holds all rows. It stops after a step that gains at most `min_gain`, and before one
        that has an empty cluster. It may take fewer steps than it could, or none if it then sets
        `is_blocked`.
        """

    def iter_batch_steps(
        self,
        pool: Chunk,
        batch_indices: np.ndarray,
        keeps: np.ndarray,
        centers: Array,
        seen: np.ndarray,
        unit_length: bool,
    ) -> Iterator[BatchStep]:
        """Yield the result of `nearest` and `move_centers` on each batch in turn.

        `batch_indices` is (steps, batch size) int64 into `pool`, and `keeps` has each step's
        `keep`. A backend may compute ahead of the caller, which may stop at any step.
        """

    def replace_centers(self, centers: Array, indices: np.ndarray, points: np.ndarray) -> Array:
        """Return a copy of `centers` with float64 `points` at `indices`."""

    def draw_rows(
        self, chunk: Chunk, uniforms: np.ndarray, closest: Array | None = None, floor: float = 0.0
    ) -> Draw:
        """Draw a row for each uniform in [0, 1), by inverting the running sum of the rows' masses.

        A row's mass is `weight * (closest + floor)`, or its weight alone without `closest` or where
        all masses are 0. A row without mass is never drawn. Some weight must be positive.
        """

    def choose_seeds(self, chunk: Chunk, uniforms: np.ndarray) -> np.ndarray:
        """Return the int64 rows that greedy k-means++ chooses, on the host.

        `uniforms` is (k, trials). Seed 0 is the row that `uniforms[0, 0]` draws by weight. Each
        later step draws its trials as `draw_rows` does, with `closest` the squared distances to
        the seeds so far, and keeps the first trial that leaves the least weighted sum of those.

        Distances are direct differences in at least the chunk's precision, so a copy of a seed is
        at exactly 0, and they neither overflow nor vanish for float32 rows near 1e20 or 1e-25.
        """

    def choose_farthest_seeds(self, chunk: Chunk, uniform: float, k: int) -> np.ndarray:
        """Return k rows with weight, on the host: the one that `uniform` draws by weight, and then
        always the first one farthest from the seeds so far.
        """

    def find_highest_scores(
        self, chunk: Chunk, scores: Array, count: int, floor: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `count` highest distinct scores above `floor`, among rows with weight.

        `scores` is (n,) float64. The results are on the host: the scores in descending order, and
        the first row that has each.
        """
