"""The GPU peers, on host arrays. Those that compute with PyTorch need it installed."""

import sys
from unittest.mock import MagicMock

import pytest
from sklearn.metrics import silhouette_score

from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.peers import distances, kmeans_gpu, mixture
from gpukm.benchmark.workloads.distances import label_by_random_rows
from gpukm.benchmark.workloads.mixture import make_fixed_start_options

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = make_blobs(500, 6, 4)


@pytest.fixture
def flashlib(monkeypatch):
    for name in ("torch", "flashlib"):
        monkeypatch.setitem(sys.modules, name, MagicMock())
    return sys.modules["flashlib"]


def test_flashlib_default_fit_runs_20_iterations_from_its_own_start(flashlib):
    kmeans_gpu.list_default_fit_peers(X, 4, seeds=[0])[0].prepare()()
    assert flashlib.flash_kmeans.call_args.kwargs == {"max_iters": 20}


def test_flashlib_lloyd_gets_the_iteration_count_and_a_new_copy_of_the_start(flashlib):
    fit = kmeans_gpu.list_lloyd_peers(X, X[:4], 7)[0].prepare()
    fit()
    fit()
    clone = sys.modules["torch"].from_dlpack().to().clone
    assert clone.call_count == 2
    expected = {"max_iters": 7, "tol": 0.0, "init_centroids": clone.return_value}
    assert flashlib.flash_kmeans.call_args.kwargs == expected


def test_float16_flashlib_does_not_enter_the_ratio():
    peers = kmeans_gpu.list_lloyd_peers(X, X[:4], 7)
    assert [peer.name for peer in peers if not peer.is_comparable] == ["flashlib (float16)"]


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_torch_em_peers_match_scikit_learn(monkeypatch, covariance_type):
    pytest.importorskip("torch")
    monkeypatch.setattr("gpukm.benchmark.peers.torch_em._BLOCK_SIZE", 2000)
    options = make_fixed_start_options(X, 4, covariance_type)
    expected = mixture.list_host_peers(X, options)[0].prepare()()
    actual = [peer.prepare()() for peer in mixture.list_torch_peers(X, options)]
    assert actual == pytest.approx([expected, expected], rel=1e-5)


def test_torch_silhouette_matches_scikit_learn(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(distances, "_TORCH_BLOCK_SIZE", 100_000)
    labels = label_by_random_rows(X, 4)
    labels[0] = 4  # A cluster of one row has a silhouette of 0.
    actual = distances.list_gpu_silhouette_peers(X, labels)[0].prepare()()
    assert actual == pytest.approx(silhouette_score(X, labels), rel=1e-4)
