import os
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from gpukm.inputs import as_source
from tests.data.reading import all_rows, assert_reads_as, opened, read

X = np.random.default_rng(0).integers(1000, size=(5000, 4)).astype(np.float64)
FRAME = pd.DataFrame(X, columns=list("abcd"))
LIMITS = pytest.mark.parametrize("limit", [None, 100_000])


@pytest.fixture
def folder(tmp_path):
    """Files of uneven length, one of them empty, each with several row groups and an index."""
    for index, (first, last) in enumerate([(0, 1234), (1234, 1234), (1234, 4000), (4000, 5000)]):
        FRAME[first:last].to_parquet(tmp_path / f"{index}.parquet", row_group_size=500, index=True)
    (tmp_path / "_SUCCESS").touch()
    return tmp_path


@LIMITS
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("stored", "dtype"), [("f8", "f8"), (">f4", "f4"), ("i2", "f8")])
def test_npy(tmp_path, stored, dtype, order, limit):
    np.save(tmp_path / "x.npy", X.astype(stored, order))
    assert_reads_as(str(tmp_path / "x.npy"), X.astype(dtype), memory_limit=limit)


@LIMITS
def test_parquet_file_and_folder(folder, limit):
    assert as_source(folder).columns == list("abcd")
    assert_reads_as(folder, X, memory_limit=limit)
    assert_reads_as(folder / "2.parquet", X[1234:4000], memory_limit=limit)


@LIMITS
def test_datasets(folder, limit):
    chosen = ds.dataset(folder, pa.schema({"c": pa.float64(), "a": pa.float64()}))
    assert_reads_as(chosen, X[:, [2, 0]], memory_limit=limit)
    assert_reads_as(chosen.filter(ds.field("a") > 99), X[X[:, 0] > 99, 2::-2], memory_limit=limit)
    assert_reads_as(ds.dataset(pa.table(FRAME)), X, memory_limit=limit)
    whole = ds.dataset(folder)
    groups = next(whole.get_fragments()).split_by_row_group()[1:2]
    some = ds.FileSystemDataset(groups, whole.schema, whole.format, whole.filesystem)
    assert_reads_as(some, X[500:1000], memory_limit=limit)


def test_folder_names_are_columns_only_where_a_dataset_says_so(tmp_path):
    table = pa.table({"x": [1.0, 2.0, 3.0], "year": [2020, 2020, 2021]})
    pq.write_to_dataset(table, tmp_path, ["year"])
    assert_reads_as(tmp_path, np.array([[1.0], [2], [3]]))
    assert_reads_as(ds.dataset(tmp_path, partitioning="hive"), table.to_pandas().to_numpy())


def test_numeric_types_and_column_order_may_differ_between_files(tmp_path):
    pq.write_table(pa.table({"a": np.float32([0.5]), "b": np.float32([2])}), tmp_path / "0.parquet")
    assert as_source(tmp_path).dtype == np.float32
    pq.write_table(pa.table({"b": [True], "a": [2**40 + 1]}), tmp_path / "1.parquet")
    categories = pa.array([7]).dictionary_encode()
    pq.write_table(pa.table({"a": [Decimal("1.25")], "b": categories}), tmp_path / "2.parquet")
    assert_reads_as(tmp_path, np.array([[0.5, 2], [2**40 + 1, 1], [1.25, 7]]))


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (FRAME.drop(columns="c"), r"3\.parquet lacks column 'c'"),
        (FRAME.assign(e=1), r"3\.parquet has column 'e'"),
        (FRAME.assign(b="text"), r"Column 'b' of .*3\.parquet holds .*string"),
        (FRAME.assign(d=FRAME.d.where(FRAME.index != 4321)), r"row 4321 of .*3\.parquet, .*'d'"),
    ],
)
def test_a_fault_in_a_later_file_is_located(folder, changed, message):
    changed.to_parquet(folder / "3.parquet")
    with pytest.raises(ValueError, match=message):
        read(folder, memory_limit=100_000)


def test_a_nan_in_a_filtered_dataset_is_located(folder):
    FRAME[:10].assign(d=np.nan).to_parquet(folder / "3.parquet")
    with pytest.raises(ValueError, match=r"row 4000 of the dataset, in .*3\.parquet, column 'd'"):
        read(ds.dataset(folder).filter(ds.field("a") >= 0))


def test_a_nan_deep_in_an_npy_file_is_located(tmp_path):
    np.save(tmp_path / "x.npy", np.where(np.arange(X.size).reshape(X.shape) == 17_286, np.nan, X))
    with pytest.raises(ValueError, match=r"NaN .* row 4321 of .*x\.npy, column 2"):
        read(tmp_path / "x.npy", memory_limit=100_000)


@pytest.mark.parametrize(
    ("size", "message"),
    [(128 + 32 * 4000 + 9, "truncated: it ends at row 4000, column 1"), (40, "not a readable")],
)
def test_truncated_npy(tmp_path, size, message):
    np.save(tmp_path / "x.npy", X)
    os.truncate(tmp_path / "x.npy", size)
    with pytest.raises(ValueError, match=rf"x\.npy is {message}"):
        as_source(tmp_path / "x.npy")


@pytest.mark.parametrize("array", [X[0], X[:0], X.astype(complex), X.astype(object)])
def test_npy_without_a_table_of_numbers(tmp_path, array):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(ValueError, match=r"2D array of real numbers, but .*x\.npy"):
        as_source(tmp_path / "x.npy")


@pytest.mark.parametrize("size", [0, 3000])
def test_truncated_parquet(folder, size):
    os.truncate(folder / "2.parquet", size)
    for given in (folder, ds.dataset(folder), folder / "2.parquet"):
        with pytest.raises(ValueError, match=r"2\.parquet is truncated"):
            as_source(given)


def test_damaged_parquet(folder):
    column = pq.read_metadata(folder / "2.parquet").row_group(3).column(1)
    with open(folder / "2.parquet", "r+b") as file:
        file.seek(column.data_page_offset)
        file.write(b"\xff" * 64)
    with pytest.raises(ValueError, match=r"2\.parquet is damaged at or after row 1500"):
        read(folder)


def test_an_empty_folder(tmp_path):
    with pytest.raises(ValueError, match="holds no Parquet files"):
        as_source(tmp_path)


@pytest.mark.parametrize(
    ("name", "write"),
    [("x.npy", np.save), ("x.parquet", lambda path, X: pd.DataFrame(X).to_parquet(path))],
)
def test_a_file_that_changes_between_passes(tmp_path, name, write):
    write(tmp_path / name, X)
    os.utime(tmp_path / name, (0, 0))
    with opened(tmp_path / name, memory_limit=100_000) as rows:
        all_rows(rows)
        write(tmp_path / name, X[::-1])
        with pytest.raises(ValueError, match=f"{name} changed"):
            all_rows(rows)
