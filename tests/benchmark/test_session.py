import json
import subprocess
import sys
from pathlib import Path


def test_bench_session_saves_each_result_and_prints_a_summary(tmp_path):
    path = tmp_path / "results.jsonl"
    arguments = ["bench/test_kmeans.py", "-k", "small_fit and iris", "--rounds=1"]
    command = [sys.executable, "-m", "pytest", *arguments, f"--results={path}"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout
    [result] = map(json.loads, path.read_text().splitlines())
    assert (result["group"], result["target"]) == ("Small default fits", 0.5)
    assert result["measurement"]["fastest_peer"] == "scikit-learn, n_init=10"
    assert "geometric mean of 1 of 1" in process.stdout
