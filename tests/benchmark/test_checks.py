"""The answer checks accept right answers, and detect each kind of wrong one."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import silhouette_samples

from gpukm.benchmark import oracles
from gpukm.benchmark.datasets import make_blobs
from gpukm.benchmark.workloads import distances, kmeans, mixture

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = make_blobs(300, 5, 4, spread=2)


@pytest.mark.parametrize("offset", [0, 1e4])
def test_label_oracle_matches_direct_distances(monkeypatch, offset):
    monkeypatch.setattr(oracles, "_HOST_BLOCK_SIZE", 500)
    rows = X + np.float32(offset)
    squared_distances = cdist(rows, rows[:7], "sqeuclidean")
    labels = squared_distances.argmin(axis=1)
    corrupted = labels.copy()
    corrupted[[0, 150, 298, 299]] = (labels[0] + 1) % 7, (labels[150] + 1) % 7, -1, 7
    counts, inertia = oracles.check_labels(np, rows, rows[:7], {"a": labels, "b": corrupted})
    assert counts == {"a": 0, "b": 4}
    assert inertia == pytest.approx(squared_distances.min(axis=1).sum(), rel=1e-10)


def test_label_oracle_accepts_ties_and_rejects_float32_sized_errors():
    centers = np.float32([[0, 0], [2, 0], [9, 9]])
    rows = np.float32([[1, 5], [np.nextafter(np.float32(1), 2), 5]])
    labels = {"first": np.array([0, 0]), "second": np.array([1, 1])}
    assert oracles.check_labels(np, rows, centers, labels)[0] == {"first": 1, "second": 0}


def test_silhouette_oracle_matches_scikit_learn():
    labels = np.arange(len(X)) % 3
    labels[0] = 4  # Label 3 is unused, and label 4 has one row.
    actual = oracles.compute_silhouettes(np, X, labels, np.arange(20))
    np.testing.assert_allclose(actual, silhouette_samples(X.astype(float), labels)[:20], atol=1e-12)


def test_lloyd_check_detects_wrong_labels_inertia_and_centers(runtime):
    workload = kmeans.make_lloyd_workload(runtime, X, 4)
    model = workload.run()
    peer_answers = {"scikit-learn": model.cluster_centers_}
    assert workload.check(model, peer_answers).problems == []
    model.labels_ = np.concatenate([(model.labels_[:2] + 1) % 4, model.labels_[2:]])
    model.inertia_ *= 1.03
    inertia_problem, label_problem, ratio_problem = workload.check(model, peer_answers).problems
    assert inertia_problem.startswith("inertia_ is")
    assert label_problem == "2 labels are wrong"
    assert "1.0300 times that of scikit-learn" in ratio_problem


def test_lloyd_peer_runs_the_same_iterations_from_the_same_start(runtime):
    workload = kmeans.make_lloyd_workload(runtime, X, 9)
    peer_centers = workload.peers[0].prepare()()
    np.testing.assert_allclose(peer_centers, workload.run().cluster_centers_, atol=1e-5)


def test_default_fit_check_detects_a_high_inertia(runtime):
    workload = kmeans.make_default_fit_workload(runtime, X, 4, seeds=[0, 1])
    models = workload.run()
    assert workload.check(models, {"peer": [X[:4], np.full((4, 5), np.nan)]}).problems == []
    [problem] = workload.check(models, {"peer": [X[:200], X[:200]]}).problems
    assert "times that of peer" in problem


def test_predict_check_counts_wrong_labels_of_peers_without_failing(runtime):
    workload = kmeans.make_predict_workload(runtime, X, 4)
    labels = workload.run()
    corrupted = np.concatenate([(labels[:3] + 1) % 4, labels[3:]])
    verdict = workload.check(labels, {"peer": corrupted})
    assert (verdict.metrics, verdict.problems) == ({"wrong_labels": {"gpukm": 0, "peer": 3}}, [])
    assert workload.check(corrupted, {}).problems == ["3 labels are wrong"]


@pytest.mark.parametrize("covariance_type", ["full", "tied", "diag", "spherical"])
def test_em_check_detects_wrong_likelihoods_and_densities(runtime, covariance_type):
    workload = mixture.make_em_workload(runtime, X, 4, covariance_type)
    model = workload.run()
    peer_likelihood = workload.peers[0].prepare()()
    assert workload.check(model, {"peer": peer_likelihood}).problems == []
    [problem] = workload.check(model, {"peer": peer_likelihood + 0.1}).problems
    assert "log-likelihood" in problem
    score_samples = model.score_samples
    model.score_samples = lambda rows: score_samples(rows) + 0.1
    [problem] = workload.check(model, {}).problems
    assert "log densities differ" in problem


def test_distance_check_detects_a_small_error(runtime):
    workload = distances.make_distance_workload(runtime, X[:100], X[100:])
    matrix = workload.run()
    verdict = workload.check(matrix, {"peer": matrix + 0.5})
    assert verdict.problems == []
    assert verdict.metrics["max_error"]["peer"] == pytest.approx(0.5, rel=1e-4)
    assert len(workload.check(matrix * 1.0001, {}).problems) == 1


def test_silhouette_check_detects_a_wrong_score(runtime):
    workload = distances.make_silhouette_workload(runtime, X, 4)
    score = workload.run()
    assert workload.check(score, {"peer": score}).problems == []
    assert len(workload.check(score + 1e-4, {}).problems) == 1
    assert len(workload.check(score, {"peer": score + 1e-4}).problems) == 1
