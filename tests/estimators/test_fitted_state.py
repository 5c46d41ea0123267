"""Fitted attributes that users assign or files supply, and batches that change nothing."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import gpukm
from tests.samples import clustered

X = clustered(60, 4, 3)
MAKE_MODEL = {
    "KMeans": lambda: gpukm.KMeans(3, n_init=1),
    "MiniBatchKMeans": lambda: gpukm.MiniBatchKMeans(3),
    "BisectingKMeans": lambda: gpukm.BisectingKMeans(3),
    "SelfOrganizingMap": lambda: gpukm.SelfOrganizingMap((1, 3), max_iter=2),
}
CORRUPTIONS = {
    "narrow": lambda array: array[..., :-1],
    "wide": lambda array: np.tile(array, 2),
    "flat": np.ravel,
    "nan": lambda array: array * np.nan,
    "text": lambda array: array.astype(str),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", MAKE_MODEL)
def test_invalid_centers_raise_value_error(name, corruption):
    model = MAKE_MODEL[name]().fit(X)
    model.validate_fitted_state()
    model.cluster_centers_ = CORRUPTIONS[corruption](model.cluster_centers_)
    for method in (model.predict, model.transform, model.score):
        with pytest.raises(ValueError, match=f"{name}.cluster_centers_"):
            method(X)


@pytest.mark.parametrize("attribute", ["linkage_matrix_", "_split_centers"])
def test_an_invalid_bisecting_tree_raises_value_error(attribute):
    model = gpukm.BisectingKMeans(3).fit(X)
    setattr(model, attribute, getattr(model, attribute)[:, :, None])
    with pytest.raises(ValueError, match=attribute):
        model.predict(X)


def test_a_linkage_matrix_with_a_cycle_raises_value_error():
    model = gpukm.AgglomerativeClustering(3).fit(X)
    model.linkage_matrix_[0, 0] = len(X)
    with pytest.raises(ValueError, match="not a tree of 60 leaves"):
        model.cut(2)


@pytest.mark.parametrize("column_count", [1, 3])
def test_assigned_centers_hold_rows_to_their_width(column_count):
    model = gpukm.KMeans(2, backend="cpu")
    model.cluster_centers_ = [[0, 0], [10, 10]]
    assert model.predict([[9, 9]]).tolist() == [1]
    with pytest.raises(ValueError, match=f"X has {column_count} features"):
        model.predict(np.ones((5, column_count)))


def test_assigned_cosine_centers_are_compared_by_direction():
    model = gpukm.KMeans(2, metric="cosine")
    model.cluster_centers_ = np.array([[10.0, 0], [0, 1]])
    assert model.predict([[1.0, 0.1]]).tolist() == [0]


def test_partial_fit_continues_from_assigned_centers_and_keeps_their_count():
    model = gpukm.MiniBatchKMeans(2)
    model.cluster_centers_ = np.array([[0.0], [10]])
    assert model.partial_fit([[1.0], [9]]).cluster_centers_.ravel().tolist() == [1, 9]
    with pytest.raises(ValueError, match="n_clusters=5"):
        model.set_params(n_clusters=5).partial_fit([[1.0], [9]])


@pytest.mark.parametrize(("batch", "weights"), [(X[:0], None), (X[:5], np.zeros(5))])
def test_partial_fit_skips_a_batch_without_weight(batch, weights):
    model = gpukm.MiniBatchKMeans(3).partial_fit(X)
    expected = model.cluster_centers_.copy()
    assert_array_equal(model.partial_fit(batch, sample_weight=weights).cluster_centers_, expected)
    assert model.n_steps_ == 1


def test_a_data_frame_start_is_matched_by_column_name():
    table = pd.DataFrame(X, columns=list("abcd"))
    expected = gpukm.KMeans(3, init=X[:3], max_iter=1).fit(table).cluster_centers_
    for start in (table[list("dacb")][:3], pd.DataFrame(X[:3])):
        assert_array_equal(
            gpukm.KMeans(3, init=start, max_iter=1).fit(table).cluster_centers_, expected
        )
    with pytest.raises(ValueError, match="init has the columns"):
        gpukm.KMeans(3, init=table[:3].rename(columns={"a": "z"})).fit(table)


def test_an_oversized_map_is_refused_before_it_is_allocated():
    with pytest.raises(MemoryError, match="100,000,000 nodes"):
        gpukm.SelfOrganizingMap((10_000, 10_000), memory_limit="100MB").fit(X)
