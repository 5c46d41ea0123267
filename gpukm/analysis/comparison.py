"""Scoring each k, and choosing one."""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gpukm.algorithms import criteria
from gpukm.algorithms.covariance import STRUCTURES
from gpukm.analysis.cases import Cases
from gpukm.analysis.methods import Partition
from gpukm.analysis.principal import principal_axes
from gpukm.analysis.samples import Sample
from gpukm.linalg import whiteners_of
from gpukm.protocols import Rows

Line = dict[str, Any]  # one row of the comparison

_BETTER = {"pseudo_f": 1, "ccc": 1, "silhouette": 1, "aicc": -1, "bic": -1}
_CLEAR_CCC = 3  # uniform noise can reach 2 by chance


class Scored(NamedTuple):
    partition: Partition
    line: Line
    means: np.ndarray  # (k, coordinates)


class Judge:
    """Scores partitions of the same rows."""

    def __init__(self, cases: Cases, rows: Rows, X: Any, sample: Sample) -> None:
        self.cases, self.rows, self.X, self.sample = cases, rows, X, sample
        self.axes = principal_axes(cases, rows)
        self.lines: list[Line] = []

    def score(self, partition: Partition, is_mixture: bool) -> Scored:
        k, model, labels = partition
        spread = criteria.measure_spread(self.rows, labels, partition.group_count)
        between, within, n = spread.between, spread.within, self.cases.n_observations
        filled = int(np.count_nonzero(spread.weights))
        line = {"k": k, "within_ss": within, "r_squared": criteria.r_squared(between, within)}
        if is_mixture:
            line |= self._likelihood(model, labels)
        else:
            line["pseudo_f"] = criteria.pseudo_f(between, within, n, filled)
            scales = np.sqrt(self.axes.squares / self.rows.total_weight)
            line["ccc"] = criteria.cubic_clustering(between, within, scales, n, filled)
        self.sample.add(labels, partition.group_count)
        self.lines.append(line)
        return Scored(partition, line, spread.means[:k])

    def add_silhouettes(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Complete every line. Gives the sample's silhouettes and labels at `k`."""
        found = self.sample.silhouettes(self.rows.backend)
        for line, values in zip(self.lines, found, strict=True):
            line["silhouette"] = float(values.mean()) if len(values) else math.nan
            line["silhouette_sampled"] = self.sample.is_drawn
        place = [line["k"] for line in self.lines].index(k)
        return found[place], self.sample.partitions[place].labels[: len(found[place])]

    def _likelihood(self, model: Any, labels: np.ndarray) -> Line:
        """In original units: scaling a column divides every density by its scale."""
        stretch = sum(math.log(column.scale) for column in self.cases.variables)
        n, weights = self.cases.n_observations, self.cases.weights
        data = {
            "X": self.X,
            "sample_weight": None if weights is None else weights * n / weights.sum(),
        }
        sizes = model.weights_ * n
        if weights is not None and n < len(weights):  # one heavy row can look like several
            sums, squares = (
                np.bincount(labels, w, len(sizes))[: len(sizes)] for w in (weights, weights**2)
            )
            sizes = np.minimum(sizes, sums**2 / np.where(squares > 0, squares, 1))
        model = _without_spikes(model, sizes)
        return {
            "log_likelihood": n * (model.score(**data) - stretch),
            "aicc": model.aicc(**data) + 2 * n * stretch,
            "bic": model.bic(**data) + 2 * n * stretch,
        }


def _without_spikes(model: Any, sizes: np.ndarray) -> Any:
    """A few rows fit some flat or narrow shape by chance, and would make any larger k win.

    Such components get the mean covariance, so they are worth only the rows that they set apart.
    """
    structure, (k, d) = STRUCTURES[model.covariance_type], model.means_.shape
    few = sizes < 2 * (d if structure.full else 1) + 1.5
    if structure.tied or not few.any():
        return model
    covariances = model.covariances_.reshape(structure.shape(k, d)).astype(np.float64)
    covariances[few] = np.average(covariances, axis=0, weights=model.weights_)
    whiteners, widened = whiteners_of(covariances, repair=True), copy.copy(model)
    factors = whiteners.mT if structure.full else whiteners
    widened.precisions_cholesky_ = factors.reshape(structure.public_shape(k, d))
    return widened


def is_better(line: Line, than: Line) -> bool:
    """Beyond rounding: a larger k that only adds an empty cluster is no better."""
    return merit(line) > merit(than) and not math.isclose(merit(line), merit(than))


def merit(line: Line) -> float:
    """How strongly the deciding criterion prefers this k."""
    if "bic" in line:
        return -line["bic"]
    if line["k"] == 1:
        return _CLEAR_CCC  # undefined there: one cluster wins unless another k is clearly good
    if math.isnan(line["ccc"]):  # all rows are on their centres: perfect, or one row a cluster
        return math.inf if line["pseudo_f"] == math.inf else -math.inf
    return line["ccc"]


def mark_picks(lines: list[Line], total: float) -> None:
    """Add `picked_by` to each line: the criteria whose best k it is, and the elbow."""
    picks = {
        name: max(scored, key=lambda line: sign * line[name])["k"]
        for name, sign in _BETTER.items()
        if len(lines) > 1
        if (scored := [line for line in lines if not math.isnan(line.get(name, math.nan))])
    }
    start = {1: total} if lines[0]["k"] == 2 else {}  # so that 2 can be the elbow
    picks["elbow"] = _elbow(start | {line["k"]: line["within_ss"] for line in lines})
    for line in lines:
        line["picked_by"] = ", ".join(name for name, k in picks.items() if k == line["k"])


def cautions(lines: list[Line], best: Line, single: Line | None) -> Iterable[str]:
    """What the reader should know about the choice. `single` scores a one-component mixture."""
    ks, scope = [line["k"] for line in lines], "" if len(lines) > 1 else f" at k = {best['k']}"
    if ks == [1]:
        return
    if single is not None and single["bic"] <= best["bic"]:
        yield f"The data shows no clusters{scope}: a single Gaussian has the better BIC."
    elif single is None and (best["k"] == 1 or merit(best) < _CLEAR_CCC):
        yield (
            f"The data shows no clear clusters{scope}: the CCC is below {_CLEAR_CCC}, so uniform "
            "noise would split about as well. Long tails and outliers also lower it."
        )
    can_grow = best["k"] == ks[-1] and best["within_ss"] > 0
    if len(ks) > 1 and (can_grow or best["k"] == ks[0] > 2):
        yield f"The best k, {best['k']}, is at the edge of the range. Try a wider one."


def _elbow(within: dict[int, float]) -> int | None:
    """The k furthest below the chord from the fewest clusters to the most."""
    ks, sums = np.array(list(within)), np.array(list(within.values()))
    gaps = np.interp(ks, ks[[0, -1]], sums[[0, -1]]) - sums
    return int(ks[gaps.argmax()]) if len(ks) > 2 and gaps[1:-1].max() > 0 else None
