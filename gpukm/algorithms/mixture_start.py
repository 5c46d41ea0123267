"""Where EM starts: several partitions of a sample, tried briefly, in terms free of column units."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpukm.algorithms.covariance import Structure
from gpukm.algorithms.em import Run, em, merit
from gpukm.algorithms.lloyd import lloyd
from gpukm.algorithms.mixture import Sums, as_gaussians, maximize
from gpukm.algorithms.one_chunk import OneChunk
from gpukm.algorithms.sampling import (
    Sample,
    gather,
    host_weights,
    points_at,
    rows_in_budget,
    top_rows,
    uniform_sample,
)
from gpukm.algorithms.seeding import plusplus, random_rows
from gpukm.linalg import diagonals
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.mixture import MIN_WEIGHT, Floor, Mixture, Moments

METHODS = ("kmeans", "k-means++", "random", "random_from_data")

_SURVEY_ROWS = 1024
_SAMPLE_ROWS = 8192
_MOST_TRIALS = 8
_MOST_REPEATS = 3  # of partitions already seen, after which few new ones are left
_HEATS = ((4, 3), (10, 1))  # steps, and how many starts go on
_TRIAL_STEPS = 8  # on average, with the partition
_TRIAL_TOL = 1e-4
_SAMPLE_STEPS = 60
_LLOYD_STEPS = 20
_QUANTILES = 48
_FLOORS_IN_A_UNIT = 6  # standard deviations
_FREE_WORK = 3e9  # multiply-adds that nobody waits for
_PASSES_FOR_TRIALS = 10
_TRIMS = (0.1, 0.3, 0.02, 0.5)  # shares of rows that starts take for outliers, in turn
_FIRST_BACKGROUND = 0.05


class Given(NamedTuple):
    """The user's parts of a start."""

    weights: np.ndarray | None = None
    means: np.ndarray | None = None
    shapes: tuple[Array, Array] | None = None  # covariances and whiteners


class Problem(NamedTuple):
    k: int
    structure: Structure
    floor: Floor
    log_volume: float | None = None  # of the uniform component's box, if there is one


def survey(rows: Rows) -> tuple[np.ndarray, float]:
    """Some rows of positive weight, on the host; the same ones whatever the user's seed.

    Also the number of rows that they stand for, where weights count repeats.
    """
    chunk = gather(rows, uniform_sample(rows, _SURVEY_ROWS, np.random.default_rng(0)))
    sample = _weighted_rows(rows.backend, chunk)
    if len(sample) < rows.n_weighted and not np.ptp(sample, axis=0).any():
        sample = np.vstack([sample, bounding_box(rows)], dtype=sample.dtype)
    return sample, max(len(sample), min(rows.total_weight, _SURVEY_ROWS))


def _weighted_rows(backend: Backend, chunk: Chunk) -> np.ndarray:
    values = backend.download_rows(chunk)
    return values if chunk.weights is None else values[backend.download(chunk.weights) > 0]


def bounding_box(rows: Rows) -> np.ndarray:
    """(2, d): each column's least and greatest value among rows of positive weight."""

    def corners(values: np.ndarray) -> np.ndarray:
        return np.array([values.min(axis=0), values.max(axis=0)]) if len(values) else values

    box = rows.reduce(
        lambda backend, chunk: corners(_weighted_rows(backend, chunk)),
        lambda _, left, right: corners(np.concatenate([left, right])),
    )
    return box.astype(np.float64)


def log_volume(box: np.ndarray, floor: Floor) -> float:
    """A constant column is as wide as the floor makes a Gaussian, so that it favours neither."""
    widths = np.maximum(box[1] - box[0], np.sqrt(2 * np.pi * floor.absolute))
    return float(np.log(widths[widths > 0]).sum())


def first_mixture(
    rows: Rows,
    problem: Problem,
    method: str,
    given: Given,
    rng: np.random.Generator,
    *,
    thorough: bool = True,
) -> Mixture:
    """The best of several brief runs. A `thorough` start gives them a larger budget."""
    if given.weights is not None and given.means is not None and given.shapes is not None:
        model = Mixture(given.weights, given.means, *given.shapes)
        return _with_background(model, problem, _FIRST_BACKGROUND)
    k, structure, floor, _ = problem
    sample = _sample(rows, problem, rng, given.means is None)
    sample.chunk.cache_bytes = rows.memory_limit // 16
    work = structure.work(k, rows.n_columns)
    budget = _FREE_WORK + _PASSES_FOR_TRIALS * thorough * rows.n_rows * work
    n_trials = int(min(max(budget / (_TRIAL_STEPS * sample.n_rows * work), 2), _MOST_TRIALS))
    if given.means is not None or (k == 1 and problem.log_volume is None):
        n_trials = 1
    starts = list(_starts(sample, problem, method, given, rng, n_trials))
    # Given parts must reach the first E step as they are, and a run on all rows must be counted.
    refine = sample.n_rows < rows.n_rows and all(part is None for part in given)
    if len(starts) == 1 and not refine:
        return starts[0]
    best, run = _race(sample, problem, starts)
    if not refine:
        return starts[best]
    if run.converged or not thorough:
        return run.model
    return em(sample, run.model, structure, floor, max_iter=_SAMPLE_STEPS, tol=1e-3).model


def _race(sample: OneChunk, problem: Problem, starts: list[Mixture]) -> tuple[int, Run]:
    """Every start takes a few steps, and the best take some more. Gives the winner's index too."""
    _, structure, floor, _ = problem
    runs = {index: Run(start, [], False) for index, start in enumerate(starts)}
    for steps, places in _HEATS:
        for index, run in list(runs.items()):
            try:
                if not run.converged:
                    runs[index] = em(
                        sample, run.model, structure, floor, max_iter=steps, tol=_TRIAL_TOL,
                        earlier=run.log_likelihoods,
                    )  # fmt: skip
            except ValueError:  # without a floor, one start's collapse must not end the fit
                del runs[index]
                if not runs:
                    raise
        # Rounding errors must not choose between two numberings of one model.
        merits = {
            index: round(merit(run, structure, floor, sample.backend, sample.n_rows), 9)
            for index, run in runs.items()
        }
        runs = {index: runs[index] for index in sorted(runs, key=lambda i: -merits[i])[:places]}
    return runs.popitem()


def _sample(rows: Rows, problem: Problem, rng: np.random.Generator, far_rows: bool) -> OneChunk:
    """A uniform sample and, with `far_rows`, the rows least like it: a rare cluster's, if any."""
    k, backend = problem.k, rows.backend
    size = max(_SAMPLE_ROWS, 2 * k * problem.structure.fewest_rows(rows.n_columns))
    size = max(min(size, rows_in_budget(rows) // 2), 8 * k)
    drawn = uniform_sample(rows, size if rows.n_rows > 2 * size else rows.n_rows, rng)
    sample = OneChunk(backend, gather(rows, drawn), rows.memory_limit)
    if sample.n_rows == rows.n_rows or not far_rows or k == 1:
        return sample

    scales = 1 / _Columns(sample).spreads
    means = points_at(sample, random_rows(sample, min(k, 8), rng))
    probe = Mixture(np.ones(len(means)), means, scales, np.tile(scales, (len(means), 1)))
    gaussians = as_gaussians(backend, probe, rows.dtype)
    gaussians = gaussians._replace(log_scales=np.zeros(len(means)))

    def strangeness(backend: Backend, chunk: Chunk) -> np.ndarray:
        densities = backend.mixture_step(chunk, gaussians, per_row="log_densities").per_row
        return np.nan_to_num(-backend.download(densities), nan=np.inf)

    far = top_rows(rows, size // 32, strangeness)
    usual = ~np.isin(drawn.rows, far)
    chunk = gather(rows, Sample(np.concatenate([far, drawn.rows[usual]])))
    weights = host_weights(backend, chunk)
    stand_for = np.ones(usual.sum()) if drawn.weights is None else drawn.weights[usual]
    own = weights[: len(far)]
    rest = max(rows.total_weight - own.sum(), 0) / stand_for.sum()
    chunk.weights = backend.upload(np.concatenate([own, stand_for * rest]))
    return OneChunk(backend, chunk, rows.memory_limit)


class _Columns:
    """A sample on the host, centred, with three measures of each column's unit."""

    def __init__(self, sample: OneChunk, kept: np.ndarray | None = None) -> None:
        backend, chunk = sample.backend, sample.chunk
        self.sample, self.values = sample, backend.download_rows(chunk)
        weights = host_weights(backend, chunk)
        self.weights = weights / weights.max() * (1 if kept is None else kept)
        columns = np.array(self.values[self.weights > 0].T, np.float64, order="C")
        shares = self.weights[self.weights > 0] / self.weights.sum()
        few = np.sort(columns[:, :: 1 + len(shares) // _SURVEY_ROWS], axis=1)
        low, self.center, high = few[:, few.shape[1] * np.array([1, 10, 19]) // 20].T
        ranges = np.ptp(columns, axis=1)
        columns -= np.einsum("jn,n->j", columns, shares)[:, None]
        spreads = np.sqrt(np.einsum("jn,jn,n->j", columns, columns, shares))
        # A few wild values must not shrink the rest of their column to a point.
        bulk = np.where(high > low, high - low, np.inf)
        units = np.minimum([spreads, ranges], [2 * bulk, 10 * bulk])
        self.spreads, self.ranges = np.where((ranges > 0) & (units > 0), units, 1)
        self.occupied = _occupied_lengths(few, self.ranges)

    def rescaled(self, units: np.ndarray | float) -> OneChunk:
        backend, limit = self.sample.backend, self.sample.memory_limit
        values = np.clip((self.values - self.center) / units, -1e15, 1e15)
        chunk = backend.load(values, self.sample.dtype, check=False)
        chunk.weights, chunk.cache_bytes = backend.upload(self.weights), limit // 16
        return OneChunk(backend, chunk, limit)


def _occupied_lengths(ordered: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    """How much of the line each sorted column fills: the exponential of its entropy, estimated
    from the steps between quantiles. Gaps between groups hardly count, so they stand out.
    """
    count = min(_QUANTILES, max(ordered.shape[1] // 4, 2))
    steps = np.diff(ordered[:, (2 * np.arange(count) + 1) * ordered.shape[1] // (2 * count)])
    counts = np.count_nonzero(steps, axis=1)
    logs = np.log(np.where(steps > 0, steps / otherwise[:, None], 1)).sum(axis=1)
    return otherwise * np.maximum(counts, 1) * np.exp(logs / np.maximum(counts, 1))


def _starts(
    sample: OneChunk,
    problem: Problem,
    method: str,
    given: Given,
    rng: np.random.Generator,
    count: int,
) -> Iterator[Mixture]:
    """Up to `count` starts, from different partitions.

    Columns are measured in turn by their standard deviation; by the length that they fill, which
    favours those with groups; and by their range, which does not blow up one that is nearly
    constant. A spherical model takes them as they are.
    """
    whole = _Columns(sample)
    spaces: dict[tuple[float, int], tuple[_Columns, np.ndarray | float, OneChunk]] = {}
    seen: set[tuple[float, bytes]] = set()
    for trial in range(count):
        if trial - len(seen) == _MOST_REPEATS:
            return
        trim = 0.0 if problem.log_volume is None else _TRIMS[trial % len(_TRIMS)]
        measure = 3 if problem.structure.spherical else trial % 3
        if (trim, measure) not in spaces:
            columns = _Columns(sample, _crowded(whole, problem.k, trim, rng)) if trim else whole
            units = (columns.spreads, columns.occupied, columns.ranges, 1.0)[measure]
            if measure in (1, 2):  # EM would blur away a split of what the floor covers
                units = np.maximum(units, _FLOORS_IN_A_UNIT * np.sqrt(problem.floor.absolute))
            spaces[trim, measure] = columns, units, columns.rescaled(units)
        columns, units, space = spaces[trim, measure]
        if given.means is None:
            labels, centers = _partition(space, problem.k, method, rng)
        else:
            centers = (given.means - columns.center) / units
            labels = _nearest(space, centers)
        first_rows = np.unique(labels, return_index=True, return_inverse=True)[1:]
        if (key := (trim, first_rows[0][first_rows[1]].tobytes())) not in seen:
            seen.add(key)
            model = _from_labels(columns, problem, labels, columns.center + centers * units, given)
            yield _with_background(model, problem, max(trim / 2, _FIRST_BACKGROUND))


def _crowded(columns: _Columns, k: int, trim: float, rng: np.random.Generator) -> np.ndarray:
    """All but the loneliest rows, by the distance to random ones, drawn twice to miss itself."""
    space = columns.rescaled(columns.spreads)
    count = min(8 * k + 32, space.n_weighted // 2)
    if count < 2 * k:
        return np.ones(space.n_rows, bool)
    halves = np.split(points_at(space, random_rows(space, 2 * count, rng)), 2)
    found = (space.backend.nearest(space.chunk, half, distances=True) for half in halves)
    lonely = np.maximum(*(space.backend.download(nearest.distances) for nearest in found))
    limit = np.quantile(lonely, 1 - trim, weights=columns.weights, method="inverted_cdf")
    kept = lonely <= limit
    return kept if np.count_nonzero(columns.weights[kept]) >= k else np.ones(space.n_rows, bool)


def _nearest(space: OneChunk, centers: np.ndarray) -> np.ndarray:
    return space.map(lambda backend, chunk: backend.nearest(chunk, centers, labels=True).labels)


def _partition(
    space: OneChunk, k: int, method: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Labels, and a point in or near each part."""
    if method.startswith("random"):
        centers = points_at(space, random_rows(space, k, rng))
    else:
        centers = points_at(space, plusplus(space.backend, space.chunk, k, rng))
    if method == "random":
        return (rng.permutation(space.n_rows) % k).astype(np.int32), centers
    if method == "kmeans":
        centers = lloyd(space, centers, max_iter=_LLOYD_STEPS, tol=1e-3).centers
    return _nearest(space, centers), centers


def _from_labels(
    columns: _Columns, problem: Problem, labels: np.ndarray, centers: np.ndarray, given: Given
) -> Mixture:
    """Each part's moments. A small part also gets a row's worth of the variance within all."""
    k, structure, floor, _ = problem
    backend, d = columns.sample.backend, centers.shape[1]
    chunk = backend.take(columns.sample.chunk, np.arange(len(labels)))
    chunk.weights = backend.upload(columns.weights)
    found = backend.moments(chunk, labels, centers, full=structure.full)
    weights, offsets, scatter = map(backend.download, found)
    steps = offsets / np.maximum(weights, MIN_WEIGHT)[:, None]
    within = np.maximum((diagonals(scatter) - steps * offsets).sum(axis=0), 0) / weights.sum()
    covariances = np.zeros(structure.shape(k, d))
    within += floor.absolute
    diagonals(covariances)[...] = within.mean() if structure.spherical else within
    pooled_scatter = scatter.sum(axis=0, keepdims=True) if structure.tied else found.scatter
    sums = Sums(np.nan, 0.0, centers, Moments(weights, found.offsets, pooled_scatter))
    row = weights.sum() / np.count_nonzero(columns.weights)
    few = weights < row * structure.fewest_rows(d)
    means = centers + steps
    model = Mixture(weights, means, covariances, covariances)
    model = maximize(backend, sums, model, structure, floor, past=row * few)
    if given.shapes is not None:
        model = Mixture(model.weights, means, *given.shapes)
    if given.means is not None:  # a given mean that no row is nearest to still takes part
        shares = np.maximum(weights, row)
        model = model._replace(weights=shares / shares.sum(), means=given.means)
    return model if given.weights is None else model._replace(weights=given.weights)


def _with_background(model: Mixture, problem: Problem, weight: float) -> Mixture:
    if problem.log_volume is None:
        return model
    weights = model.weights * (1 - weight)
    return model._replace(weights=weights, background=weight, log_volume=problem.log_volume)
