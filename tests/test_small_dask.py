"""Small Dask collections are gathered. tests/data covers those that stay in their blocks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukm
from tests.samples import three_blobs

da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

X = three_blobs(300)[0]
WEIGHTS = np.arange(300.0) % 4


@pytest.mark.parametrize(
    "name", ["KMeans", "MiniBatchKMeans", "BisectingKMeans", "GaussianMixture"]
)
def test_a_fit_computes_each_block_once_and_equals_that_of_the_array(name):
    computed = []
    blocks = da.from_array(X, chunks=((100, 0, 200), 2))
    blocks = blocks.map_blocks(lambda block: computed.append(1) or block, meta=X[:0])
    models = [getattr(gpukm, name)(3, random_state=0, backend="numpy") for _ in range(2)]
    labels = models[0].fit_predict(blocks, sample_weight=da.from_array(WEIGHTS, 70))
    assert isinstance(getattr(models[0], "labels_", labels), da.Array)
    assert labels.chunks == ((100, 0, 200),)
    assert_array_equal(labels.compute(), models[1].fit_predict(X, sample_weight=WEIGHTS))
    assert len(computed) == 3


def test_bisecting_without_weights_gives_lazy_labels():
    assert gpukm.BisectingKMeans(3).fit(da.from_array(X, 100)).labels_.chunks == ((100,) * 3,)


def test_a_frame_keeps_its_names_and_takes_a_series_of_weights():
    frame = dd.from_pandas(pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "w": WEIGHTS}), 3)
    model = gpukm.KMeans(3, init=X[:3]).fit(frame[["a", "b"]], sample_weight=frame["w"])
    expected = gpukm.KMeans(3, init=X[:3]).fit(X, sample_weight=WEIGHTS)
    assert_allclose(model.cluster_centers_, expected.cluster_centers_)
    assert model.feature_names_in_.tolist() == ["a", "b"]


def test_a_masked_value_is_missing():
    masked = da.ma.masked_equal(da.from_array(X, 100), X[150, 1])
    with pytest.raises(ValueError, match=r"NaN .* row 150, column 1"):
        gpukm.KMeans(3).fit(masked)
