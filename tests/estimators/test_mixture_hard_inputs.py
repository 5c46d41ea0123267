import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning

from gpukm import GaussianMixture
from tests.samples import same_partition, three_blobs

pytestmark = pytest.mark.filterwarnings("error")
every_type = pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
B, LABELS = three_blobs()


@pytest.fixture
def mixture(host_backend_name):
    def make(k, kind="full", seed=0, **options):
        return GaussianMixture(
            k, covariance_type=kind, random_state=seed, backend=host_backend_name, **options
        )

    return make


def variances(model):
    full = model.covariance_type in ("full", "tied")
    return np.diagonal(model.covariances_, 0, -2, -1) if full else model.covariances_


@every_type
def test_large_float32_rows_keep_the_floor_as_their_variance(mixture, kind):
    X = np.array([[9999.0], [0.0]], np.float32)
    np.testing.assert_allclose(variances(mixture(2, kind, reg_covar=0.1).fit(X)), 0.1, rtol=1e-6)


@every_type
@pytest.mark.parametrize(
    ("shift", "unit", "dtype"),
    [(1.7e9, 1, "f8"), (1e5, 1, "f4"), (0, 1e-4, "f8"), (0, 1e-12, "f4"), (0, 1e100, "f8")],
)
def test_origin_and_unit_do_not_matter(mixture, kind, shift, unit, dtype):
    X = (B * unit + shift).astype(dtype)
    model = mixture(3, kind)
    assert same_partition(model.fit_predict(X), LABELS)
    np.testing.assert_allclose(variances(model) / unit**2, 1, atol=0.1)


@pytest.mark.parametrize("unit", [1e20, 1e-25])
def test_variances_beyond_float32_are_refused(mixture, unit):
    with pytest.raises(ValueError, match="float32 cannot hold its variance"):
        mixture(3).fit((B * unit).astype(np.float32))


@every_type
def test_tight_blobs_far_apart_keep_their_variances(mixture, kind):
    corners = np.random.default_rng(1).normal(size=(3, 6)) * 1e6
    X = corners[LABELS] + np.random.default_rng(0).normal(size=(3000, 6)) * 1e-3
    np.testing.assert_allclose(variances(mixture(3, kind).fit(X)), 1e-6, rtol=0.15)


@every_type
@pytest.mark.parametrize("reg_covar", ["auto", 1e-6])
@pytest.mark.parametrize("extra", ["sum", "constant"])
def test_dependent_and_constant_columns_fit(mixture, kind, extra, reg_covar):
    column = B.sum(axis=1) if extra == "sum" else np.full(len(B), 0.1)
    X = (100 * np.column_stack([B, column])).astype(np.float32)
    model = mixture(3, kind, reg_covar=reg_covar)
    assert same_partition(model.fit_predict(X), LABELS)
    assert np.isfinite(model.score(X))


@pytest.mark.parametrize("kind", ["full", "tied", "diag"])
@pytest.mark.parametrize("seed", range(3))
def test_a_loud_column_does_not_hide_the_groups(mixture, kind, seed):
    rng, groups = np.random.default_rng(seed), np.arange(1000) % 2
    X = np.column_stack([rng.normal(10 * groups), rng.normal(0, 1000, 1000)])
    assert same_partition(mixture(2, kind, seed).fit_predict(X), groups)


@every_type
@pytest.mark.parametrize("seed", range(3))
def test_columns_of_noise_do_not_hide_the_groups(kind, seed):
    X = np.random.default_rng(seed).normal(size=(1000, 20))
    groups = np.arange(1000) % 4
    X[:, 7] += 15 * groups
    model = GaussianMixture(4, covariance_type=kind, random_state=seed, backend="cpu")
    assert same_partition(model.fit_predict(X), groups)


@every_type
def test_one_wild_value_does_not_hide_the_groups(mixture, kind):
    groups = np.append(np.arange(600) % 3, 3)
    X = np.random.default_rng(0).normal(size=(601, 6)).astype(np.float32)
    X[:, 0] += np.array([0, 12, 24, 1e9])[groups]
    model = mixture(4, kind)
    assert same_partition(model.fit_predict(X), groups)
    np.testing.assert_allclose(np.median(variances(model)), 1, atol=0.2)


@pytest.mark.parametrize("kind", ["full", "tied"])
def test_rounding_noise_does_not_keep_a_singular_fit_going(mixture, kind):
    X = np.random.default_rng(0).normal(size=(30, 60)).astype(np.float32)
    assert mixture(3, kind).fit(X).n_iter_ < 100


@pytest.mark.parametrize("n", [500, 20_000])
def test_the_fit_is_the_same_in_any_column_units(n):
    X = np.random.default_rng(0).gamma(2, size=(n, 3))
    units = np.array([2.0**-20, 1, 2.0**30])
    plain, scaled = (
        GaussianMixture(3, tol=1e-3, random_state=0, backend="cpu").fit(Y) for Y in (X, X * units)
    )
    np.testing.assert_allclose(scaled.means_ / units, plain.means_, rtol=1e-6)


@every_type
def test_more_components_than_distinct_rows(mixture, kind):
    X = np.tile([[5.0, 7], [6, 9], [8, 8]], (20, 1))
    with pytest.warns(ConvergenceWarning, match="Only 3 of n_components=5"):
        model = mixture(5, kind).fit(X)
    assert (model.means_ >= X.min(axis=0) - 1e-9).all()
    assert (model.means_ <= X.max(axis=0) + 1e-9).all()
    assert same_partition(model.predict(X), np.arange(60) % 3)


def test_no_floor_and_no_spread_is_an_error(mixture):
    with pytest.raises(ValueError, match="ill-defined empirical covariance"):
        mixture(2, reg_covar=0).fit(np.repeat([[0.0, 1], [1, 0]], 5, axis=0))


@every_type
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_far_query_gets_finite_probabilities(mixture, kind, dtype):
    model = mixture(3, kind).fit(B.astype(dtype))
    query = np.array([[1e20, 0], [10, 0]], dtype)
    probabilities = model.predict_proba(query)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_array_equal(model.predict(query), probabilities.argmax(axis=1))
    assert model.score(query) == pytest.approx(-0.25e40, rel=0.1)


def test_a_query_beyond_float64_is_an_error(mixture):
    with pytest.raises(ValueError, match="so far from every component"):
        mixture(3).fit(B * 1e-30).predict_proba([[1e139, 0]])


@pytest.mark.parametrize("seed", range(3))
def test_slow_convergence_ends_near_the_optimum(seed):
    rng = np.random.default_rng(seed)
    X = np.concatenate([rng.normal(0, 1, 1400), rng.normal(1.5, 0.7, 600)])[:, None]
    model = GaussianMixture(2, random_state=0, backend="cpu").fit(X)
    reached = model.score(X)
    model.set_params(warm_start=True, tol=1e-13, max_iter=10_000).fit(X)
    assert len(X) * (model.score(X) - reached) < 0.05


@pytest.mark.parametrize("method", ["kmeans", "random_from_data"])
def test_a_collapsed_start_does_not_win(method):
    X = load_iris().data  # 29 of its rows share one petal width
    model = GaussianMixture(4, init_params=method, n_init=6, random_state=0).fit(X)
    assert np.linalg.eigvalsh(model.covariances_).min() > 1e-6


def test_a_start_far_from_the_data_moves_as_in_plain_em(mixture):
    start = {"weights_init": [0.5, 0.5], "precisions_init": [1, 1]}
    X = B[LABELS == 0].astype(np.float32)
    model = mixture(2, "spherical", means_init=[[0, 0], [10, 0]], max_iter=1, **start)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        model.fit(X)
    shares = np.exp(10 * X[:, 0].astype(float) - 50)
    np.testing.assert_allclose(model.means_[1], np.average(X, 0, shares), atol=1e-3)


def test_a_rare_far_cluster_gets_a_component():
    X = np.random.default_rng(0).normal(size=(200_000, 2))
    X[::2, 0] += 10
    X[1234:1254] += 100
    model = GaussianMixture(3, random_state=0, backend="cpu").fit(X)
    np.testing.assert_allclose(np.sort(model.weights_), [1e-4, 0.5, 0.5], rtol=0.01)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_dependent_column_does_not_add_components(mixture, dtype):
    X = np.c_[B, B.sum(axis=1)].astype(dtype)
    assert mixture(3).fit(X).bic(X) < mixture(7).fit(X).bic(X)


@pytest.mark.parametrize("has_total", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_far_row_does_not_raise_the_floor(mixture, dtype, has_total):
    X = np.vstack([B[:999], np.full(B.shape[1], 1e9)])
    X = np.c_[X, X.sum(axis=1)] if has_total else X
    model = mixture(4).fit(X.astype(dtype))
    assert model.reg_covar_.max() < (0.02 if has_total else 1e-8)
    assert same_partition(model.predict(X[:999].astype(dtype)), LABELS[:999])


@pytest.mark.parametrize("kind", ["full", "diag"])
def test_column_too_narrow_for_float32_counts_as_constant(mixture, kind):
    X = np.c_[B, np.random.default_rng(0).normal(0, 1e-30, len(B))].astype("f4")
    assert same_partition(mixture(3, kind).fit_predict(X), LABELS)


@pytest.mark.parametrize("unit", [1, 1e-5])
def test_floor_follows_the_unit_when_the_sample_is_constant(mixture, unit):
    X = np.zeros((50_000, 1))
    X[-5:, 0] = np.arange(5, 10) * unit
    assert sorted(np.bincount(mixture(2).fit_predict(X))) == [5, 49_995]


def test_rounding_floor_has_no_limit_on_distinct_values(mixture):
    X = np.random.default_rng(0).normal(0, 6, (1000, 1)).round()
    assert len(np.unique(X)) > 30
    assert mixture(2, reg_covar="rounding").fit(X).reg_covar_ == pytest.approx(0.25)


def test_rounding_floor_counts_weights_as_repeats(mixture):
    model = mixture(1, reg_covar="rounding")
    model.fit(np.arange(6.0)[:, None], sample_weight=np.full(6, 20))
    assert model.reg_covar_ == pytest.approx(0.25)


def test_warm_start_on_other_rows_converges(mixture):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=4000) + 3 * (np.arange(4000) % 2))[:, None]
    model = mixture(2, warm_start=True).fit(X)
    expected = model.score(X)
    assert model.fit(X + 1.5).score(X + 1.5) == pytest.approx(expected, abs=1e-4)


def test_sample_follows_assigned_covariances(mixture):
    model = mixture(1, "diag").fit(B)
    model.covariances_ = np.full_like(model.covariances_, 49)
    np.testing.assert_allclose(model.sample(4000)[0].std(axis=0), 7, rtol=0.05)


@pytest.mark.parametrize("name", ["weights_", "means_", "covariances_", "precisions_cholesky_"])
def test_fitted_attribute_of_another_shape_is_rejected(mixture, name):
    model = mixture(3).fit(B)
    setattr(model, name, getattr(model, name)[..., :-1])
    with pytest.raises(ValueError, match=name):
        model.predict(B)


@pytest.mark.parametrize("kind", ["full", "tied", "diag"])
@pytest.mark.parametrize("probability", [0.5, 0.2, 0.03])
def test_random_flag_does_not_decide_the_components(mixture, kind, probability):
    X = np.c_[B, np.random.default_rng(0).random(len(B)) < probability]
    assert same_partition(mixture(3, kind).fit_predict(X), LABELS)
