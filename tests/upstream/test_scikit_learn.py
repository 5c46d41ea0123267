import os
import re
import subprocess
import sys
from pathlib import Path

SUITES = [
    "sklearn.cluster.tests.test_k_means",
    "sklearn.cluster.tests.test_bisect_k_means",
    "sklearn.cluster.tests.test_hierarchical",
    "sklearn.mixture.tests.test_gaussian_mixture",
    "sklearn.metrics.cluster.tests.test_unsupervised",
]


def test_its_own_tests_pass_or_are_explained(tmp_path):
    """In another process, since the plugin rebinds scikit-learn's names."""
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    run = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            *options,
            "-p",
            "tests.upstream.plugin",
            "--pyargs",
            *SUITES,
        ],
        cwd=tmp_path,
        env=os.environ
        | {
            "SKLEARN_RUN_FLOAT32_TESTS": "1",
            "SKLEARN_SEED": "0",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        },
        capture_output=True,
        text=True,
    )
    print(run.stdout[-6000:], run.stderr[-2000:])
    assert run.returncode == 0
    assert "listed, but did not fail" not in run.stdout
    assert int(re.search(r"^ *(\d+) passed$", run.stdout, re.MULTILINE)[1]) > 200
