import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpukm.protocols import BadValueError
from tests.samples import clustered, load_chunk

VALUES = np.random.default_rng(0).integers(0, 200, size=(70, 5))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "block",
    [
        VALUES.astype("f4"),
        np.asfortranarray(VALUES.astype("f8")),
        VALUES.astype("f4")[::-2, ::2],
        VALUES.astype(">f8"),
        VALUES.astype("f2"),
        VALUES.astype("u1"),
        VALUES > 100,
    ],
    ids=["plain", "fortran", "strided", "big-endian", "half", "bytes", "bool"],
)
def test_load_keeps_values(backend, block, dtype):
    chunk = backend.load(block, np.dtype(dtype))
    assert (chunk.n_rows, chunk.n_columns, chunk.dtype) == (*block.shape, dtype)
    assert_array_equal(backend.download_rows(chunk), block.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "value"), [("f4", np.nan), ("f4", -np.inf), ("f8", np.nan), ("f8", 1e200)]
)
def test_load_names_the_first_bad_value(backend, dtype, value):
    X = clustered(700, 5, 2, dtype)
    X[650, 0] = X[333, 4] = value
    with pytest.raises(BadValueError) as caught:
        backend.load(X, X.dtype)
    assert_array_equal([caught.value.row, caught.value.column, caught.value.value], [333, 4, value])


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e25), ("f4", 1e-25), ("f8", 1e-200)])
def test_unit_rows(backend, dtype, scale):
    X = clustered(300, 7, 2)
    scaled = (X * scale).astype(dtype)
    chunk = backend.load(scaled, scaled.dtype, unit_rows=True)
    expected = X / np.linalg.norm(X, axis=1, keepdims=True)
    assert_allclose(backend.download_rows(chunk), expected, rtol=4 * np.finfo(dtype).eps)
    scaled[17] = 0
    with pytest.raises(BadValueError) as caught:
        backend.load(scaled, scaled.dtype, unit_rows=True)
    assert (caught.value.row, caught.value.column) == (17, None)


def test_take_brings_weights_along(backend):
    X, rows = clustered(100, 3, 2, "f4"), np.array([99, 0, 7, 7])
    taken = backend.take(load_chunk(backend, X, np.arange(100)), rows)
    assert_array_equal(backend.download_rows(taken), X[rows])
    assert_array_equal(backend.download(taken.weights), rows)


def test_add(backend):
    left, right = clustered(9, 40, 2), clustered(9, 40, 2, seed=1)
    assert_array_equal(backend.download(backend.add(backend.upload(left), right)), left + right)
