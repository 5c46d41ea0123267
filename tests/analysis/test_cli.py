import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn.datasets

import gpukm
from gpukm.analysis.atomic import replacing
from gpukm.cli import main
from tests.analysis.conftest import shops


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shops()[0].to_csv("shops.csv", index=False)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def python(code):
    root = Path(gpukm.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=root)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def test_cluster_then_assign(run):
    status, out, err = run("cluster shops.csv --k 1:4 --out a.csv --model m.gpukm --json")
    assert (status, err) == (0, "")
    found = json.loads(out, parse_constant=pytest.fail)
    assert (found["k"], found["columns"], found["sizes"]) == (3, ["sales", "margin"], [30, 20, 10])
    assert [line["k"] for line in found["comparison"]] == [1, 2, 3, 4]
    assert found["comparison"][0]["ccc"] is None
    assert run("assign m.gpukm shops.csv --out b.parquet")[:2] == (
        0,
        "Wrote 60 rows to b.parquet.\n",
    )
    labels = [pd.read_csv("a.csv").cluster, pd.read_parquet("b.parquet").cluster]
    assert labels[0].tolist() == labels[1].tolist() == shops()[1].tolist()


def test_options_reach_the_fit(run):
    line = "--columns sales --ordinal kind=kiosk,street,mall --scale minmax --seed 4 --model m"
    status, out, _ = run(f"cluster shops.csv --method som --set grid=[1,3] {line}")
    assert status == 0
    assert "Columns, scaled from 0 to 1: sales, kind (ordinal)" in out
    result = gpukm.load("m")
    assert (result.fit.estimator.grid, result.fit.estimator.random_state) == ([1, 3], 4)
    assert result.profile().kind_mean.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("cluster absent.csv", "no file absent.csv"),
        ("cluster shops.csv --k 8:2", "expected 3, 2:8 or 4,8,16"),
        ("cluster shops.csv --k 0", "--k must be a positive int"),
        ("cluster shops.csv --decimal , --out a.csv", "as in --decimal , or --thousands ,"),
        ("cluster shops.csv --out ./shops.csv", "would change the input"),
        ("cluster shops.csv --model linked.csv", "would change the input"),
        ("cluster shops.csv --report shops.csv", "would change the input"),
        ("cluster shops.csv --out a.csv --model a.csv", "must be different files"),
        ("cluster shops.csv --out a.csv --report no/r.html", "folder does not exist"),
        ("cluster shops.csv --out a.json", "must end in .csv"),
        ("cluster shops.csv --model .", "not a regular file"),
        ("assign shops.csv shops.csv --out a.csv", "is not a gpukm file"),
        ("cluster shops.csv --n-clusters 3", "Did you mean --k?"),
        ("cluster shops.csv --set random_state=3", "Did you mean --seed?"),
        ("cluster shops.csv --include-rows yes", "only with --model"),
        ("", "required"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, line, message):
    os.link("shops.csv", "linked.csv")
    before = Path("shops.csv").read_bytes()
    status, out, err = run(line)
    assert status != 0 and out == ""
    assert message in err and err.count("\n") == 1
    assert sorted(os.listdir()) == ["linked.csv", "shops.csv"]
    assert Path("shops.csv").read_bytes() == before


@pytest.mark.parametrize("command", ["cluster a.csv --k 3", "assign m a.csv"])
def test_formulas_are_escaped_unless_told_otherwise(run, command):
    shops()[0].assign(name="=1+1").to_csv("a.csv", index=False)
    run("cluster a.csv --k 3 --model m")
    assert "--escape no" in run(f"{command} --out b.csv")[2]
    assert run(f"{command} --out c.csv --escape no")[2] == ""
    assert [pd.read_csv(name).name[0] for name in ("b.csv", "c.csv")] == ["'=1+1", "=1+1"]


@pytest.mark.parametrize("failing_step", ["render", "rename"])
def test_failed_command_replaces_no_output(run, monkeypatch, failing_step):
    replace_path = Path.replace

    def write_report(result, path):
        with replacing(path):
            if failing_step == "render":
                raise OSError("disk full")

    def replace_all_but_report(source, target):
        if target.name == "r.html":
            raise OSError("disk full")
        return replace_path(source, target)

    monkeypatch.setattr("gpukm.analysis.result.Result.report", write_report)
    monkeypatch.setattr(Path, "replace", replace_all_but_report)
    Path("a.csv").write_text("old")
    status, _, error = run("cluster shops.csv --k 3 --out a.csv --model m --report r.html")
    assert (status, error) == (1, "gpukm: error: disk full\n")
    assert sorted(os.listdir()) == ["a.csv", "shops.csv"]
    assert Path("a.csv").read_text() == "old"


def test_assign_by_nearest_row_requires_include_rows(run):
    X, _ = sklearn.datasets.make_circles(200, factor=0.4, noise=0.02, random_state=0)
    pd.DataFrame(X, columns=["a", "b"]).to_csv("rings.csv", index=False)
    command = "cluster rings.csv --k 2 --method single --model m --out a.csv"
    run(command)
    assert "--include-rows yes" in run("assign m rings.csv --out b.csv")[2]
    run(f"{command} --include-rows yes")
    assert run("assign m rings.csv --out b.csv")[0] == 0
    assert pd.read_csv("b.csv").cluster.equals(pd.read_csv("a.csv").cluster)
    assert sorted(os.listdir()) == ["a.csv", "b.csv", "m", "rings.csv", "shops.csv"]


def test_terminal_controls_in_names_are_not_obeyed(run):
    shops()[0].rename(columns={"sales": "\x1b[2Jsales"}).to_csv("shops.csv", index=False)
    out = run("cluster shops.csv --k 3")[1]
    assert "\x1b" not in out and r"\x1b[2Jsales" in out


def test_progress_shows_on_a_terminal_only(run, monkeypatch):
    monkeypatch.setattr("gpukm.analysis.tables.base._QUIET_SECONDS", 0)
    assert run("cluster shops.csv --k 3")[2] == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = run("cluster shops.csv --k 3")[2]
    assert "Reading" in err and "Clustering" in err


def test_info_says_why_a_backend_is_unavailable(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "gpukm.backends.cpu", None)
    status, out, _ = run("info")
    assert status == 0 and gpukm.__version__ in out and np.__version__ in out
    assert "cpu           unavailable: The cpu backend cannot load" in out
    assert "numpy         available" in out


def test_demo_runs_three_estimators(run, monkeypatch):
    photographs = sklearn.datasets.load_sample_images()
    photographs.images = [image[::40, ::40] for image in photographs.images]
    monkeypatch.setattr(sklearn.datasets, "load_sample_images", lambda: photographs)
    status, out, _ = run("demo --backend numpy")
    lines = [line.split()[:2] for line in out.splitlines()[-3:]]
    assert status == 0 and "352 pixels" in out
    assert lines == [[name, "numpy"] for name in ("KMeans", "MiniBatchKMeans", "GaussianMixture")]


def test_help_imports_nothing_heavy():
    out = python(
        "import atexit, runpy, sys\n"
        "atexit.register(lambda: print('numpy' in sys.modules))\n"
        "sys.argv = ['gpukm', 'cluster', '--help']\n"
        "runpy.run_module('gpukm', run_name='__main__')"
    )
    assert "--columns" in out and out.endswith("False\n")


def test_saving_and_info_work_without_the_tables_extra(tmp_path):
    out = python(
        "import sys, numpy, gpukm.analysis, gpukm.cli\n"
        "sys.modules.update(dict.fromkeys([*gpukm.analysis._EXTRA, 'cupy', 'numba']))\n"
        f"path = {str(tmp_path / 'm')!r}\n"
        "gpukm.save(gpukm.KMeans(1).fit(numpy.array([[1], [3]])), path)\n"
        "print(gpukm.load(path).cluster_centers_, gpukm.cli.main(['info']))\n"
        "gpukm.cli.main(['cluster', 'a.csv'])"
    )
    assert "[[2.]] 0" in out and "Install gpukm with its [tables] extra" in out
