"""Scores, bisection and maps on streamed and distributed data."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpukm
from tests.data.test_fits import big  # noqa: F401
from tests.samples import clustered

X = clustered(3500, 4, 5, spread=2.0)
LABELS = (X[:, 0] > 0) + 2 * (X[:, 1] > 0)
OPTIONS = {"backend": "numpy", "memory_limit": X.nbytes * 2}


def test_scores_and_distances(big):  # noqa: F811
    given = big(X)
    for score, options in [
        (gpukm.silhouette_score, {"sample_size": 50, "random_state": 0}),
        (gpukm.calinski_harabasz_score, {}),
        (gpukm.davies_bouldin_score, {}),
        (gpukm.cubic_clustering_criterion, {}),
    ]:
        expected = score(X, LABELS, backend="numpy", **options)
        assert score(given, LABELS, **options, **OPTIONS) == pytest.approx(expected, rel=1e-10)
    found = gpukm.pairwise_distances(given, np.float32(X[:3]), "cosine", **OPTIONS)
    assert_allclose(found, gpukm.pairwise_distances(X, np.float32(X[:3]), "cosine"), atol=1e-14)


def test_bisection(big):  # noqa: F811
    given = big(X)
    model = gpukm.BisectingKMeans(4, max_iter=3, random_state=0, **OPTIONS).fit(given)
    labels = np.asarray(model.labels_)
    assert_array_equal(labels, model.predict(given))
    assert_allclose(model.cluster_centers_, [X[labels == j].mean(axis=0) for j in range(4)])
    assert model.inertia_ == pytest.approx(((X - model.cluster_centers_[labels]) ** 2).sum())


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_map(big):  # noqa: F811
    given = big(X)
    model = gpukm.SelfOrganizingMap((3, 3), max_iter=5, **OPTIONS).fit(given)
    labels, errors = (
        model.labels_,
        [model.quantization_error(given), model.topographic_error(given)],
    )
    model.set_params(memory_limit=None)
    assert errors == pytest.approx([model.quantization_error(X), model.topographic_error(X)])
    assert_array_equal(labels, model.predict(X))
    assert errors[0] == pytest.approx(model.fit(X).quantization_error(X), rel=0.1)
