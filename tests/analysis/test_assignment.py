"""`assign` reproduces `labels` on the clustered rows."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.datasets import make_circles

import gpukm
from gpukm.analysis.methods import LINKAGES, METHODS
from tests.analysis.conftest import shops


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_assign_matches_labels_on_overlapping_clusters(method, dtype):
    X = np.random.default_rng(0).normal(size=(300, 4)).astype(dtype)
    X[7, 0] = np.nan
    result = gpukm.cluster(X, [4, 7], method=method)
    mismatch_count = (result.assign(X).cluster != result.labels).sum()
    if method in LINKAGES and not result.fit.assigns_by_row and mismatch_count:
        assert mismatch_count <= 0.05 * 299
        assert any(f"for {mismatch_count} of the 299" in note for note in result.notes)
    else:
        assert mismatch_count == 0


def test_single_linkage_assigns_new_rows_to_their_ring():
    X, ring = make_circles(600, factor=0.4, noise=0.02, random_state=0)
    result = gpukm.cluster(X[:400], 2, method="single")
    assert len(set(zip(result.assign(X).cluster, ring, strict=True))) == 2


@pytest.mark.parametrize("metric", ["cosine", "cityblock", "chebyshev"])
def test_linkage_assigns_by_its_metric(metric):
    X, new_rows = np.random.default_rng(0).normal(size=(2, 200, 4))
    result = gpukm.cluster(X, 6, method="complete", metric=metric, scale="none")
    expected = result.labels[cdist(new_rows, X, metric).argmin(axis=1)]
    assert result.assign(new_rows).cluster.tolist() == expected.tolist()


def test_cosine_kmeans_clusters_by_direction():
    rng = np.random.default_rng(0)
    X = (np.eye(2)[np.arange(60) % 2] + rng.random((60, 2)) / 10) * rng.lognormal(0, 2, (60, 1))
    result = gpukm.cluster(X, 2, metric="cosine", scale="none")
    assert result.labels.tolist() == result.assign(X).cluster.tolist() == [0, 1] * 30


@pytest.mark.parametrize("weights", [None, "weight"])
def test_mixture_outliers_get_no_cluster(tmp_path, weights):
    table, group = shops(300)
    table.loc[:1, ["sales", "margin"]] = [[9000, -0.6], [1500, 1.0]]
    if weights:
        table["weight"] = 1 + np.arange(300) % 7
    result = gpukm.cluster(table, 3, method="mixture", outlier_component=True, weights=weights)
    is_outlier = result.labels.isna()
    assert is_outlier[:2].all() and sum(result.sizes) == 300 - is_outlier.sum() >= 295
    assert result.labels[~is_outlier].tolist() == group[~is_outlier].tolist()
    gpukm.save(result, tmp_path / "m.gpukm")
    assigned = gpukm.load(tmp_path / "m.gpukm").assign(table)
    assert assigned.cluster.equals(result.labels)
    np.testing.assert_allclose(assigned.filter(like="probability").sum(axis=1), 1)
    assert result.write(table, tmp_path / "out.csv") == "cluster"


def test_result_never_overwrites_its_input(tmp_path):
    table = shops()[0]
    table.to_csv(path := tmp_path / "input.csv", index=False)
    result, content = gpukm.cluster(path, 3), path.read_bytes()
    for write in (
        result.report,
        lambda target: gpukm.save(result, target),
        lambda target: result.assign(table[:5], target),
    ):
        with pytest.raises(ValueError, match="would change the input"):
            write(path)
    assert path.read_bytes() == content


def test_assign_suggests_the_intended_option():
    with pytest.raises(ValueError, match="Did you mean `separator`"):
        gpukm.cluster(shops()[0], 3).assign("input.csv", sep=";")
