"""Gaussian mixture peers. Each returns the mean log-likelihood before its last M step."""

import os
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import sklearn
from sklearn.mixture import GaussianMixture

from gpukm.benchmark.records import Call, Contender

_START_NAMES = ("weights_init", "means_init", "precisions_init")
_WARM_UP_ROW_COUNT = 2000


def list_host_peers(X: np.ndarray, options: Mapping[str, Any]) -> list[Contender]:
    """Return peers on the CPU. `options` are parameters of `GaussianMixture`."""
    model = GaussianMixture(**options)
    return [Contender("scikit-learn", lambda: lambda: float(model.fit(X).lower_bound_))]


def list_torch_peers(X: Any, options: Mapping[str, Any]) -> list[Contender]:
    """Return peers that run on PyTorch tensors, on the device that holds X."""

    def convert_inputs() -> tuple[Any, dict[str, Any]]:
        torch = import_module("torch")
        rows = torch.from_dlpack(X)
        return rows, {name: torch.as_tensor(options[name]).to(rows) for name in _START_NAMES}

    def prepare_loop() -> Call:
        rows, start = convert_inputs()
        run_em = import_module("gpukm.benchmark.peers.torch_em").run_em
        return partial(run_em, rows, *start.values(), options["max_iter"], options["reg_covar"])

    def prepare_scikit_learn() -> Call:
        rows, start = convert_inputs()
        # A full fit can take seconds, so a one-component fit loads cuBLAS and cuSOLVER instead.
        warm_up_options = {"covariance_type": options["covariance_type"], "max_iter": 1}
        _fit_with_array_api(rows[:_WARM_UP_ROW_COUNT], warm_up_options)
        return partial(_fit_with_array_api, rows, {**options, **start})

    peers = [Contender("scikit-learn (array API)", prepare_scikit_learn, ["torch"])]
    if options["covariance_type"] in ("full", "diag"):
        peers.append(Contender("PyTorch loop", prepare_loop, ["torch"], needs_warm_up=True))
    return peers


def _fit_with_array_api(rows: Any, options: Mapping[str, Any]) -> float:
    # scikit-learn requires the variable, although this estimator passes no tensor to SciPy.
    with (
        patch.dict(os.environ, SCIPY_ARRAY_API="1"),
        sklearn.config_context(array_api_dispatch=True),
    ):
        return float(GaussianMixture(**options, init_params="random").fit(rows).lower_bound_)
