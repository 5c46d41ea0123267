"""Stepwise EM: the parameters are a running average of what batches say."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukm.algorithms.covariance import Structure
from gpukm.algorithms.em import Run
from gpukm.algorithms.mixture import expect, log_likelihood, maximize, validate_mixture
from gpukm.algorithms.one_chunk import OneChunk
from gpukm.algorithms.sampling import batches
from gpukm.protocols import Rows
from gpukm.protocols.mixture import Floor, Mixture

_FIRST_MEMORY = 1.5  # batches
_MEMORY_GROWTH = 4
_STEPS_BETWEEN_CHECKS = 8
_POOR_START = 0.1  # log-likelihood per row, gained since
_LONGEST_WANDER = 600  # steps
_FORGETTING = 0.6  # in (0.5, 1], as the convergence of stochastic approximation requires


def default_batch_size(structure: Structure, k: int, d: int) -> int:
    return max(4096, 2 * k * structure.fewest_rows(d))


def remembered(seen: float, n_steps: int) -> float:
    """How much of the weight `seen` in `n_steps` batches of a stream stays in for the next."""
    return seen * (1 - (n_steps + 1) ** -_FORGETTING)


def update(
    batch: Rows, model: Mixture, structure: Structure, floor: Floor, past: float
) -> tuple[Mixture, float]:
    """Take in a batch, `model` counting as the weight `past`. Also gives the batch's score.

    A rare component remembers longer: a batch's few rows of it must not collapse it.
    """
    sums = expect(batch, model)
    row = batch.total_weight / batch.n_weighted
    least = 0 if structure.tied else structure.fewest_rows(batch.n_columns) * row
    lacking = np.maximum(least - sums.moments.weights, row) if past else 0
    past_weights = np.maximum(past * model.weights, lacking)
    new = maximize(batch.backend, sums, model, structure, floor, past_weights)
    share = batch.total_weight / (batch.total_weight + past)
    weights = model.weights + share * (new.weights - model.weights)
    background = model.background + share * (new.background - model.background)
    return new._replace(weights=weights, background=background), sums.log_likelihood


def online_em(
    rows: Rows,
    model: Mixture,
    structure: Structure,
    floor: Floor,
    rng: np.random.Generator,
    *,
    batch_size: int,
    max_steps: int,
    tol: float,
    on_step: Callable[[], Any],
) -> tuple[Run, float, int]:
    """Also gives the weight behind the model, and the number of steps.

    A short memory moves fast and a long one averages noise away, so the memory grows whenever the
    score of one fixed batch has stopped rising. Estimating m parameters from r rows costs m / 2r
    of log-likelihood per row; the run ends once that is below `tol`.
    """
    stream = (OneChunk(rows.backend, c, rows.memory_limit) for c in batches(rows, batch_size, rng))
    monitor = next(stream)
    scores = [log_likelihood(monitor, model)]
    n_parameters = structure.n_parameters(*model.means.shape)
    enough = min(n_parameters / (2 * tol), 2 * rows.n_weighted) / batch_size if tol else np.inf
    enough = max(enough, _FIRST_MEMORY * _MEMORY_GROWTH)
    # A poor start meets plateaus that the noise of one batch's score hides, and needs time on them.
    wandering_steps = min(rows.n_weighted / (2 * batch_size), _LONGEST_WANDER)
    memory, age, level = _FIRST_MEMORY, 1.0, 0  # `level` is the score at which memory last grew
    due, step, converged = _STEPS_BETWEEN_CHECKS, 0, False
    while step < max_steps and not converged:
        age, step = min(age + 1, memory), step + 1
        model, _ = update(next(stream), model, structure, floor, (age - 1) * monitor.total_weight)
        on_step()
        if step == due:
            scores.append(log_likelihood(monitor, model))
            wandering = scores[-1] - scores[0] > _POOR_START and step < wandering_steps
            if memory >= enough:
                converged = scores[-1] - scores[-2] < 2 * tol
            elif _has_stalled(scores[level:], tol) and (level or not wandering):
                memory, level = min(memory * _MEMORY_GROWTH, enough), len(scores) - 1
            due += max(_STEPS_BETWEEN_CHECKS, int(max(memory - age, memory / 2)))
    validate_mixture(rows.backend, model)
    return Run(model, scores, converged), age * monitor.total_weight, step


def _has_stalled(scores: list[float], tol: float) -> bool:
    """Compares the last two thirds of a climb, so a longer one gets more patience."""
    window = (len(scores) + 1) // 3
    return sum(scores[-window:]) - sum(scores[-2 * window : -window]) < window * tol / 2
