"""Primitives behind distances, cluster scores and bisection."""

from typing import NamedTuple, Protocol

import numpy as np

from gpukm.protocols.memory import Array, Chunk

METRICS = ("euclidean", "sqeuclidean", "manhattan", "cosine")


# The last columns of `Halves.table`, after the d sums of weight * (row - its centre).
COST, WEIGHT, COUNT = -3, -2, -1


class Halves(NamedTuple):
    sides: Array  # (m,) int32, 0 or 1
    table: np.ndarray  # (2, d + 3) float64, on the host; it adds across chunks


class MetricPrimitives(Protocol):
    """Distances are direct differences in at least the chunk's precision, or products that lose at
    most four bits to cancellation. So a copy of a row is at exactly 0. Float32 rows near 1e20 or
    1e-25 neither overflow nor vanish on the way.

    `points` are (m, d), in float64 or the chunk's dtype, and may be rounded to that dtype. None
    stands for the chunk's own rows. Under "cosine", rows and points must have unit length (see
    `unit_rows`): the distance is then half the squared Euclidean one, and nothing cancels.
    """

    def distances(self, chunk: Chunk, points: Array | None, metric: str = "euclidean") -> Array:
        """The (n, m) distances, in the chunk's dtype. Without `points`, exactly symmetric."""

    def distance_sums(
        self, chunk: Chunk, sizes: np.ndarray, points: Array | None, metric: str = "euclidean"
    ) -> Array:
        """The (k, m) float64 sums of the distances from each cluster's rows to each point.

        The rows are grouped by cluster, and the host array `sizes` (k,) int64 counts each group,
        zeros allowed. Weights are ignored.
        """

    def halve(self, chunk: Chunk, members: Array, centers: np.ndarray) -> Halves:
        """Divide m > 0 of the chunk's rows (int64) between two centres, as `nearest` would.

        Bisection makes thousands of these calls on scattered rows, so nothing is kept between them.
        """
