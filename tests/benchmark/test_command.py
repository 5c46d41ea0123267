import json
import sys

import numpy as np
import pytest

from gpukm.benchmark.workloads import distances
from gpukm.cli import main

WORKLOAD_NAMES = [
    "Lloyd",
    "Default KMeans.fit",
    "Default MiniBatchKMeans.fit",
    "Lloyd",
    "KMeans.predict",
    "EM, full",
    "EM, diag",
    "Pairwise distances, euclidean",
    "Silhouette",
]


@pytest.fixture
def run_bench(capsys):
    def run(*options):
        status = main(["bench", "--tiny", "--rounds=1", *options])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    "backend_name", ["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_json_holds_checked_measurements_of_each_method(run_bench, backend_name):
    status, output, errors = run_bench("--backend", backend_name, "--json")
    assert status == 0, errors
    [report] = json.loads(output, parse_constant=pytest.fail)["backends"]
    assert report["backend"] == backend_name
    assert report["ceilings"][0]["value"] > 0
    assert len(report["ceilings"]) == (3 if backend_name == "cuda" else 2)
    measurements = report["measurements"]
    assert [entry["workload"].partition(":")[0] for entry in measurements] == WORKLOAD_NAMES
    for entry in measurements:
        assert entry["verdict"]["problems"] == []
        assert min(entry["seconds"], entry["gb_per_second"], entry["tflop_per_second"]) > 0
        assert [peer for peer in entry["peers"] if peer["status"] == "failed"] == []
    prediction = measurements[WORKLOAD_NAMES.index("KMeans.predict")]
    timed_names = {peer["name"] for peer in prediction["peers"] if peer["status"] == "timed"}
    assert prediction["verdict"]["metrics"]["wrong_labels"].keys() == {"gpukm", *timed_names}


def test_text_names_unavailable_backends_and_missing_peers(run_bench, monkeypatch):
    for module in ("gpukm.backends.cuda", "gpukm.backends.cpu", "faiss"):
        monkeypatch.setitem(sys.modules, module, None)
    status, output, _ = run_bench()
    assert status == 0
    assert "== cuda backend: unavailable: The cuda backend cannot load" in output
    assert "== numpy backend on CPU" in output
    assert "  missing: faiss\n" in output
    for text in ("GB/s (", "TFLOP/s (", "float32 matrix product", "wrong labels 0"):
        assert text in output


def test_requested_backend_that_is_unavailable_is_an_error(run_bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpukm.backends.cuda", None)
    status, output, errors = run_bench("--backend=cuda", "--json")
    assert (status, output) == (1, "")
    assert "The cuda backend cannot load" in errors


def test_wrong_answer_is_reported_and_sets_the_exit_status(run_bench, monkeypatch):
    def return_zeros(X, Y, metric, backend):
        return np.zeros((len(X), len(Y)))

    monkeypatch.setattr(distances.metrics, "pairwise_distances", return_zeros)
    status, output, errors = run_bench("--backend=numpy")
    assert status == 1
    assert output.count("CHECK FAILED") == 1
    assert "Silhouette" in output.partition("CHECK FAILED")[2]
    assert "The answer check failed for Pairwise distances" in errors


@pytest.mark.parametrize("rounds", ["0", "-1", "1.5"])
def test_invalid_round_count_is_a_usage_error(run_bench, capsys, rounds):
    with pytest.raises(SystemExit, match="2"):
        run_bench(f"--rounds={rounds}")
    assert "expected a positive integer" in capsys.readouterr().err
