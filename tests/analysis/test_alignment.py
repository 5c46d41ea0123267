"""Rows, columns and cells stay what they were, and labels stay with their rows."""

import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import gpukm
from gpukm.cli import main
from tests.analysis.conftest import shops

TABLE, GROUP = shops()
MEASURES = TABLE[["sales", "margin"]]
SCATTERED = np.random.default_rng(0).permutation(5000)[: len(TABLE)]


def cluster(table, **options):
    return gpukm.cluster(table, 3, n_init=2, **options)


def rows_of(path, **options):
    with path.open(newline="") as file:
        return list(csv.DictReader(file, **options))


def test_a_stored_index_is_no_measurement(tmp_path):
    sampled = MEASURES.set_axis(SCATTERED)
    sampled.to_csv(tmp_path / "a.csv")
    sampled.to_parquet(tmp_path / "a.parquet")
    sampled.rename_axis("customer").to_parquet(tmp_path / "b.parquet")
    named = pa.Table.from_pandas(sampled.rename_axis("customer"))
    for table in [*tmp_path.iterdir(), named, sampled.reset_index()]:
        assert cluster(table).columns == ["sales", "margin"]


def test_an_index_that_is_data_is_written(tmp_path):
    table, out = TABLE.set_index("name"), tmp_path / "out.csv"
    result = cluster(table)
    for write in (result.write, result.assign):
        write(table, out)
        assert [row["name"] for row in rows_of(out)] == TABLE.name.tolist()
    result.write(table.set_axis(SCATTERED), out)
    assert list(rows_of(out)[0]) == ["sales", "margin", "kind", "cluster"]


@pytest.mark.parametrize("missing", ["drop", "impute"])
def test_labels_are_not_written_beside_other_rows(tmp_path, missing):
    table = TABLE.assign(sales=TABLE.sales.astype("f4").mask(TABLE.index == 4))
    result, out = cluster(table, nominal="kind", missing=missing), tmp_path / "out.csv"
    with pytest.raises(ValueError, match="not those that were clustered"):
        result.write(table.sort_values("margin"), out)
    assert not out.exists()
    result.write(table.assign(more=1), out)
    assert [row["cluster"] for row in rows_of(out)][5:] == GROUP[5:].astype(str).tolist()


def test_columns_without_distinct_names_must_be_laid_out_as_in_the_fit():
    X = MEASURES.to_numpy()
    with pytest.raises(ValueError, match=r"3 unnamed columns .* had 2"):
        cluster(X).assign(np.column_stack([SCATTERED, X]))
    with pytest.raises(ValueError, match=r"Several columns .* 'sales'"):
        cluster(MEASURES).assign(pd.concat([MEASURES * 0, MEASURES], axis=1))
    twins = MEASURES.set_axis(["a", "a"], axis=1)
    assert cluster(twins).assign(twins).cluster.tolist() == GROUP.tolist()


def test_names_and_levels_match_in_any_unicode_form_and_names_in_any_case():
    table = TABLE.assign(kind=TABLE.kind + "\xe9").rename(columns={"sales": "caf\xe9"})
    result = cluster(table, nominal="kind")
    new = TABLE.assign(kind=TABLE.kind + "e\u0301").rename(columns={"sales": "CAFE\u0301"})
    assert result.assign(new).cluster_distance.equals(result.assign(table).cluster_distance)
    with pytest.raises(ValueError, match="no column 'margin'"):
        result.assign(table.assign(MARGIN=0).rename(columns={"margin": "Margin"}))


def test_positions_may_be_numpy_ints_but_not_a_mask():
    assert cluster(TABLE, columns=np.array([1, 2])).columns == ["sales", "margin"]
    with pytest.raises(ValueError, match="no column 'False'"):
        cluster(MEASURES, columns=[False, True])


def test_a_frames_text_na_is_a_level():
    table = TABLE.assign(region=np.array(["NA", "EU", "APAC"])[GROUP])
    assert cluster(table, nominal="region").sizes == [30, 20, 10]
    assert sum(cluster(table, nominal="region", na_values="NA").sizes) == 30


def test_intervals_and_periods_are_levels_and_can_be_written(tmp_path):
    bands = pd.cut(TABLE.sales, [0, 3000, 7000, 10000])
    table = MEASURES.assign(band=bands, when=pd.period_range("1990", periods=60, freq="Y"))
    result = cluster(table, nominal="band")
    assert (result.columns, result.sizes) == (["sales", "margin", "band"], [30, 20, 10])
    result.write(table, out := tmp_path / "out.csv")
    assert (rows_of(out)[0]["band"], rows_of(out)[0]["when"]) == ("(0, 3000]", "1990")


@pytest.mark.parametrize("mark", ["-999,9", "-999.9"])
def test_a_missing_code_is_found_under_decimal_commas(tmp_path, mark):
    table = MEASURES.assign(sales=MEASURES.sales.mask(TABLE.index == 0, -999.9))
    table.to_csv(path := tmp_path / "a.csv", sep=";", decimal=",", index=False)
    assert cluster(path, decimal=",", na_values=mark).sizes == [29, 20, 10]


@pytest.mark.parametrize("note", ['"x', '"Big" Al', '"say "hi" now"', '""x'])
@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.tsv", "\t")])
def test_stray_quotes_lose_no_rows_and_no_characters(tmp_path, name, mark, note):
    notes = [note if row in (2, 6) else "z" for row in range(len(TABLE))]
    path, out = tmp_path / name, tmp_path / "out.csv"
    MEASURES.assign(note=notes).to_csv(path, sep=mark, index=False, quoting=csv.QUOTE_NONE)
    with pytest.raises(ValueError, match=r"quote in line 4\b.*quoting=False"):
        cluster(path)
    assert main(["cluster", str(path), "-k", "3", "--quoting", "no", "--out", str(out)]) == 0
    assert [row["note"] for row in rows_of(out)] == notes


def test_quotes_are_followed_across_the_blocks_of_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr("gpukm.analysis.tables.delimited._SCAN_CHARACTERS", 7)
    text = MEASURES.assign(note='a\n"b",\nc').to_csv(index=False, lineterminator="\n")
    (path := tmp_path / "a.csv").write_text(text)
    assert cluster(path).sizes == [30, 20, 10]
    path.write_text(text + '1,2,"Big" Al\n' + text)
    with pytest.raises(ValueError, match="line 182: '\"Big\" Al'"):
        cluster(path)


def test_numbers_in_padded_quotes_do_not_drop_out(tmp_path):
    (path := tmp_path / "a.csv").write_text("a, b\n" + "".join(f'{n}.5, "{n}"\n' for n in range(9)))
    with pytest.raises(ValueError, match=r"Column 'b' has .* not a number"):
        cluster(path)


def test_a_parquet_folder_keeps_its_names_and_all_of_its_columns(tmp_path):
    folder, out = tmp_path / "shops", tmp_path / "out.csv"
    parts = {"zip=007": MEASURES[:30].astype({"sales": int}), "zip=010": MEASURES[30:]}
    for name, part in parts.items():
        (folder / name).mkdir(parents=True)
        part.to_parquet(folder / name / "0.parquet", index=False)
    cluster(folder).write(folder, out)
    assert [row["zip"] for row in rows_of(out)] == ["007"] * 30 + ["010"] * 30
    assert [float(row["sales"]) for row in rows_of(out)][30:] == TABLE.sales[30:].tolist()
    TABLE.to_parquet(folder / "zip=010" / "1.parquet", index=False)
    with pytest.raises(ValueError, match=r"1\.parquet has the column 'kind'"):
        cluster(folder)


def test_options_that_would_do_nothing_are_refused():
    with pytest.raises(ValueError, match="do not apply"):
        cluster(TABLE, skip_rows=1)


def test_a_grid_may_be_given_with_its_k():
    assert gpukm.cluster(TABLE, [3], method="som", grid=[1, 3]).k == 3


def test_assign_reads_numbers_as_the_fit_did(tmp_path):
    lines = [f"{sales:,.0f}".replace(",", ".") + ";-" for sales in TABLE.sales]
    (path := tmp_path / "a.csv").write_text("\n".join(["sales;note", *lines]))
    gpukm.save(cluster(path, decimal=",", thousands="."), tmp_path / "m.gpukm")
    assigned = gpukm.load(tmp_path / "m.gpukm").assign(path)
    assert assigned.cluster.tolist() == GROUP.tolist()
    assert set(assigned.note) == {"-"}


def test_durations_keep_their_unit_and_new_levels_are_mentioned(tmp_path):
    new = TABLE[:2].assign(wait=pd.to_timedelta([1.5, None], "h"), kind="van")
    written = cluster(TABLE, nominal="kind").assign(new, out := tmp_path / "out.csv")
    assert [row["wait"] for row in rows_of(out)] == ["0 days 01:30:00", ""]
    assert written["notes"] == ["No cluster has the level 'van' of 'kind'."]


def test_a_start_in_original_units_is_refused():
    with pytest.raises(ValueError, match="rescaled"):
        gpukm.cluster(TABLE, 2, init=MEASURES[:2].to_numpy())
