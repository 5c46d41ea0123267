"""Several k-means runs on the same loaded rows."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

from gpukm.algorithms.lloyd import Clustering, lloyd
from gpukm.protocols import Rows, pass_work

_MOST_STARTS = 16
_WORK_FOR_STARTS = 200_000
REAL_IMPROVEMENT = 1 - 1e-9  # rounding must not choose between two numberings of one partition


def cheap_starts(n_rows: int, n_columns: int, k: int) -> int:
    """How many starts fit in a few milliseconds. On small data one start often lands badly."""
    return min(max(int(_WORK_FOR_STARTS / pass_work(n_rows, n_columns, k)), 1), _MOST_STARTS)


def best_run(rows: Rows, starts: Iterable[np.ndarray], n_starts: int, **options: Any) -> Clustering:
    """The cheapest result of `lloyd`, with its `options`, from the first `n_starts` starts."""
    chosen = list(islice(starts, n_starts))
    del starts  # frees the summary that they came from
    runs = (lloyd(rows, start, **options) for start in chosen)
    best = next(runs)
    for run in runs:
        if run.cost < REAL_IMPROVEMENT * best.cost:
            best = run
    return best
