"""Distances, mixtures and trees cap each launch by the card's rate in the rows' precision."""

import math

import numpy as np
import pytest

from gpukm.backends.cuda.buffers import Buffer
from gpukm.protocols.mixture import Floor, Gaussians, Mixture, Moments
from tests.cuda.tracing import H100, T4, TracingBackend

every_card = pytest.mark.parametrize("limits", [T4, H100], ids=lambda limits: limits.name)
every_dtype = pytest.mark.parametrize("dtype", ["f4", "f8"])
TILE_PAIRS = 128 * 128


@every_card
@every_dtype
def test_distance_matrix_launches_are_capped_and_cover_the_matrix(limits, dtype):
    backend, n, d = TracingBackend(limits), 60_000, 2000
    chunk = backend.make_chunk(n, d, dtype)
    backend.distances(chunk, chunk.data)
    launches = backend.find_launches("fill_matrix_directly", "fill_matrix_by_products")
    block_counts = [launch.block_count for launch in launches]
    assert max(block_counts) * TILE_PAIRS * 3 * d <= limits.get_launch_flops(dtype)
    assert sum(block_counts) * TILE_PAIRS >= n * n


@every_card
@every_dtype
@pytest.mark.parametrize("n", [100_000, 600_000])
def test_distance_sum_launches_and_their_blocks_are_capped(limits, dtype, n):
    backend, d = TracingBackend(limits), 128
    backend.distance_sums(backend.make_chunk(n, d, dtype), np.array([n // 2, n // 2]), None)
    for launch in backend.find_launches("sum_pieces_directly", "sum_pieces_by_products"):
        piece_rows = n / launch.arguments["piece_count"]
        block_flops = piece_rows * (piece_rows if launch.arguments["is_symmetric"] else 128) * 3 * d
        block_count = max(launch.block_count, limits.multiprocessors)
        assert block_count * block_flops <= limits.get_launch_flops(dtype)


@every_card
@every_dtype
@pytest.mark.parametrize("shape", [(64, 256, 256), (1024, 16, 16), (4096, 512), (8192, 16)])
def test_e_step_launches_are_capped_if_no_pair_is_ruled_out(limits, dtype, shape):
    backend, (k, d), n = TracingBackend(limits), shape[:2], 2_000_000
    whiteners = np.broadcast_to(1.0, shape)
    gaussians = Gaussians(np.zeros(k), np.zeros((k, d)), whiteners, np.zeros(k))
    backend.mixture_step(backend.make_chunk(n, d, dtype), gaussians, moments=True)
    launches = backend.find_launches("normalize_scores", "accumulate_narrow_rows")
    row_counts = [launch.arguments["row_count"] for launch in launches]
    pair_flops = d * d if len(shape) == 3 else 4 * d
    assert max(row_counts) * k * pair_flops <= limits.get_launch_flops(dtype)
    assert sum(row_counts) == n


@every_card
def test_labeled_moment_launches_are_capped_in_float64(limits):
    backend, n, d = TracingBackend(limits), 20_000_000, 1000
    backend.moments(backend.make_chunk(n, d, "f4"), None, np.zeros((1, d)), full=True)
    row_counts = [
        len(one.arguments["x"]) for one in backend.find_launches("accumulate_outer_products")
    ]
    assert max(row_counts) * d * d <= limits.get_launch_flops("f8")
    assert sum(row_counts) == n


def test_factorization_launches_are_capped():
    backend, k, d = TracingBackend(T4), 1000, 400
    matrices, vectors = (backend.device.empty(shape, "f8") for shape in [(k, d, d), (k, d)])
    model = Mixture(np.ones(k), vectors, matrices, matrices)
    moments = Moments(np.ones(k), vectors, matrices)
    backend.update_mixture(model, moments, vectors, Floor(np.ones(d), 0.0), np.zeros(k))
    matrix_counts = [launch.block_count for launch in backend.find_launches("factor_covariances")]
    assert max(matrix_counts) * d**3 <= T4.get_launch_flops("f8")
    assert sum(matrix_counts) == k


@pytest.mark.parametrize(("limits", "is_resident"), [(T4, False), (H100, True)])
def test_matrix_too_slow_for_one_multiprocessor_is_factored_on_the_host(limits, is_resident):
    backend, d = TracingBackend(limits), 1500
    moments = backend.moments(backend.make_chunk(100, d, "f4"), None, np.zeros((1, d)), full=True)
    assert isinstance(moments.scatter, Buffer) == is_resident


@every_card
def test_neighbor_search_launches_are_capped_if_every_pair_is_measured_in_float64(limits):
    backend, n, d = TracingBackend(limits), 400_000, 8
    backend.mean_clusters(np.zeros((n, d)), np.ones(n), ward=True).nearest(np.arange(n))
    query_counts = [one.arguments["n_queries"] for one in backend.find_launches("nearest_in_tiles")]
    assert max(query_counts) * n * 3 * d <= limits.get_launch_flops("f8")
    assert sum(query_counts) == n


def test_stored_matrix_launches_are_capped():
    backend, n = TracingBackend(T4), 40_000
    clusters = backend.matrix_clusters(backend.device.empty((n, n), "f8"), np.ones(n), "average")
    clusters.nearest(np.arange(n))
    clusters.merge(np.arange(0, n, 2), np.arange(1, n, 2))
    query_counts = [launch.block_count for launch in backend.find_launches("nearest_in_rows")]
    merge_counts = [launch.arguments["n_merges"] for launch in backend.find_launches("combine")]
    division_flops = 64
    assert max(query_counts + merge_counts) * n * division_flops <= T4.get_launch_flops("f8")
    assert (sum(query_counts), sum(merge_counts)) == (n, 2 * math.ceil(n / 2))
