"""Finding the rows of totals and means that people add above or below a table."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

_FEWEST_TERMS = 5
_LAST_ROWS = 3
_TOLERANCE = 1e-3  # a total may be rounded, or be that of values before they were
_DOMINANT_RATIO = 2.5  # to the largest term; a run of doublings stays below it
_DECISIVE_RATIO = 20  # to the largest term, for one column to suffice
_MIN_ODDS = 400
_TOTAL_LABEL = re.compile(
    r"\b((sub)?tota+l(s|e|es|t)?|sum(s|me|ma|a)?|somme|gesamt\w*|insgesamt|all|overall)\b"
    r"|\u5408\u8a08|\u5408\u8ba1|\u603b\u8ba1|\u0438\u0442\u043e\u0433\u043e",
    re.IGNORECASE,
)


@dataclass
class _Evidence:
    """That one row sums a stretch of the others."""

    odds: float = 1.0  # against the columns that do add up doing so by chance
    n_summing: int = 0
    n_others: int = 0  # such as a ratio, which no one adds
    max_ratio: float = 0.0  # of a sum to its largest term
    is_mean: bool = True

    def weigh(self, value: float, terms: np.ndarray, total: float, count: int) -> None:
        if not math.isclose(value, total, rel_tol=_TOLERANCE):
            self.n_others += 1
        elif value and np.count_nonzero(terms) >= _FEWEST_TERMS:
            self.n_summing += 1
            if value not in (50, 0.5):  # half of the whole equals the sum of the other shares
                self.odds *= abs(value) if value.is_integer() else 1 / _TOLERANCE
                self.max_ratio = max(self.max_ratio, abs(value) / float(np.abs(terms).max()))
        self.is_mean &= math.isclose(value * count, total, rel_tol=10 * _TOLERANCE)

    @property
    def is_total(self) -> bool:
        """Whether the numbers alone rule out a row of data."""
        if self.n_summing < 2:
            return self.max_ratio > _DECISIVE_RATIO
        return self.odds >= _MIN_ODDS and (not self.n_others or self.max_ratio > _DOMINANT_RATIO)


def find_summaries(
    columns: Iterable[np.ndarray], kept: np.ndarray, read_texts: Callable[[int], Iterable[str]]
) -> list[int]:
    """A first or nearly last row that totals the others, and any row of means beside it.

    `read_texts` returns a row's text cells. It is called only if the numbers are inconclusive.
    """
    rows = np.flatnonzero(kept)
    if len(rows) <= _FEWEST_TERMS:
        return []
    first, last = int(rows[0]), rows[-_LAST_ROWS:].tolist()
    trials = [(first + 1, len(kept), [first])]  # a stretch, and the rows that may sum it
    trials += [(0, end, last[place:]) for place, end in enumerate(last)]
    evidence: dict[tuple[int, int], _Evidence] = defaultdict(_Evidence)
    for values in columns:
        present = ~np.isnan(values)
        values, n_present = np.where(present, values, 0), int(present.sum())
        whole = float(values.sum(dtype=np.float64))
        for trial, (start, end, candidates) in enumerate(trials):
            total = whole - float(values[:start].sum(dtype=float) + values[end:].sum(dtype=float))
            count = n_present - int(present[:start].sum() + present[end:].sum())
            for row in filter(present.__getitem__, candidates):
                evidence[trial, row].weigh(float(values[row]), values[start:end], total, count)
    for trial, (_, _, candidates) in enumerate(trials):
        found = {row: evidence[trial, row] for row in candidates if (trial, row) in evidence}
        totals = {
            row
            for row, each in found.items()
            if each.is_total or (each.n_summing and any(map(_TOTAL_LABEL.search, read_texts(row))))
        }
        if totals:
            return [row for row, each in found.items() if row in totals or each.is_mean]
    return []
