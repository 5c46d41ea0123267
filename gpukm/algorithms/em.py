"""Expectation maximisation over all rows, with momentum where it would crawl."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpukm.algorithms.covariance import Structure
from gpukm.algorithms.mixture import expect, expect_carefully, maximize, validate_mixture
from gpukm.linalg import diagonals
from gpukm.protocols import Backend, Rows
from gpukm.protocols.mixture import Floor, Mixture

_SLOWEST_RATE = 0.99  # of gains, from one window of iterations to the next
_STANDSTILL = 1e-3  # of the tolerance
_PLAIN_STEPS = 3
_JITTER_STEPS = 8
_STEADY = 0.25  # the largest relative change in a component's weight or width that is carried on
_SPIKE = 1e-3  # of the usual variance in the same direction
_MAX_GAIN_RATIO, _MIN_JUMP = 10, 1e-6


class Run(NamedTuple):
    model: Mixture  # its arrays may be in the backend's memory
    log_likelihoods: list[float]  # per unit of weight, before each M step
    converged: bool


def default_tolerance(rows: Rows, structure: Structure, k: int) -> float:
    """Tight where iterations cost nothing. Where they are dear, 1e-4, or a hundredth of the m / 2n
    that m parameters gain on n rows by chance alone.
    """
    n, d = rows.n_weighted, rows.n_columns
    loosest = max(1e-4, structure.n_parameters(k, d) / (200 * n))
    return min(max(1e-12 * n * structure.work(k, d), 1e-6), loosest)


def _remaining_gain(values: Sequence[float]) -> float:
    """The last window's gain and all later ones, if they shrink as they just did.

    The window grows with the run, so that a plateau does not pass for the top.
    """
    window = max(1, len(values) // 8)
    last = abs(values[-1] - values[-1 - window])
    before = abs(values[-1 - window] - values[-1 - 2 * window])
    return last / (1 - (last / before if last < _SLOWEST_RATE * before else _SLOWEST_RATE))


def _is_near_the_top(values: Sequence[float], tol: float) -> bool:
    if len(values) >= 2 and abs(values[-1] - values[-2]) < _STANDSTILL * tol:
        return len(values) < 16 or _remaining_gain(values) < 10 * tol
    return len(values) >= 4 and max(_remaining_gain(values), _remaining_gain(values[:-1])) < tol


def _is_continuation(earlier: Sequence[float], log_likelihood: float) -> bool:
    """Return False for a jump far beyond the earlier gains, which shows that the rows changed."""
    gains = np.abs(np.diff(earlier))
    jump = abs(log_likelihood - earlier[-1])
    return not len(gains) or bool(jump <= _MAX_GAIN_RATIO * gains.max() + _MIN_JUMP)


def _is_jittering(values: Sequence[float]) -> bool:
    """Rounding errors, which a nearly singular covariance magnifies, have replaced all progress."""
    if len(values) <= _JITTER_STEPS or max(values[-_JITTER_STEPS:]) > max(values[:-_JITTER_STEPS]):
        return False
    return bool((np.diff(values[-_JITTER_STEPS:]) > 0).sum() > 1)


def em(
    rows: Rows,
    model: Mixture,
    structure: Structure,
    floor: Floor,
    *,
    max_iter: int,
    tol: float,
    look_ahead: bool = True,
    earlier: Sequence[float] = (),
    on_step: Callable[[], Any] = lambda: None,
) -> Run:
    """Iterate until about `tol` of log-likelihood per row is left to gain or, without
    `look_ahead`, until an iteration gains less than that.

    Each M step's result is carried further along its last move, as in Nesterov's method; where
    that loses likelihood, the plain result takes its place. With `tol=0` every step is plain.
    `earlier` holds the last log-likelihoods of a run that this one continues.
    """
    backend = rows.backend
    values, trial = list(earlier), model
    streak, converged = -_PLAIN_STEPS, False
    while len(values) - len(earlier) < max_iter and not converged:
        sums = expect_carefully(rows, model) if trial is model else expect(rows, trial)
        if trial is not model and sums.log_likelihood < values[-1]:
            trial, streak = model, streak // 4
            continue
        is_first_step = len(values) == len(earlier)
        if earlier and is_first_step and not _is_continuation(earlier, sums.log_likelihood):
            values, earlier = [], ()
        values.append(sums.log_likelihood)
        previous, model = model, maximize(backend, sums, trial, structure, floor)
        if look_ahead:
            converged = _is_near_the_top(values, tol)
        elif len(values) > 1:  # one small gain under momentum may be an overshoot
            gains = np.diff(values[-2 if trial is previous else -3 :])
            converged = bool(abs(gains).max() < tol)
        converged, streak = converged or (tol > 0 and _is_jittering(values)), streak + 1
        trial = model
        if tol > 0 and streak > 0 and not converged:
            trial = backend.extrapolate_mixture(previous, model, streak / (streak + 2), _STEADY)
        on_step()
    validate_mixture(backend, model)
    return Run(model, values[len(earlier) :], bool(converged))


def merit(run: Run, structure: Structure, floor: Floor, backend: Backend, n_rows: int) -> float:
    """A run's log-likelihood, less what its collapsed components owe to being spikes.

    A component of few rows that is far narrower than the others in some direction is credited
    there with their width, so it is worth only the rows that it sets apart. And no component is
    credited with a density above 1 / resolution, which would give a value a probability above 1.
    """
    weights, d = run.model.weights, run.model.means.shape[1]
    log_precisions = 2 * np.log(diagonals(backend.download(run.model.whiteners)))
    spikes = np.zeros((len(weights), d))
    if floor.resolution is not None and not structure.spherical:
        spikes += np.maximum(log_precisions + 2 * np.log(floor.resolution) - np.log(2 * np.pi), 0)
    few = weights * n_rows < structure.fewest_rows(d)
    if few.any() and not structure.tied:
        order = log_precisions.argsort(axis=0)  # for weighted medians, at which np.quantile is slow
        middle = (weights[order].cumsum(axis=0) >= weights.sum() / 2).argmax(axis=0)
        columns = np.arange(len(middle))
        excess = log_precisions - log_precisions[order[middle, columns], columns]
        is_collapsed = few[:, None] & (excess > -np.log(_SPIKE))
        spikes = np.maximum(spikes, np.where(is_collapsed, excess + 1, 0))
    return run.log_likelihoods[-1] - float(weights @ spikes.sum(axis=1)) / 2
