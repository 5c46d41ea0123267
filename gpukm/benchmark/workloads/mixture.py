"""The EM workload. X is a NumPy array or an array of `runtime.xp`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpukm.benchmark.datasets import sample_rows
from gpukm.benchmark.oracles import compute_log_densities
from gpukm.benchmark.peers.mixture import list_host_peers, list_torch_peers
from gpukm.benchmark.records import GPUKM, Verdict, Work, Workload
from gpukm.benchmark.runtime import Runtime
from gpukm.estimators.mixture import GaussianMixture
from gpukm.inputs import to_host

ITERATIONS = 10
_REG_COVAR = 1e-4  # Far above float32 rounding, so that all libraries follow one path.
_CHECKED_ROW_COUNT = 200
_DENSITY_TOLERANCE = 1e-3  # Relative and absolute, against the float64 oracle.
_LIKELIHOOD_TOLERANCE = 5e-3  # Relative and absolute, against a peer's own run.


def make_fixed_start_options(X: Any, k: int, covariance_type: str) -> dict[str, Any]:
    """Return the `GaussianMixture` parameters of `ITERATIONS` plain iterations from random rows."""
    precisions = 1 / to_host(X.var(axis=0))
    match covariance_type:
        case "full":
            precisions_init = np.tile(np.diag(precisions), (k, 1, 1))
        case "tied":
            precisions_init = np.diag(precisions)
        case "diag":
            precisions_init = np.tile(precisions, (k, 1))
        case _:
            precisions_init = np.full(k, precisions.mean())
    return {
        "n_components": k,
        "covariance_type": covariance_type,
        "tol": 0,
        "max_iter": ITERATIONS,
        "reg_covar": _REG_COVAR,
        "weights_init": np.full(k, 1 / k, X.dtype),
        "means_init": to_host(sample_rows(X, k)),
        "precisions_init": precisions_init,
    }


def make_em_workload(runtime: Runtime, X: Any, k: int, covariance_type: str) -> Workload:
    """Return `ITERATIONS` EM iterations from one start, on resident data."""
    rows = runtime.to_device(X)
    options = make_fixed_start_options(X, k, covariance_type)
    model = GaussianMixture(**options, backend=runtime.backend)

    def check(fitted: GaussianMixture, peer_likelihoods: Mapping[str, float]) -> Verdict:
        likelihood = float(fitted.lower_bound_)
        verdict = Verdict({"log_likelihood": {GPUKM: likelihood, **peer_likelihoods}})
        sample = to_host(sample_rows(X, min(len(X), _CHECKED_ROW_COUNT), seed=1))
        actual = fitted.score_samples(sample)
        expected = compute_log_densities(fitted, sample)
        verdict.require(
            np.allclose(actual, expected, _DENSITY_TOLERANCE, _DENSITY_TOLERANCE),
            f"log densities differ from float64 by up to {np.abs(actual - expected).max():.3g}",
        )
        agreements = [
            math.isclose(
                likelihood, value, rel_tol=_LIKELIHOOD_TOLERANCE, abs_tol=_LIKELIHOOD_TOLERANCE
            )
            for value in peer_likelihoods.values()
            if math.isfinite(value)
        ]
        problem = f"no peer reaches the same log-likelihood, {likelihood:.6g}"
        verdict.require(any(agreements) or not agreements, problem)
        return verdict

    def count_work(fitted: GaussianMixture) -> Work:
        # Per row and component, the E step and the M step each take one multiply-add per entry.
        n, d = X.shape
        entry_count = d * d if covariance_type == "full" else 2 * d
        return Work(fitted.n_iter_ * X.nbytes, fitted.n_iter_ * 4 * n * k * entry_count)

    list_peers = list_torch_peers if runtime.is_gpu else list_host_peers
    name = f"EM, {covariance_type}"
    return Workload(name, lambda: model.fit(rows), list_peers(rows, options), check, count_work)
