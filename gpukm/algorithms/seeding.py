"""First centres. Methods that go seed by seed run on one chunk that summarises the data."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from gpukm.algorithms.sampling import (
    Sample,
    gather,
    merge_repeats,
    points_at,
    top_rows,
    uniform_sample,
    weighted_sample,
)
from gpukm.protocols import Backend, Chunk, Rows

METHODS = ("k-means++", "k-means||", "random", "farthest")

_SUMMARY_ROWS = 8192
_SUMMARY_ROWS_PER_SEED = 32
_FARTHEST_ROWS = 1 << 20
_PARALLEL_ROUNDS = 4


def starts(
    rows: Rows, k: int, method: str, rng: np.random.Generator, sample_size: int | None = None
) -> Iterator[np.ndarray]:
    """Endless (k, d) float64 starts, sharing one summary or, given its size, a uniform sample."""
    if method == "random":
        while True:
            yield points_at(rows, random_rows(rows, k, rng))
    if sample_size is not None:
        sample = uniform_sample(rows, sample_size, rng)
    elif method == "k-means||":
        sample = _oversample(rows, k, rng)
    else:
        sample = summarize(rows, k, rng, _FARTHEST_ROWS if method == "farthest" else None)
    choose: Callable[..., np.ndarray] = farthest_first if method == "farthest" else plusplus
    chunk = seed_chunk(rows, sample)
    while True:
        yield _points(rows.backend, chunk, choose(rows.backend, chunk, k, rng))


def summarize(rows: Rows, k: int, rng: np.random.Generator, size: int | None = None) -> Sample:
    """All rows if they are few; else a weighted sample on which any k centres cost about the same.

    It takes three passes, where seeding on all rows would take k.
    """
    size = size or max(_SUMMARY_ROWS, _SUMMARY_ROWS_PER_SEED * k)
    # The limit changes the start only where it cannot hold the sample and a working copy.
    max_size = rows.memory_limit // (2 * rows.n_columns * rows.dtype.itemsize + 32)
    size = max(min(size, max_size), 4 * k)
    if rows.n_rows <= max(min(2 * size, max_size), 8 * k):
        return Sample(np.arange(rows.n_rows))
    rough = seed_chunk(rows, uniform_sample(rows, max(size // 8, 2 * k), rng))
    centers = _points(rows.backend, rough, plusplus(rows.backend, rough, k, rng, n_trials=1))
    return merge_repeats(weighted_sample(rows, size, rng, centers))


def seed_chunk(rows: Rows, sample: Sample) -> Chunk:
    """The sample as a chunk with a cache of its own, so that the cache goes when seeding ends."""
    whole = rows.resident() if sample.weights is None and len(sample.rows) == rows.n_rows else None
    chunk = gather(rows, sample) if whole is None else whole
    return replace(chunk, cache={}, cache_bytes=rows.memory_limit // 4)


def plusplus(
    backend: Backend, chunk: Chunk, k: int, rng: np.random.Generator, n_trials: int | None = None
) -> np.ndarray:
    """Greedy k-means++: each seed is the best of a few rows drawn by their share of the cost."""
    n_trials = n_trials or 2 + int(np.log(k))
    uniforms = np.r_[np.repeat(rng.random(), n_trials), rng.random((k - 1) * n_trials)]
    return backend.choose_seeds(chunk, uniforms.reshape(k, n_trials))


def farthest_first(backend: Backend, chunk: Chunk, k: int, rng: np.random.Generator) -> np.ndarray:
    """A random row, then always the row farthest from the seeds so far."""
    return backend.choose_farthest_seeds(chunk, rng.random(), k)


def random_rows(rows: Rows, k: int, rng: np.random.Generator) -> np.ndarray:
    """k different rows, drawn by weight."""
    if not rows.has_unequal_weights:
        return rng.choice(rows.n_rows, k, replace=False)
    seed = int(rng.integers(2**63))

    def draw_sampling_keys(backend: Backend, chunk: Chunk) -> np.ndarray:
        # Row i gets the i-th number of the stream, whichever chunk holds it.
        uniforms = np.random.Generator(np.random.PCG64(seed).advance(chunk.start)).random(
            chunk.n_rows
        )
        return backend.download(chunk.weights) / -np.log1p(-uniforms)

    return top_rows(rows, k, draw_sampling_keys)


def _oversample(rows: Rows, k: int, rng: np.random.Generator) -> Sample:
    """k-means||: a few rounds of candidates drawn by cost, weighted by the rows nearest to them."""
    indices = random_rows(rows, 1, rng)
    for _ in range(_PARALLEL_ROUNDS):
        drawn = weighted_sample(rows, 2 * k, rng, points_at(rows, indices))
        indices = np.union1d(indices, drawn.rows)
    candidates = points_at(rows, indices)
    sums = rows.reduce(lambda backend, chunk: backend.nearest(chunk, candidates, sums=True))
    return Sample(indices, rows.backend.download(sums.weights))


def _points(backend: Backend, chunk: Chunk, indices: np.ndarray) -> np.ndarray:
    return backend.download_rows(backend.take(chunk, indices)).astype(np.float64)
