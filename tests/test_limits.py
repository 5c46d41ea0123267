import numpy as np
import pandas as pd
import pytest

from gpukm import GaussianMixture, KMeans, pairwise_distances, silhouette_score

TRAIN = np.arange(200.0).reshape(-1, 1)
ENDLESS = np.broadcast_to(0.0, (10**11, 1))


def test_output_too_large_for_memory_is_refused_with_its_size():
    with pytest.raises(MemoryError, match="x 5 float64 distances need 4 TB"):
        KMeans(5).fit(TRAIN).transform(ENDLESS)
    with pytest.raises(MemoryError, match=r"x 2 float64 probabilities need 1\.6 TB"):
        GaussianMixture(2, random_state=0).fit(TRAIN).predict_proba(ENDLESS)


def test_lazy_output_may_be_larger_than_memory():
    rows = pytest.importorskip("dask.array").zeros((10**9, 1), chunks=(10**7, 1))
    assert pairwise_distances(rows, TRAIN).shape == (10**9, 200)


def test_covariances_too_large_for_memory_are_refused():
    with pytest.raises(MemoryError, match=r"\(3, 1000000, 1000000\).*covariance_type='diag'"):
        GaussianMixture(3).fit(np.broadcast_to(0.0, (10, 10**6)))


def test_errors_for_a_text_file_and_for_missing_labels_name_the_cause(tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ValueError, match=r"use gpukm\.cluster"):
        KMeans(1).fit(tmp_path / "rows.csv")
    with pytest.raises(ValueError, match="missing"):
        silhouette_score(TRAIN[:4], pd.array([0, 1, 1, None], "Int64"))
