"""Choosing rows, at random or by a score, with one result however they are chunked."""

import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from gpukm.algorithms.weighted_draws import draw_by_mass
from gpukm.protocols import MAX_MAGNITUDE, Array, Backend, Chunk, Rows

_POOL_ROWS = 1 << 18


class Sample(NamedTuple):
    rows: np.ndarray  # (m,) int64
    weights: np.ndarray | None = None  # replace the rows' own, where given


def make_generator(random_state: Any) -> np.random.Generator:
    if isinstance(random_state, numbers.Integral | np.random.Generator):
        return np.random.default_rng(random_state)  # type: ignore[arg-type]
    return np.random.default_rng(
        check_random_state(random_state).randint(2**31, size=4, dtype="i8")
    )


def gather(rows: Rows, sample: Sample) -> Chunk:
    chunk = rows.take(sample.rows)
    if sample.weights is not None:
        chunk.weights = rows.backend.upload(sample.weights)
    return chunk


def points_at(rows: Rows, indices: np.ndarray) -> np.ndarray:
    """The given rows as float64 points on the host."""
    return rows.backend.download_rows(rows.take(indices)).astype(np.float64)


def host_weights(backend: Backend, chunk: Chunk) -> np.ndarray:
    return np.ones(chunk.n_rows) if chunk.weights is None else backend.download(chunk.weights)


def rows_in_budget(rows: Rows) -> int:
    """How many gathered rows, with a working copy, fit beside the chunks."""
    return rows.memory_limit // (16 * (rows.n_columns * rows.dtype.itemsize + 32))


def uniform_sample(rows: Rows, size: int, rng: np.random.Generator) -> Sample:
    """All rows if there are at most `size`; else about `size` that represent them."""
    if size >= rows.n_rows:
        return Sample(np.arange(rows.n_rows))
    if rows.has_unequal_weights:
        return merge_repeats(weighted_sample(rows, size, rng))
    return Sample(np.sort(rng.choice(rows.n_rows, size, replace=False)))


def weighted_sample(
    rows: Rows, size: int, rng: np.random.Generator, centers: Array | None = None
) -> Sample:
    """`size` draws whose weights make any weighted sum over them an unbiased estimate.

    Rows are drawn by weight or, given `centers`, half by weight and half by their share of the
    cost, which finds far clusters however few rows they have.
    """
    # One draw from each of `size` equal parts of the mass varies less than free draws.
    jitter = np.random.default_rng([int(rng.integers(2**63)), 0]).random(size)
    uniforms = np.minimum((np.arange(size) + jitter) / size, np.nextafter(1, 0))
    indices, importance_weights = draw_by_mass(rows, uniforms, centers)
    return Sample(indices, importance_weights / size)


def merge_repeats(sample: Sample) -> Sample:
    distinct, positions = np.unique(sample.rows, return_inverse=True)
    return Sample(distinct, np.bincount(positions, sample.weights))


def top_rows(
    rows: Rows, count: int, score: Callable[[Backend, Chunk], Array], floor: float = 0.0
) -> np.ndarray:
    """The first row at each of the `count` highest scores above `floor`, among rows with weight.

    Copies of a row share a score, so they are chosen once.
    """

    def step(backend: Backend, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
        scores, indices = backend.find_highest_scores(chunk, score(backend, chunk), count, floor)
        return scores, indices + chunk.start

    def merge(_: Backend, *two: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        scores, indices = map(np.concatenate, zip(*two, strict=True))
        highest = np.unique(scores, return_index=True)[1][::-1][:count]
        return scores[highest], indices[highest]

    return rows.reduce(step, merge)[1]


def iter_batch_indices(
    rows: Rows, batch_size: int, rng: np.random.Generator, max_batch_count: int
) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Yield, without end, a pool of rows and (batch count, batch size) indices into it.

    Batches are drawn across all rows, at a cost per batch that n does not raise. A pool holds
    many, since reaching rows that are not resident takes a pass.
    """
    is_resident = rows.resident() is not None
    pool_rows = _POOL_ROWS if is_resident else min(_POOL_ROWS, rows_in_budget(rows))
    batches_per_pool = max(1, min(pool_rows, 4 * rows.n_rows) // batch_size)
    while True:
        if rows.has_unequal_weights:
            drawn = weighted_sample(rows, batch_size * batches_per_pool, rng)
        elif (pool := rows.resident()) is not None:
            shape = min(max_batch_count, max(1, _POOL_ROWS // batch_size)), batch_size
            yield pool, rng.integers(rows.n_rows, size=shape)
            continue
        else:
            drawn = Sample(rng.integers(rows.n_rows, size=batch_size * batches_per_pool))
        size = len(drawn.rows)
        if drawn.weights is not None:  # a batch weighs what as many rows weigh on average
            drawn = Sample(drawn.rows, drawn.weights * (size / rows.n_rows))
        pool, batch_count = gather(rows, drawn), max(1, size // batch_size)
        indices = rng.permutation(size)[: size - size % batch_count].reshape(batch_count, -1)
        for start in range(0, batch_count, max_batch_count):
            yield pool, indices[start : start + max_batch_count]
        del pool


def batches(rows: Rows, batch_size: int, rng: np.random.Generator) -> Iterator[Chunk]:
    """Endless random batches, one at a time."""
    for pool, indices in iter_batch_indices(rows, batch_size, rng, 1):
        batch = rows.backend.take(pool, indices[0])
        del pool  # so that it is freed before the next one is gathered
        yield batch


def check_scale(points: np.ndarray) -> None:
    """Raise ValueError if `points`, which represent X, would underflow when squared."""
    largest = float(np.abs(points).max())
    if 0 < largest < 1 / MAX_MAGNITUDE:
        raise ValueError(f"X's values, near {largest:g}, are too small to square. Scale them up.")


def take_cluster_members(rows: Rows, labels: np.ndarray | None, k: int) -> np.ndarray:
    """Return one row of each cluster, in float64 on the host. Without labels, the first row."""
    indices = np.zeros(k, np.int64)
    if labels is not None:
        indices[labels] = np.arange(len(labels))
    return rows.backend.download_rows(rows.take(indices)).astype(np.float64)
