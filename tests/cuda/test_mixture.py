"""The EM step on CUDA: batches, strategies, memory, traffic and waits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning

from gpukm import GaussianMixture, MiniBatchGaussianMixture
from gpukm.algorithms.covariance import STRUCTURES as STRUCTURE_TYPES
from gpukm.algorithms.covariance import fixed_floor
from gpukm.algorithms.em import em
from gpukm.algorithms.one_chunk import OneChunk
from gpukm.backends.cuda import CudaBackend
from gpukm.protocols.mixture import Gaussians, Mixture
from tests.cuda.tracing import H100, TracingBackend
from tests.emulator import emulated_backend, emulated_device
from tests.primitives.test_mixture import STRUCTURES, assert_moments, assert_step, make_case, oracle
from tests.samples import clustered, load_chunk, unit_precisions

every_structure = pytest.mark.parametrize("structure", STRUCTURES)


@pytest.fixture
def cuda_name(backend, monkeypatch):
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    return "cuda"


def count_step(X, gaussians, requests=False):
    """Return the counters of one step with moments on the emulator, and the chunk."""
    backend = emulated_backend()
    chunk = load_chunk(backend, X)
    backend.mixture_step(load_chunk(backend, X[:1]), gaussians, moments=True)  # First-use checks.
    with backend.device.counting(requests) as counters:
        backend.mixture_step(chunk, gaussians, moments=True)
    return counters, chunk


@pytest.mark.toolchain
@pytest.mark.parametrize(("d", "k", "dtype"), [(3, 16, "f4"), (8, 8, "f8"), (16, 32, "f4")])
def test_narrow_diagonal_step_reads_rows_once(d, k, dtype):
    X, gaussians = make_case(512, d, k, "diag", np.dtype(dtype))
    counters, chunk = count_step(X, gaussians)
    assert len(counters.launches) == 3
    assert counters.bytes_read(chunk.data) == X.nbytes


@pytest.mark.toolchain
def test_listed_scoring_has_no_bank_conflicts():
    counters, _ = count_step(*make_case(64, 32, 2, "full", np.float32), requests=True)
    assert counters.total("shared_requests", "score_listed_full") > 0
    assert counters.total("bank_conflicts", "score_listed_full") == 0


@pytest.mark.toolchain
def test_traffic_of_the_sums_is_at_most_twice_the_rows():
    X, gaussians = make_case(4096, 64, 16, "full", np.float32)
    gaussians = gaussians._replace(log_cutoffs=np.full(16, -19.0))
    backend = emulated_backend()
    chunk, labels = load_chunk(backend, X), oracle(X, gaussians)[2].argmax(axis=1)
    backend.mixture_step(load_chunk(backend, X[:1]), gaussians, moments=True)
    with backend.device.counting() as counters:
        moments = backend.mixture_step(chunk, gaussians, moments=True).moments
    assert_allclose(moments.weights, np.bincount(labels, minlength=16), atol=20)
    # Each record's value is written once per flush, and read once: by the next flush or at the end.
    sum_launches = [one for one in counters.launches if one.name == "add_records"]
    record_bytes = sum(max(launch.bytes_read.values()) for launch in sum_launches)
    accumulation = next(one for one in counters.launches if one.name == "accumulate_outer_products")
    record_address = max(sum_launches[0].bytes_read, key=sum_launches[0].bytes_read.get)
    assert 0 < 2 * (record_bytes + accumulation.bytes_read[record_address]) <= 2 * X.nbytes


@pytest.mark.toolchain
@every_structure
def test_block_accumulates_several_flushes_and_stages(structure):
    assert_step(emulated_backend(), *make_case(3073, 5, 2, structure, np.float64))


@pytest.mark.parametrize(("d", "dtype"), [(70, "f8"), (131, "f4")])
def test_outer_products_of_several_panels_and_flushes_match_the_definition(backend, d, dtype):
    X, gaussians = make_case(530, d, 1, "full", np.dtype(dtype))
    chunk = load_chunk(backend, X)
    chunk.scratch_bytes = 1 << 20  # One work item.
    moments = backend.mixture_step(chunk, gaussians, moments=True).moments
    differences = X.astype("f8")[:, None] - gaussians.means
    tolerance = 1e-5 if dtype == "f4" else 1e-12
    assert_moments(backend, moments, differences, np.ones((len(X), 1)), True, tolerance)


@every_structure
@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-4), ("f8", 1e-11)])
@pytest.mark.parametrize(("d", "scratch_bytes"), [(33, 0), (3, 20_000)])
def test_step_in_several_batches_matches_the_definition(
    backend, structure, dtype, tolerance, d, scratch_bytes
):
    X, gaussians = make_case(270 if d == 3 else 70, d, 3, structure, np.dtype(dtype), 1, -1.5 * d)
    weights = np.random.default_rng(0).integers(3, size=len(X)) * 1e60
    chunk = load_chunk(backend, X, weights)
    chunk.scratch_bytes = scratch_bytes // 4
    actual = backend.mixture_step(chunk, gaussians, moments=True, per_row="log_densities")
    differences, log_densities, shares = oracle(X, gaussians)
    shares *= weights[:, None]
    assert_allclose(backend.download(actual.per_row), log_densities, tolerance)
    assert_allclose(actual.totals, [log_densities @ weights, shares[:, 3].sum()], tolerance)
    full, tied = gaussians.is_full, gaussians.is_tied
    assert_moments(backend, actual.moments, differences, shares[:, :3], full, tolerance, tied)


@pytest.mark.parametrize(("structure", "d", "n"), [("diag", 6, 600), ("full", 20, 70)])
def test_step_in_shortest_launches_matches_the_definition(backend, monkeypatch, structure, d, n):
    X, gaussians = make_case(n, d, 3, structure, np.float32)
    backend.mixture_step(load_chunk(backend, X[:1]), gaussians, moments=True)  # First-use checks.
    monkeypatch.setattr("gpukm.backends.cuda.buffers.Limits.get_launch_flops", lambda *_: 1)
    assert_step(backend, X, gaussians)


@pytest.mark.parametrize("spread", [1, 1e5])
def test_tied_step_is_accurate_however_far_apart_the_means_are(backend, spread):
    """Two components overlap, and the others may be too far away to whiten about one origin."""
    X, gaussians = make_case(100, 20, 4, "tied", np.float32, spread)
    gaussians.means[1] = np.float32(gaussians.means[0] + 0.3)
    chunk = load_chunk(backend, X[np.linalg.norm(X - X[0], axis=1) < 20])
    step = backend.mixture_step(chunk, gaussians, moments=True, per_row="probabilities")
    differences, _, probabilities = oracle(backend.download_rows(chunk), gaussians)
    assert ((probabilities > 0.1) & (probabilities < 0.9)).any()
    assert_allclose(backend.download(step.per_row), probabilities, atol=1e-5)
    assert_moments(backend, step.moments, differences, probabilities, True, 1e-5, tied=True)


@pytest.mark.toolchain
def test_tied_step_of_overlapping_components_multiplies_by_row_not_by_pair():
    counters, _ = count_step(*make_case(64, 20, 20, "tied", np.float32, spread=0.1))
    names = [launch.name for launch in counters.launches]
    assert names.count("whiten_rows") == names.count("compute_residuals") == 1
    assert "score_listed_full" not in names


def test_labeled_moments_cross_list_segments(backend):
    n, rng = 8192 + 300, np.random.default_rng(0)
    X = rng.normal(size=(n, 1))
    labels = np.minimum(rng.geometric(0.6, n) - 1, 4).astype(np.int32)
    moments = backend.moments(load_chunk(backend, X), labels, np.zeros((6, 1)))
    assert_moments(backend, moments, X[:, None].repeat(6, 1), np.eye(6)[labels], False, 1e-12)


@every_structure
def test_step_is_bitwise_repeatable(backend, structure):
    X, gaussians = make_case(150, 20, 18, structure, np.float32, spread=0.5)
    chunk = load_chunk(backend, X)
    first, second = (backend.mixture_step(chunk, gaussians, moments=True) for _ in range(2))
    assert_array_equal(first.totals, second.totals)
    for left, right in zip(first.moments, second.moments, strict=True):
        assert_array_equal(backend.download(left), backend.download(right))


@every_structure
@pytest.mark.parametrize("d", [3, 20])
def test_cached_launches_follow_the_model_and_the_weights(backend, structure, d):
    X, gaussians = make_case(70, d, 3, structure, np.float32, spread=0.5)
    cached_chunk, chunk = load_chunk(backend, X, cache_bytes=1 << 24), load_chunk(backend, X)
    shifted = gaussians._replace(means=gaussians.means[::-1].copy())
    cases = [(gaussians, None), (shifted, None), (shifted._replace(log_background=-9.0), None)]
    cases.append((cases[-1][0], backend.upload(np.arange(70.0))))
    results = []
    for model, weights in cases:
        cached_chunk.weights = chunk.weights = weights
        results.append(
            [backend.mixture_step(c, model, moments=True) for c in (cached_chunk, chunk)]
        )
    assert cached_chunk.cache and not chunk.cache
    for actual, expected in results:  # Later steps must not have overwritten earlier results.
        assert_array_equal(actual.totals, expected.totals)
        for left, right in zip(actual.moments, expected.moments, strict=True):
            assert_array_equal(backend.download(left), backend.download(right))


@pytest.mark.toolchain
def test_repeated_step_allocates_only_its_result():
    backend, (X, gaussians) = emulated_backend(), make_case(70, 20, 3, "full", np.float32)
    chunk = load_chunk(backend, X, cache_bytes=1 << 24)
    gaussians = Gaussians(*map(backend.upload, gaussians[:4]))
    backend.mixture_step(chunk, gaussians, moments=True)
    with backend.device.counting() as counters:
        backend.mixture_step(chunk, gaussians, moments=True)
    assert counters.allocations == 1


@pytest.mark.toolchain
@every_structure
def test_iteration_waits_once_and_downloads_only_the_weights(structure):
    backend, k, d = emulated_backend(), 3, 9
    X, structure_type = clustered(200, d, k, spread=0.4), STRUCTURE_TYPES[structure]
    rows = OneChunk(backend, load_chunk(backend, X), 1 << 30)
    unit = unit_precisions(structure, k, d).reshape(structure_type.shape(k, d))
    start = Mixture(np.full(k, 1 / k), X[:k], unit, unit)
    arguments = rows, start, structure_type, fixed_floor(d, 1e-6)
    em(*arguments, max_iter=1, tol=1e-12)  # First-use checks.
    with backend.device.counting() as counters:
        run = em(*arguments, max_iter=8, tol=1e-12)
    names = [launch.name for launch in counters.launches]
    pass_count = names.count("cast_parameters")
    assert len(run.log_likelihoods) == 8 and "extrapolate_values" in names
    assert counters.waits == pass_count + 1  # The last wait validates the result.
    assert counters.bytes_to_host <= (pass_count + 1) * (64 + 8 * k)


@pytest.mark.toolchain
def test_mini_batch_step_waits_once(monkeypatch):
    backend, X = emulated_backend(), clustered(1000, 3, 2, "f4")
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    start = {"means_init": X[:2], "weights_init": [0.5, 0.5]}
    start["precisions_init"] = unit_precisions("full", 2, 3)
    model = MiniBatchGaussianMixture(2, batch_size=500, tol=0, backend="cuda", **start)
    wait_counts = []
    for max_iter in (1, 1, 3):
        with backend.device.counting() as counters, pytest.warns(ConvergenceWarning):
            model.set_params(max_iter=max_iter).fit(X)
        wait_counts.append(counters.waits)
    assert wait_counts[2] - wait_counts[1] == 4


@every_structure
@pytest.mark.parametrize("max_iter", [1, 5])
def test_singular_covariance_without_floor_raises_value_error(cuda_name, structure, max_iter):
    X = np.repeat([[0.0, 100], [100, 0]], 5, axis=0)
    start = {"means_init": X[[0, -1]], "weights_init": [0.5, 0.5]}
    start["precisions_init"] = unit_precisions(structure, 2, 2)
    model = GaussianMixture(2, covariance_type=structure, reg_covar=0, max_iter=max_iter, **start)
    with pytest.raises(ValueError, match="ill-defined empirical covariance"):
        model.set_params(backend=cuda_name).fit(X)


@pytest.mark.parametrize("structure", ["full", "diag"])
def test_scatter_beyond_float32_raises_value_error(cuda_name, structure):
    X = clustered(50, 2, 1, "f4")
    start = {"means_init": [[1e20, 0]], "weights_init": [1]}
    start["precisions_init"] = 1e-30 * unit_precisions(structure, 1, 2)
    model = GaussianMixture(1, covariance_type=structure, backend=cuda_name, **start)
    with pytest.raises(ValueError, match="too widely spread"):
        model.fit(X)


@every_structure
def test_fit_with_momentum_matches_the_reference_backend(cuda_name, structure):
    X = clustered(200, 3, 3, spread=0.7)
    options = {"covariance_type": structure, "means_init": X[:3], "max_iter": 12, "tol": 1e-12}
    with pytest.warns(ConvergenceWarning):
        actual, expected = (
            GaussianMixture(3, backend=name, **options).fit(X) for name in (cuda_name, "numpy")
        )
    for name in ("lower_bounds_", "weights_", "means_", "covariances_", "precisions_"):
        assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8)


@pytest.mark.toolchain
@every_structure
@pytest.mark.parametrize(("n", "d", "k"), [(400, 24, 8), (300, 2, 220)])
def test_fit_stays_within_the_memory_limit(monkeypatch, structure, n, d, k):
    backend, X = CudaBackend(emulated_device(multiprocessors=132)), clustered(n, d, k, "f8")
    monkeypatch.setattr("gpukm.backends.cuda.open_backend", lambda: backend)
    precisions = unit_precisions(structure, k, d)
    limit = 2 * (X.nbytes + 48 * n) + (k * 2000 if k > d else 0)
    start = {"means_init": X[:k], "weights_init": np.full(k, 1 / k), "precisions_init": precisions}
    model = GaussianMixture(k, covariance_type=structure, tol=0, max_iter=1, **start)
    model.set_params(backend="cuda", memory_limit=limit)
    with pytest.warns(ConvergenceWarning):
        model.fit(X)  # First-use checks have their own needs.
        backend.device.peak_bytes = 0
        model.fit(X)
    assert X.nbytes <= backend.device.peak_bytes <= limit


@pytest.mark.parametrize("structure", ["full", "tied"])
def test_wide_covariances_fill_a_large_card_within_their_scratch(structure):
    backend, scratch_bytes = TracingBackend(H100), 200 << 20
    _, gaussians = make_case(10, 784, 10, structure, np.float32)
    chunk = backend.make_chunk(20_000, 784, "f4", scratch_bytes)
    gaussians = gaussians._replace(whiteners=backend.upload(gaussians.whiteners))
    backend.device.allocated_bytes = 0
    backend.mixture_step(chunk, gaussians, moments=True)
    for names in (["score_listed_full", "whiten_rows"], ["accumulate_outer_products"]):
        assert backend.find_launches(*names)[0].block_count >= 132
    assert backend.device.allocated_bytes <= scratch_bytes


def test_scratch_does_not_grow_with_rows_times_components():
    backend, (_, gaussians) = TracingBackend(H100), make_case(10, 32, 1024, "diag", np.float32)
    chunk = backend.make_chunk(50_000_000, 32, "f4")
    backend.device.allocated_bytes = 0
    backend.mixture_step(chunk, gaussians, moments=True)
    assert backend.device.allocated_bytes <= 2 << 30
