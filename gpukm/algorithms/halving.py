"""Splitting part of the rows in two by k-means, without copying it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from gpukm.algorithms.lloyd import SMALLEST_TOL
from gpukm.algorithms.one_chunk import OneChunk
from gpukm.algorithms.restarts import REAL_IMPROVEMENT
from gpukm.algorithms.sampling import rows_in_budget
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.metrics import COST, WEIGHT

# Each split above a cluster, as its two centres and the side that was taken.
Path = tuple[tuple[np.ndarray, int], ...]

_LONGEST_STRIDE = 1.95  # of the way to the means; anything below 2 lowers the cost
_SAMPLE_ROWS, _SAMPLE_SHARE = 2048, 16


class Split(NamedTuple):
    centers: np.ndarray  # (2, d), that divide the rows
    table: np.ndarray  # as in `Halves`
    sides: Array | None  # where the part is resident


class ResidentPart:
    """Some rows of a chunk."""

    def __init__(self, backend: Backend, chunk: Chunk, members: np.ndarray) -> None:
        self._backend, self._chunk, self._members = backend, chunk, members
        self._uploaded = backend.upload(members)

    def halve(self, centers: np.ndarray) -> Split:
        sides, table = self._backend.halve(self._chunk, self._uploaded, centers)
        return Split(centers, table, sides)

    def farthest(self, center: np.ndarray) -> tuple[float, np.ndarray]:
        return _farthest(center, self._backend, self._chunk, self._members)

    def sample(self, size: int, rng: np.random.Generator) -> Chunk:
        chosen = _spread_out(len(self._members), size, rng.random)
        return self._backend.take(self._chunk, self._members[chosen])


class StreamedPart:
    """The weighted rows that take a path. Each pass finds them anew, so no row carries state."""

    def __init__(self, rows: Rows, path: Path, count: int) -> None:
        self._rows, self._path, self._count = rows, path, count

    def halve(self, centers: np.ndarray) -> Split:
        table = self._each(lambda backend, *given: backend.halve(*given, centers).table, sum)
        return Split(centers, table, None)

    def farthest(self, center: np.ndarray) -> tuple[float, np.ndarray]:
        return self._each(partial(_farthest, center), partial(max, key=itemgetter(0)))

    def sample(self, size: int, rng: np.random.Generator) -> Chunk:
        seed, count = int(rng.integers(2**63)), self._count

        def draw(backend: Backend, chunk: Chunk, members: np.ndarray) -> Any:
            uniform = np.random.default_rng([seed, chunk.start]).random
            chosen = _spread_out(len(members), -(-size * len(members) // count), uniform)
            return members[chosen] + chunk.start

        return self._rows.take(self._each(draw, np.concatenate))

    def _each(self, step: Callable[..., Any], join: Callable[[Any], Any]) -> Any:
        """Join `step(backend, chunk, members)` over the chunks that have members."""
        path = self._path

        def run(backend: Backend, chunk: Chunk) -> list[Any]:
            members = weighted_members(backend, chunk)
            for centers, side in path:
                members = divide(backend, chunk, members, centers)[side]
            return [step(backend, chunk, members)] if len(members) else []

        return self._rows.reduce(run, lambda _, a, b: [join(a + b)] if a and b else a + b)[0]


Part = ResidentPart | StreamedPart


@dataclass
class TwoMeans:
    """Lloyd's iterations for two centres: on a sample from each start, then on all of the part."""

    starts: Callable[[Rows], Iterator[np.ndarray]]
    n_starts: int
    max_iter: int
    tol: float
    rng: np.random.Generator
    on_step: Callable[[], Any]
    sampled: bool = True  # otherwise the starts see all the rows that fit

    def split(self, rows: Rows, part: Part, count: int) -> Split | None:
        """None if all `count` rows of the part are equal."""
        size = max(_SAMPLE_ROWS, count // _SAMPLE_SHARE)
        size = count if count <= 2 * size or not self.sampled else size
        chunk = part.sample(min(size, max(rows_in_budget(rows), 16)), self.rng)
        sample = ResidentPart(rows.backend, chunk, np.arange(chunk.n_rows))
        best = None
        for start in islice(
            self.starts(OneChunk(rows.backend, chunk, rows.memory_limit)), self.n_starts
        ):
            found = self._settle(sample, start, rows.dtype, 0)
            if found and (best is None or _cost(found) < REAL_IMPROVEMENT * _cost(best)):
                best = found
        if best and chunk.n_rows == count:
            return best
        return self._settle(part, best.centers if best else start, rows.dtype, 1)

    def _settle(self, part: Part, centers: np.ndarray, dtype: Any, n_iter: int) -> Split | None:
        share, stride, before = max(self.tol, SMALLEST_TOL), 1.0, None
        while True:
            split = part.halve(centers)
            weights = split.table[:, WEIGHT].tolist()
            if not all(weights):
                _, row = part.farthest(centers[int(weights[1] > 0)])
                distance, opposite = part.farthest(row)
                if distance == 0:
                    return None
                centers = np.array([opposite, row])
                continue
            moved = means_of(split, dtype)
            steps = moved - centers
            gain = np.einsum("i,ij,ij", weights, steps, steps)
            if n_iter >= self.max_iter or (n_iter > 0 and gain <= share * _cost(split)):
                return split
            if before is not None:  # a step like the last shows that it fell short
                left = float(np.einsum("i,ij,ij", weights, steps, before[0])) / before[1]
                stride = min(max(stride / max(1 - left, 0.1), 1), _LONGEST_STRIDE)
            centers = moved if stride == 1 else centers + stride * steps
            before, n_iter = (steps, gain) if gain else None, n_iter + 1
            self.on_step()


def means_of(split: Split, dtype: np.dtype) -> np.ndarray:
    """The two sides' means, as float64 values of the rows' precision."""
    means = split.centers + split.table[:, :COST] / split.table[:, WEIGHT, None]
    return means.astype(dtype, copy=False).astype(np.float64, copy=False)


def weighted_members(backend: Backend, chunk: Chunk) -> np.ndarray:
    if chunk.weights is None:
        return np.arange(chunk.n_rows)
    return np.flatnonzero(backend.download(chunk.weights))


def divide(backend: Backend, chunk: Chunk, members: np.ndarray, centers: np.ndarray) -> Any:
    """The members on the side of each of two centres."""
    if not len(members):
        return members, members
    return by_side(members, backend.download(backend.halve(chunk, members, centers).sides))


def by_side(members: np.ndarray, sides: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    second = sides.astype(bool)
    return members.compress(~second), members.compress(second)


def _cost(split: Split) -> float:
    return float(split.table[0, COST] + split.table[1, COST])


def _spread_out(count: int, size: int, uniform: Callable[[int], np.ndarray]) -> Any:
    """A random one from each of `size` equal stretches of `count` positions, or all of them."""
    if size >= count:
        return slice(None)
    edges = np.linspace(0, count, size + 1).astype(np.intp)
    return edges[:-1] + (uniform(size) * np.diff(edges)).astype(np.intp)


def _farthest(
    center: np.ndarray, backend: Backend, chunk: Chunk, members: np.ndarray
) -> tuple[float, np.ndarray]:
    part = backend.take(chunk, members)
    distances = backend.download(backend.nearest(part, center[None], distances=True).distances)
    row = backend.download_rows(backend.take(part, np.array([distances.argmax()])))
    return float(distances.max()), row[0].astype(np.float64)
