"""Columns that are not clustered reach the output unchanged."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import gpukm
from gpukm.analysis import workflow
from tests.analysis.conftest import shops

TABLE = shops(6)[0][["sales", "margin"]]
NOON = datetime.datetime(2020, 1, 1, 12)
AWARE_NOON = NOON.replace(tzinfo=datetime.timezone(datetime.timedelta(hours=2)))


@pytest.fixture(scope="module")
def result():
    return gpukm.cluster(TABLE, 2)


def add_column(values, dtype=object):
    return TABLE.assign(extra=pd.Series(list(values) * 3, dtype=dtype))


def read_sheet_column(path):
    return pytest.importorskip("openpyxl").load_workbook(path).active["C"][1:3]


@pytest.mark.parametrize(
    "values",
    [
        [NOON.date(), NOON],
        [AWARE_NOON, NOON],
        [AWARE_NOON, NOON.replace(tzinfo=datetime.UTC)],
        [AWARE_NOON.timetz(), AWARE_NOON.timetz()],
        [pd.Timestamp(1), pd.Timestamp(2)],
        [uuid.UUID(int=2**127), uuid.UUID(int=1)],
        [2**53 + 1, 0.5],
        [2**70, 1],
    ],
    ids=str,
)
def test_csv_output_preserves_objects(tmp_path, result, values):
    result.write(add_column(values), path := tmp_path / "out.csv")
    assert pd.read_csv(path, dtype=str).extra[:2].tolist() == list(map(str, values))


def test_csv_output_writes_float_codes_without_exponent(tmp_path, result):
    result.write(add_column([36061000100, 0.5], float), path := tmp_path / "out.csv")
    assert pd.read_csv(path, dtype=str).extra[:2].tolist() == ["36061000100", "0.5"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Decimal("1.50"), 1.5),
        (Decimal("1.2345678901234567891"), "1.2345678901234567891"),
        (0.1 + 0.2, 0.1 + 0.2),
        (2**53 + 1, "9007199254740993"),
        (NOON, NOON),
        (NOON.replace(microsecond=1), "2020-01-01 12:00:00.000001"),
        (datetime.date(1850, 1, 1), "1850-01-01"),
    ],
)
def test_xlsx_output_preserves_value(tmp_path, result, value, expected):
    pytest.importorskip("openpyxl")
    table = add_column([value, None])
    for source in (table, pa.Table.from_pandas(table)):
        result.write(source, path := tmp_path / "out.xlsx")
        assert [cell.value for cell in read_sheet_column(path)] == [expected, None]


def test_xlsx_output_rejects_characters_that_xml_lacks(tmp_path, result):
    pytest.importorskip("openpyxl")
    with pytest.raises(ValueError, match="cannot hold the text"):
        result.write(add_column(["a", "\ufffe"]), tmp_path / "out.xlsx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["1.1", "1.10"], None),
        (["1", "1.0"], None),
        (["007", "7"], None),
        (["1e3", "2"], None),
        (["1.5", "x"], None),
        (["0.12345678901234567891", "0.5"], None),
        (["1.10", "1.25"], [1.1, 1.25]),
        (["2.0", "1e-05"], [2, 1e-5]),
        (["0.30000000000000004", "3"], [0.1 + 0.2, 3]),
    ],
)
def test_text_column_becomes_numbers_only_if_lossless(tmp_path, result, texts, expected):
    pytest.importorskip("openpyxl")
    add_column(texts).to_csv(path := tmp_path / "in.csv", index=False)
    assert result.assign(path).extra[:2].tolist() == (expected or texts)
    result.write(path, output_path := tmp_path / "out.xlsx")
    assert [cell.value for cell in read_sheet_column(output_path)] == (expected or texts)


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_assign_preserves_large_nullable_integers(tmp_path, result, suffix):
    table = add_column([2**53 + 1, None], "Int64")
    result.write(table, path := tmp_path / f"in.{suffix}")
    assert result.assign(path).extra.equals(table.extra)


def test_parquet_output_preserves_pandas_types(tmp_path, result):
    table = add_column([2**53 + 1, None], "Int64")
    table["month"] = pd.period_range("2020-01", periods=6, freq="M")
    table.to_parquet(path := tmp_path / "in.parquet")
    for source in (table, path):
        result.write(source, output_path := tmp_path / "out.parquet")
        pd.testing.assert_frame_equal(pd.read_parquet(output_path)[table.columns], table)
    result.write(path, tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv").month[0] == "2020-01"


def test_parquet_path_is_neither_a_uri_nor_a_partition(tmp_path, monkeypatch, result):
    (directory := tmp_path / "run=7").mkdir()
    TABLE.to_parquet(directory / "run:1.parquet")
    monkeypatch.chdir(directory)
    for path in ("run:1.parquet", directory / "run:1.parquet", directory):
        assert list(result.assign(path)) == ["sales", "margin", "cluster", "cluster_distance"]


def test_parquet_page_checksum_is_verified(tmp_path):
    path, options = tmp_path / "in.parquet", {"compression": "none", "use_dictionary": False}
    pq.write_table(pa.table(TABLE), path, write_page_checksum=True, **options)
    path.write_bytes(path.read_bytes().replace(TABLE.sales.to_numpy()[:2].tobytes(), bytes(16)))
    with pytest.raises(ValueError, match="checksum"):
        gpukm.cluster(path, 2)


@pytest.mark.parametrize("name", ["in.npy", "in.csv", "in.parquet"])
def test_file_rewritten_during_run_raises_value_error(tmp_path, monkeypatch, name):
    path, gather = tmp_path / name, workflow.gather

    def write_rows(table):
        writers = {".csv": table.to_csv, ".parquet": table.to_parquet}
        writers.get(path.suffix, lambda target: np.save(target, table))(path)

    write_rows(TABLE)
    monkeypatch.setattr(workflow, "gather", lambda *args: write_rows(TABLE[:3]) or gather(*args))
    with pytest.raises(ValueError, match="changed while it was being read"):
        gpukm.cluster(path, 2)


@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx"])
def test_assign_accepts_table_without_rows(tmp_path, result, suffix):
    pytest.importorskip("openpyxl")
    (path := tmp_path / "in.csv").write_text("sales,margin\n")
    output_path = tmp_path / f"out.{suffix}"
    assert result.assign(path, output_path)["rows"] == 0
    for source in (output_path, TABLE[:0]):
        assigned = result.assign(source)
        assert assigned.empty and "cluster" in assigned


def test_empty_parquet_output_keeps_column_types(tmp_path, result):
    TABLE[:0].to_parquet(path := tmp_path / "in.parquet")
    for source in (path, TABLE[:0]):
        result.assign(source, tmp_path / "out.parquet")
        assert pq.read_schema(tmp_path / "out.parquet").field("sales").type == pa.float64()


def test_polars_int128_column_is_clustered():
    pl = pytest.importorskip("polars")
    table = pl.DataFrame({"amount": pl.Series([1, 2, 10**20, 10**20], dtype=pl.Int128)})
    assert gpukm.cluster(table, 2).labels.to_list() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("levels", "retyped"),
    [
        ([36061000100, 36061000201], [36061000100.0, 36061000201.0]),
        ([True, False], [1, 0]),
        ([1.0, 0.0], ["TRUE", "FALSE"]),
        (["007", "010"], [7, 10]),
        ([Decimal("1.50"), Decimal("2.00")], [1.5, 2.0]),
        (["2020-01-01", "2021-01-01"], [pd.Timestamp("2020"), pd.Timestamp("2021")]),
    ],
    ids=str,
)
def test_nominal_levels_match_across_types(levels, retyped):
    for fitted, new in [(levels, retyped), (retyped, levels)]:
        nominal_result = gpukm.cluster(pd.DataFrame({"code": fitted * 2}), 2, nominal="code")
        assigned = nominal_result.assign(pd.DataFrame({"code": new}))
        assert assigned.cluster.tolist() == [0, 1] and assigned.cluster_distance.max() < 1e-12


def test_ambiguous_nominal_level_raises_value_error():
    nominal_result = gpukm.cluster(pd.DataFrame({"code": ["07", "007"] * 2}), 2, nominal="code")
    with pytest.raises(ValueError, match="any of the levels '007', '07'"):
        nominal_result.assign(pd.DataFrame({"code": [7]}))
    with pytest.warns(UserWarning, match="No cluster has the level '8'"):
        nominal_result.assign(pd.DataFrame({"code": [8]}))
