import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

from gpukm.data import sources
from gpukm.inputs import as_source, parse_bytes
from tests.data.reading import assert_reads_as, opened, read

VALUES = np.random.default_rng(0).integers(100, size=(300, 12)).astype(np.float64)
LIMITS = pytest.mark.parametrize("limit", [None, 20_000])


def make_polars_frame(columns):
    return pytest.importorskip("polars").DataFrame(columns)


LIBRARIES = pytest.mark.parametrize("table", [pd.DataFrame, make_polars_frame, pa.table])


def by_name(X):
    return {f"c{index}": column.copy() for index, column in enumerate(X.T)}


@LIMITS
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (np.ndarray.tolist, "f8"),
        (np.asfortranarray, "f8"),
        (np.ma.masked_invalid, "f8"),
        (lambda X: X.repeat(2, axis=1)[:, ::2], "f8"),
        (lambda X: X[::-1].copy()[::-1], "f8"),
        (lambda X: X.astype(">f4"), "f4"),
        (lambda X: X.astype(">i8"), "f8"),
        (lambda X: X.astype("f2"), "f4"),
        (lambda X: X.astype("u1"), "f8"),
        (lambda X: X.astype(object), "f8"),
        (pd.DataFrame, "f8"),
        (lambda X: pd.DataFrame(X).astype("Float32"), "f4"),
        (lambda X: pd.DataFrame(X).astype("float32[pyarrow]"), "f4"),
        (lambda X: pd.DataFrame(X).astype("float64[pyarrow]"), "f8"),
        (lambda X: pd.DataFrame(X).astype({0: "Int64", 1: "category", 2: "f4"}), "f8"),
        (lambda X: pa.record_batch(by_name(X)), "f8"),
    ],
)
def test_each_kind_of_input_gives_the_same_values(make, dtype, limit):
    assert_reads_as(make(VALUES), VALUES.astype(dtype), memory_limit=limit)


@LIBRARIES
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("shape", [(1, 1), (90_000, 3), (30_000, 9), (2100, 129), (3, 700)])
def test_frames_of_any_shape(table, dtype, shape, monkeypatch):
    monkeypatch.setattr("gpukm.data.frames._SLAB_VALUES", 1 << 16)
    X = np.random.default_rng(0).random(shape, dtype)
    columns = by_name(X)
    frame = table(columns, copy=False) if table is pd.DataFrame else table(columns)
    assert as_source(frame).columns == list(columns)
    assert_reads_as(frame, X)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(3000, 130), (100_000, 3), (2, 300_000)])
def test_large_arrays_are_converted_in_pieces(order, shape, monkeypatch):
    monkeypatch.setattr(sources, "_LONGEST_CAST", 1000)
    X = np.random.default_rng(0).integers(1000, size=shape).copy(order)
    assert_reads_as(X, X.astype("f8"))


@LIBRARIES
def test_decimal_boolean_and_large_integer_columns(table):
    frame = table({"a": [Decimal("1.25"), Decimal("-3.50")], "b": [True, False], "c": [2**40, 1]})
    assert_reads_as(frame, np.array([[1.25, 1, 2**40], [-3.5, 0, 1]]))


@LIBRARIES
@pytest.mark.parametrize("value", [1, 1.5, True, Decimal("1.5")])
def test_a_missing_value_is_named(table, value):
    frame = table({"a": [1.0] * 500, "b": [value] * 400 + [None] + [value] * 99})
    for X in [frame, frame.convert_dtypes()] if table is pd.DataFrame else [frame]:
        with pytest.raises(ValueError, match=r"NaN .* at row 400, column 'b'"):
            read(X, memory_limit=10_000)


@LIBRARIES
@pytest.mark.parametrize(
    "column",
    [["x", "y"], np.array(["2020-01-01", "2020-01-02"], "M8[ms]"), [[1.0, 2.0], [3.0, 4.0]]],
)
def test_a_column_without_numbers_is_named(table, column):
    with pytest.raises(ValueError, match="Column 'b'"):
        read(table({"a": [1.0, 2.0], "b": column}))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (np.ma.masked_equal([[1, 2], [3, 4]], 3), ValueError, "masked value at row 1, column 0"),
        (sparse.csr_array(np.eye(3)), TypeError, "Sparse"),
        (np.zeros((2, 2), "M8[s]"), ValueError, "dates"),
        (np.ones((2, 2), complex), ValueError, "Complex"),
        (pd.DataFrame({"a": [1j]}), ValueError, "Complex"),
        (np.ones(3), ValueError, "2D"),
        (np.ones((0, 3)), ValueError, "0 sample"),
        (pd.DataFrame({"a": []}), ValueError, "0 sample"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "'a'"),
        ([[1.0, np.inf]], ValueError, "infinity at row 0, column 1"),
        ([[1.0, 1e200]], ValueError, "beyond the limit"),
        ("no-such-file.npy", FileNotFoundError, "no-such-file.npy"),
    ],
)
def test_unusable_input_is_refused(X, error, message):
    with pytest.raises(error, match=message):
        read(X)


def test_lazy_polars_frame_raises_type_error():
    frame = make_polars_frame({"a": [1.0]}).lazy()
    with pytest.raises(TypeError, match="lazy"):
        read(frame)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -1, 1], "-1.0 at row 1"),
        ([1, 1, np.nan], "nan at row 2"),
        ([np.inf, 1, 1], "inf at row 0"),
        (np.ma.masked_equal([1, 2, 3], 2), "row 1"),
        ([0, 0, 0], "non-zero"),
        ([1, 1], r"expected \(3,\)"),
        ([[1], [1], [1]], r"expected \(3,\)"),
        ([1j, 1, 1], "real numbers"),
        ([1e308] * 3, "overflows"),
    ],
)
def test_unusable_weights_are_refused(weights, message):
    with pytest.raises(ValueError, match=message):
        read(np.eye(3), sample_weight=weights)


@LIMITS
def test_taken_rows_keep_their_weights_and_unit_length(limit):
    weights, indices = np.arange(300.0), np.array([299, 0, 7, 7])
    with opened(VALUES, sample_weight=weights, unit_rows=True, memory_limit=limit) as rows:
        assert (rows.n_weighted, rows.total_weight) == (299, weights.sum())
        by_pass, directly = rows.take(indices), rows.take(indices)
    np.testing.assert_array_equal(by_pass.data, directly.data)
    np.testing.assert_array_equal(directly.weights, indices)
    np.testing.assert_allclose(np.linalg.norm(directly.data, axis=1), 1)


@pytest.mark.parametrize(
    ("text", "count"),
    [(5, 5), (2e9, 2 * 10**9), ("2GB", 2 * 10**9), (" 1.5 mib", 3 << 19), ("64k", 64_000)],
)
def test_memory_limits(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize("text", [0, -1, "0GB", "lots", "2 GBs", np.nan, np.inf, True, "1e999"])
def test_bad_memory_limits(text):
    with pytest.raises(ValueError, match="memory_limit"):
        parse_bytes(text)


def test_arrays_and_npy_files_need_no_optional_library(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    script = (
        "import sys; sys.modules.update(dask=None, distributed=None, pyarrow=None, pandas=None)\n"
        "from tests.data.reading import read\n"
        "assert read(read(sys.argv[1])).shape == (300, 12)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "x.npy"], check=True)
