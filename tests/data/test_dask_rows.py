import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpukm.data import worker
from tests.data.reading import all_rows, assert_reads_as, opened, read

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
dd = pytest.importorskip("dask.dataframe")

X = np.random.default_rng(0).normal(size=(600, 4))
KEPT = X[:, 0] > -1
FRAME = pd.DataFrame(X, columns=list("abcd"))


def filtered():
    array = da.from_array(X, (100, 3))
    return array[array[:, 0] > -1]


def filtered_frame():
    frame = dd.from_pandas(FRAME, 5)
    return frame[frame.a > -1]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: da.from_array(X, ((0, 5, 0, 595, 0), 4)), X),
        (lambda: da.from_array(X.astype("f4"), (30, 3)), X.astype("f4")),
        (lambda: da.from_array((X > 0), (250, 4)), (X > 0).astype("f8")),
        (filtered, X[KEPT]),
        (filtered_frame, X[KEPT]),
        (lambda: filtered_frame().to_dask_array(), X[KEPT]),
        (lambda: dd.from_pandas(FRAME.astype("Float32"), 2), X.astype("f4")),
    ],
)
def test_any_blocks_give_the_same_rows(scheduler, make, expected):
    collection = make()
    chunks = str(getattr(collection, "chunks", None))
    assert_reads_as(collection, expected)
    with opened(collection, passes=1) as rows:
        lazy = rows.map(lambda backend, chunk: 2 * chunk.data)
    assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(lazy.compute(), 2 * expected)
    assert str(getattr(collection, "chunks", None)) == chunks


def test_blocks_larger_than_the_limit_are_streamed(scheduler):
    assert_reads_as(da.from_array(X, (250, 4)), X, memory_limit=8000)


def test_many_blocks_merge_in_order():
    assert_reads_as(da.from_array(X, (2, 4)), X)


@pytest.mark.parametrize(
    "make",
    [
        lambda w: w,
        lambda w: da.from_array(w, 77),
        lambda w: dd.from_pandas(pd.Series(w), 4),
    ],
)
def test_weights_follow_their_rows(scheduler, make):
    weights, indices = np.arange(600.0) // 200, np.array([599, 0, 250, 250])
    with opened(da.from_array(X, (150, 4)), sample_weight=make(weights)) as rows:
        assert (rows.n_weighted, rows.total_weight) == (400, 600)
        np.testing.assert_allclose(
            rows.reduce(lambda backend, chunk: chunk.weights @ chunk.data), weights @ X
        )
        np.testing.assert_array_equal(rows.take(indices).weights, weights[indices])


def test_faults_are_located_in_the_whole_collection(scheduler):
    holed = FRAME.assign(c=FRAME.c.where(FRAME.index != 432))
    with pytest.raises(ValueError, match=r"NaN .* at row 432, column 'c'"):
        read(dd.from_pandas(holed, 5))
    with pytest.raises(ValueError, match=r"missing value.* at row 432, column 2"):
        read(da.ma.masked_invalid(da.from_array(holed.to_numpy(), 100)))
    with pytest.raises(ValueError, match=r"-1\.0 at row 432"):
        read(da.from_array(X, 100), sample_weight=da.where(da.arange(600) == 432, -1, 1))


@pytest.mark.parametrize(
    ("collection", "weights", "message"),
    [
        (da.ones(5), None, "2D"),
        (dd.from_pandas(FRAME.a, 2), None, "2D"),
        (da.ones((5, 2), dtype=complex), None, "real numbers"),
        (da.ones((5, 2))[da.zeros(5, dtype=bool)], None, "0 rows"),
        (da.eye(4).map_blocks(sparse.csr_matrix), None, "Sparse"),
        (dd.from_pandas(FRAME.assign(b="text"), 2), None, "Column 'b'"),
        (da.from_delayed(dask.delayed(X), (599, 4), float), None, "declared chunks"),
        (da.ones((5, 2)), da.ones(4), r"expected \(5,\)"),
        (da.ones((5, 2)), da.zeros(5), "non-zero"),
    ],
)
def test_unusable_collections_are_refused(collection, weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        read(collection, sample_weight=weights)


def test_output_is_lazy_and_keeps_the_parameters_of_its_time():
    computed = []
    array = da.from_array(X, 200).map_blocks(lambda x: computed.append(1) or x, meta=X[:0])
    factor = np.array([3.0])
    with opened(array, passes=1) as rows:
        lazy = rows.map(lambda backend, chunk: factor * chunk.data[:, 0])
    factor[0] = 0
    assert not computed
    np.testing.assert_array_equal(lazy.compute(), 3 * X[:, 0])


@pytest.mark.parametrize(("limit", "n_recomputed"), [(None, 0), (2 * X[:250].nbytes, 4)])
def test_threads_keep_only_the_blocks_that_fit(limit, n_recomputed):
    computed = []
    array = da.from_array(X, 100).map_blocks(lambda x: computed.append(1) or x, meta=X[:0])
    with opened(array, memory_limit=limit) as rows:
        computed.clear()
        all_rows(rows)
    assert len(computed) == n_recomputed


def test_caches_last_between_passes_within_the_limit(scheduler):
    def visit(backend, chunk):
        chunk.cache["visits"] = chunk.cache.get("visits", 0) + 1
        return [(chunk.cache["visits"], worker.kept_bytes())]

    with opened(da.from_array(X, 50), memory_limit=100_000) as rows:
        for _ in range(3):
            visits, kept = zip(*rows.reduce(visit, lambda _, a, b: a + b), strict=True)
    assert set(visits) >= {1, 3}
    assert 0 < max(kept) <= 100_000


def test_a_retained_traceback_holds_no_blocks():
    values = X.copy()
    values[-1] = np.nan
    with (
        dask.config.set(scheduler="sync"),
        pytest.raises(ValueError, match="NaN") as failure,
        opened(da.from_array(values, 50)) as rows,
    ):
        all_rows(rows)
    assert failure.tb is not None
    assert worker.kept_bytes() == 0


def test_workers_download_what_their_backend_computes(backend_name):
    """In threads, so that the emulator can stand in for a worker's GPU."""
    weights, indices = np.arange(600.0), np.array([599, 3, 3])
    with opened(da.from_array(X, 250), backend=backend_name, sample_weight=weights) as rows:
        assert rows.backend.name == backend_name
        assert rows.reduce(lambda backend, chunk: backend.upload(np.ones(1))).tolist() == [3]
        taken = rows.take(indices)
    np.testing.assert_array_equal(taken.data, X[indices])
    np.testing.assert_array_equal(taken.weights, indices)
