"""Every command, and `gpukm.cluster` for every method, beside the script that it replaces."""

import json
import subprocess
import sys
from functools import cache, partial

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import gpukm
from bench import table_script
from bench.conftest import time_host_call
from bench.datasets import FLIGHT_COLUMNS, flights_table
from gpukm.analysis.methods import LINKAGES, METHODS

KS = [2, 3, 4, 5]
SIZES = [100, 10_000, 1_000_000]
FORMS = ["csv", "parquet"]
# Imports are nearly all of a small file's time, in either form.
FILES = pytest.mark.parametrize(
    ("n", "form"),
    [
        pytest.param(n, form, marks=[pytest.mark.slow] * (n < SIZES[-1] and form == "parquet"))
        for n in SIZES
        for form in FORMS
    ],
)


@pytest.fixture(scope="module")
def customers(tmp_path_factory):
    """The path of n rows in four groups: a name and six measurements, one of them with gaps."""
    folder = tmp_path_factory.mktemp("tables")

    @cache
    def make(n, form):
        rng = np.random.default_rng(0)
        X = 3 * rng.normal(size=(4, 6))[rng.integers(4, size=n)] + rng.normal(size=(n, 6))
        X[::50, 0] = np.nan
        table = pd.DataFrame((X * [1, 10, 100, 1, 10, 100]).round(3), columns=list("abcdef"))
        table.insert(0, "name", "customer " + table.index.astype(str))
        table_script.write(table, path := str(folder / f"{n}.{form}"))
        return path

    return make


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, check=True).stdout


def script(function, **arguments):
    return partial(python, table_script.__file__, function, json.dumps(arguments))


def command(*arguments):
    return partial(python, "-m", "gpukm", *arguments)


def as_good(ours, peers):
    """Over all k, since either side may land badly at one. Also takes a process's JSON."""
    found = [json.loads(it) if isinstance(it, bytes) else it for it in (ours, *peers.values())]
    mine, theirs = (pd.DataFrame(each["comparison"]).within_ss for each in found)
    ratios = mine / theirs
    assert ratios.mean() < 1.1
    return f"within SS {ratios.min():.2f} to {ratios.max():.2f} of the peer's"


def same_clusters(*paths):
    mine, theirs = (table_script.read(path, ["cluster"]).cluster.fillna(-1) for path in paths)
    assert adjusted_rand_score(mine, theirs) > 0.99


@pytest.mark.parametrize(
    ("method", "n", "form"),
    [
        # Reading a CSV file costs every method the same, so one of them times it by default.
        pytest.param(
            method, n, form, marks=[pytest.mark.slow] * (form == "csv" and method != "kmeans")
        )
        for method in METHODS
        for n in (SIZES[:2] if method in LINKAGES else SIZES)
        for form in FORMS
    ],
)
def test_cluster_function(race, customers, method, n, form):
    path = customers(n, form)
    race(
        "gpukm.cluster of a file, k from 2 to 5",
        lambda: gpukm.cluster(path, KS, method=method).to_dict(),
        # A fifth of our rows for the silhouettes, which would otherwise be all of the peer's time.
        {"script": lambda: table_script.cluster(path, KS, method, sample=2000)},
        as_good,
        target=1,
    )


@FILES
def test_cluster_command(race, customers, tmp_path, n, form):
    path, ours, theirs = customers(n, form), f"{tmp_path}/ours.{form}", f"{tmp_path}/theirs.{form}"
    race(
        "gpukm cluster --k 2:5 --out --model, whole process",
        command("cluster", path, "--k=2:5", "--json", "--out", ours, "--model", tmp_path / "a"),
        {"script": script("cluster", path=path, ks=KS, out=theirs, model=f"{tmp_path}/b")},
        as_good,
        target=1,
    )


@FILES
def test_assign_command(race, customers, tmp_path, n, form):
    path, ours, theirs = customers(n, form), f"{tmp_path}/ours.{form}", f"{tmp_path}/theirs.{form}"
    gpukm.save(gpukm.cluster(customers(10_000, form), 4), tmp_path / "a")
    table_script.cluster(customers(10_000, form), [4], model=tmp_path / "b")
    race(
        "gpukm assign, whole process",
        command("assign", tmp_path / "a", path, "--out", ours),
        {"script": script("assign", model=f"{tmp_path}/b", path=path, out=theirs)},
        lambda *_: same_clusters(ours, theirs),
        target=1,
    )


def test_report_command(race, customers, tmp_path):
    path = customers(10_000, "csv")
    race(
        "Other commands, whole process",
        command("cluster", path, "--k=2:5", "--json", "--report", tmp_path / "ours.html"),
        {"script": script("cluster", path=path, ks=KS, plot=f"{tmp_path}/theirs.svg")},
        as_good,
        target=1,
    )


def test_info_command(race):
    def check(ours, _):
        assert b"numpy         available" in ours

    peer = partial(python, "-c", "import sklearn; sklearn.show_versions()")
    race("Other commands, whole process", command("info"), {"show_versions": peer}, check, target=1)


@pytest.mark.parametrize("name", ["--help", "demo"])
def test_commands_without_a_peer(report, name):
    report("Commands without a peer", f"gpukm {name}: {time_host_call(command(name)):.2f} s")


def test_flights_from_csv(race, backend, tmp_path):
    flights_table().to_csv(path := f"{tmp_path}/flights.csv", index=False, na_rep="NA")
    columns, ks = list(FLIGHT_COLUMNS), list(range(2, 11))

    def check(ours, peers):
        ours, theirs = (json.loads(text)["comparison"] for text in (ours, *peers.values()))
        assert ours[0]["silhouette"] == pytest.approx(theirs[0]["silhouette"], abs=0.01)
        for name in ("within_ss", "r_squared", "pseudo_f", "ccc"):
            assert ours[0][name] == pytest.approx(theirs[0][name], rel=0.01)
        ratios = [a["within_ss"] / b["within_ss"] for a, b in zip(ours, theirs, strict=True)]
        assert sum(ratios) / len(ratios) < 1.02
        return f"within SS {min(ratios):.3f} to {max(ratios):.3f} of the peer's"

    options = ["--k=2:10", "--columns", ",".join(columns), "--backend", backend, "--json"]
    race(
        "Flights from CSV, k from 2 to 10, whole process",
        command("cluster", path, *options),
        {"script": script("cluster", path=path, ks=ks, columns=columns)},
        check,
        target=5,
    )
