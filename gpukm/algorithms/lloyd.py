"""Lloyd's iterations: assign each row to its nearest centre, then move each centre to its mean."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpukm.algorithms.sampling import points_at, top_rows, weighted_sample
from gpukm.protocols import Array, Backend, Chunk, Rows
from gpukm.protocols.centers import Nearest

# One row changing cluster gains more than this share of the cost; rounding gains less.
SMALLEST_TOL = 1e-24
_DRAWS_PER_POINT = 4  # half of the draws go by weight, and may fall on a center


class Clustering(NamedTuple):
    centers: np.ndarray  # (k, d) float64, holding values of the rows' precision
    weights: np.ndarray  # (k,), of the rows nearest to each centre
    cost: float  # weighted sum of squared distances to these very centres
    n_iter: int
    backend_centers: Array = None  # the same centers, in the backend's memory
    labels: Any = None  # where `with_labels` asked for them and the rows are streamed


def lloyd(
    rows: Rows,
    centers: Array,
    *,
    max_iter: int = 300,
    tol: float = 1e-4,
    unit_length: bool = False,
    with_labels: bool = False,
    on_step: Callable[[], Any] = lambda: None,
) -> Clustering:
    """Iterate until moving the centres gains at most `tol / 4` of the cost.

    The cost is within clusters, so one far row cannot end the fit as it would if the scale were
    the total variance; the quarter makes a given `tol` as accurate as scikit-learn's on ordinary
    data. The cost never rises, so it is measured only at the start and when its last value
    says to stop.

    With `with_labels`, the last pass over streamed rows labels them too, which saves a pass.
    """
    backend = rows.backend
    share = max(tol / 4, SMALLEST_TOL)
    centers = backend.upload(centers)
    gain, cost, n_iter = np.inf, np.inf, 0
    is_blocked = True
    while True:
        may_stop = n_iter == max_iter or (n_iter > 0 and gain <= share * cost)
        if not (may_stop or is_blocked) and (chunk := rows.resident()) is not None:
            # Steps that neither stop nor relocate a center need no decision here.
            steps = backend.run_lloyd_steps(
                chunk, centers, max_iter - n_iter, share * cost, unit_length
            )
            is_blocked = steps.is_blocked
            if steps.step_count:
                centers, gain, n_iter = steps.centers, steps.gain, n_iter + steps.step_count
                for _ in range(steps.step_count):
                    on_step()
                continue
        is_blocked, labels = False, None
        if may_stop and with_labels and rows.is_streamed:
            labels, sums = label_rows(rows, centers, sums=True)
        else:
            sums = _assign(rows, centers, cost=may_stop or n_iter == 0)
        move = backend.move_centers(centers, sums, rows.dtype, unit_length=unit_length)
        if move.n_empty:
            refilled = refill_empty(rows, centers, sums, unit_length)
            if refilled is not None:
                centers, gain = refilled, np.inf
                continue
        if sums.cost is not None:
            cost = float(backend.download(sums.cost)[0])
        if may_stop and (n_iter == max_iter or gain <= share * cost):
            weights = backend.download(sums.weights)
            return Clustering(backend.download(centers), weights, cost, n_iter, centers, labels)
        centers, gain, n_iter = move.centers, move.gain, n_iter + 1
        on_step()


def refill_empty(rows: Rows, centers: Array, sums: Nearest, unit_length: bool) -> Array | None:
    """Put empty clusters' centres on the farthest rows; None if every row is on a centre."""
    backend = rows.backend
    empty = np.flatnonzero(backend.download(sums.weights) == 0)
    # Rescaling a centre to unit length moves it off its row by a rounding error.
    least = (8 * float(np.finfo(rows.dtype).eps)) ** 2 if unit_length else 0.0

    def compute_distances(backend: Backend, chunk: Chunk) -> Array:
        return backend.nearest(chunk, centers, distances=True).distances

    farthest = top_rows(rows, len(empty), compute_distances, least) if len(empty) else empty
    if not len(farthest):
        return None
    points = points_at(rows, farthest)
    if len(points) < len(empty):
        points = _add_drawn_points(rows, centers, points, len(empty), least)
    return backend.replace_centers(centers, empty[: len(points)], points)


def _add_drawn_points(
    rows: Rows, centers: Array, points: np.ndarray, count: int, min_distance: float
) -> np.ndarray:
    """Extend `points` to at most `count` distinct rows off the centers, drawn by their cost.

    Rows of few distinct values share their distances, so the farthest rows alone are too few.
    """
    drawn = weighted_sample(rows, _DRAWS_PER_POINT * count, np.random.default_rng(0), centers)
    chunk = rows.take(np.unique(drawn.rows))
    distances = rows.backend.download(
        rows.backend.nearest(chunk, centers, distances=True).distances
    )
    order = np.argsort(-distances, kind="stable")[: np.count_nonzero(distances > min_distance)]
    candidates = np.concatenate([points, rows.backend.download_rows(chunk)[order]])
    first_copies = np.unique(candidates, axis=0, return_index=True)[1]
    return candidates[np.sort(first_copies)[:count]]


def label_rows(rows: Rows, centers: Array, *, sums: bool = False) -> tuple[Any, Nearest]:
    """The labels for a fitted model and, with `sums`, the clusters' sums and cost."""

    def step(backend: Backend, chunk: Chunk) -> tuple[Array, Any]:
        found = backend.nearest(chunk, centers, labels=True, sums=sums, cost=sums)
        return found.labels, found._replace(labels=None) if sums else None

    return rows.map_reduce(step)


def _assign(rows: Rows, centers: Array, *, cost: bool) -> Nearest:
    return rows.reduce(lambda backend, chunk: backend.nearest(chunk, centers, sums=True, cost=cost))
