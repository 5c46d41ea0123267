import csv
import gzip
import io
import re
import zipfile

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

import gpukm
from tests.analysis.conftest import shops

TABLE, GROUP = shops()
CLEAN = TABLE.to_csv(index=False, lineterminator="\n")
HEADER, _, BODY = CLEAN.partition("\n")
COMMAS = TABLE.to_csv(index=False, sep=";", decimal=",")
TOTALS = f"Total,{TABLE.sales.sum():.1f},{TABLE.margin.sum():.3f},\n"
SALES = f"{TABLE.sales[7]}"


def cluster(path, **options):
    return gpukm.cluster(path, 3, n_init=2, **options)


def saved(tmp_path, content, name="shops.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_clean(result):
    assert result.labels.dropna().tolist() == GROUP.tolist()
    means = TABLE.groupby(GROUP)[["sales", "margin"]].mean()
    np.testing.assert_allclose(result.overview.profile.means, means)


def grouped(thousands, decimal):
    marks = str.maketrans(",.", thousands + decimal)
    cells = {
        name: TABLE[name].map("{:,}".format).str.translate(marks) for name in ("sales", "margin")
    }
    return TABLE.assign(**cells).to_csv(index=False, sep=";")


EVERYDAY = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "byte-order mark": "\ufeff" + TABLE[["sales", "margin"]].to_csv(index=False, quoting=1),
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n  \n", 5) + "\n\n",
    "windows and old mac": CLEAN.replace("\n", "\r\n", 9).replace("\nshop 4", "\rshop 4"),
    "padded": CLEAN.replace(",", " , \xa0"),
    "quoted": TABLE.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "padded quotes and inches": CLEAN.replace("shop 7", '"shop 7" ').replace("mall", 'mall 5"'),
    "commas in text": CLEAN.replace(",", ";").replace("shop ", "shop, no ").replace("name", "a, b"),
    "line break in a cell": CLEAN.replace("shop 7", '"shop\n""7"""'),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "row index": TABLE.to_csv(),
    "missing marks": CLEAN
    + "".join(f"x,{mark},1,y\n" for mark in ["NA", "n/a", "", " ", "NULL", "?"]),
    "excel errors": CLEAN + "x,#DIV/0!,1,y\nx,1,#VALUE!,y\n",
    "decimal commas": COMMAS,
    "decimal commas and grouping": grouped(".", ","),
    "title": "Shops\n\n" + CLEAN,
    "title with separators": "Shops, by size\nSource: a survey; 2026\n" + COMMAS,
    "padded title": "Shops,,,\n,,,\n" + CLEAN,
    "comments": '# exported, 5" disk\n# 2026\n' + CLEAN,
    "comment with as many fields": "# a, b, c, d\n" + CLEAN,
    "header that starts with #": "# " + CLEAN,
    "incomplete row below such a header": f"# {HEADER}\nx,,,y\n{BODY}",
    "sep line": "sep=:\n" + CLEAN.replace(",", ":"),
    "aligned with blanks": TABLE.drop(columns="name").to_string(index=False),
    "blanks, quotes and a comment": "# my shops\n" + TABLE.to_csv(index=False, sep=" "),
    "totals": CLEAN + TOTALS,
    "totals, then a footer": CLEAN + TOTALS + ",,,\nSource: a survey,,,\n",
    "totals first": f"{HEADER}\n{TOTALS}{BODY}",
}


@pytest.mark.parametrize("content", EVERYDAY.values(), ids=EVERYDAY)
def test_everyday_forms_give_the_clean_result(tmp_path, content):
    result = cluster(saved(tmp_path, content))
    assert result.columns == ["sales", "margin"]
    assert_clean(result)


SETTLED = {
    "quoted decimal commas": (TABLE.to_csv(index=False, decimal=","), "`decimal", {"decimal": ","}),
    "thousands": (grouped(",", "."), "`thousands=','`", {"thousands": ","}),
    "spaces": (grouped("\u202f", "."), "`thousands", {"thousands": " "}),
    "two headers": ("a,b,c,d\n" + CLEAN, "`skip_lines`", {"skip_lines": 1}),
    "units": (f"{HEADER}\n,EUR,%,\n{BODY}", "'EUR' at data row 1.*`skip_rows=1`", {"skip_rows": 1}),
    "blank line and units": (f"{HEADER}\n\n,EUR,%,\n{BODY}", "`skip_rows=1`", {"skip_rows": 1}),
    "no header": (BODY, "`header=False`", {"header": False}),
    "cp1252": (CLEAN.replace("mall", "café").encode("cp1252"), "`encoding", {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), "`encoding", {"encoding": "utf-16"}),
    "own mark": (CLEAN + "x,tbd,1,y\n", "'tbd' at data row 61.*`na_values`", {"na_values": "tbd"}),
}


@pytest.mark.parametrize(("content", "message", "options"), SETTLED.values(), ids=SETTLED)
def test_an_ambiguous_file_names_the_option_that_settles_it(tmp_path, content, message, options):
    path = saved(tmp_path, content)
    with pytest.raises(ValueError, match=message):
        cluster(path)
    assert_clean(cluster(path, **options))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1,234;1\n2,500;2\n3,750;4\n", "`decimal=','` or `thousands=','`"),
        ("a;b\n1,5;1.5\n2,5;2.5\n3,5;4.5\n", "`decimal=','` or `thousands=','`"),
        ("net sales\n1 200\n12 500\n3 000\n", "`thousands"),
        ("664159 550946\n665845 557965\n597173 575538\n", "`separator=' '`.*`header=False`"),
        ("a,b\nx,1.5,2\ny,2.5,3\nz,4.5,9\n", "has 2 fields, but a line has 3"),
        ("a b\n" + "1  2\n" * 300 + "3\n", "has 2 fields, but a line has 1"),
    ],
    ids=["grouping", "mixed marks", "spaces", "no header", "short header", "short line"],
)
def test_file_with_several_readings_raises_value_error(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        cluster(saved(tmp_path, content))


@pytest.mark.parametrize(
    "content",
    ["1\t2\n1\t\t3\n9\t8\n9\t9\n", " 1  2\n 1  3\n90 80\n90 99\n", "1 2\n1 3\n9 8\n9 9\n5 \n"],
)
def test_space_separator_splits_at_runs_of_blanks(tmp_path, content):
    result = gpukm.cluster(saved(tmp_path, content), 2, header=False, separator=" ")
    assert result.labels.dropna().tolist() == [0, 0, 1, 1]


def test_a_designs_centre_point_is_no_total(tmp_path):
    path = saved(tmp_path, "a,b\n" + "1,1\n1,-1\n-1,1\n-1,-1\n" * 2 + "0,0\n")
    assert sum(cluster(path).sizes) == 9


def test_points_that_may_mark_thousands_are_not_guessed(tmp_path):
    path = saved(tmp_path, "rent;rooms\n950;1\n1.020;2\n2.315;4\nNA;3\n")
    with pytest.raises(ValueError, match=r"'rent' has '950', '1\.020', so its points"):
        cluster(path)
    for options, mean in [
        ({"decimal": ",", "thousands": "."}, 4285),
        ({"thousands": ","}, 953.335),
    ]:
        assert cluster(path, **options).profile().rent_mean.sum() == pytest.approx(mean)
    assert cluster(saved(tmp_path, "rent;rooms\n950;1\n1.02;2\n2.315;4\n")).k == 3


@pytest.mark.parametrize("name", ["a.xls", "a.json", "a.csv.zip"])
def test_other_formats_are_not_taken_for_text(tmp_path, name):
    with pytest.raises(ValueError, match="files are not read"):
        cluster(saved(tmp_path, CLEAN, name))


@pytest.mark.parametrize("cell", ["12O4.5", "#OOPS", "<5", "1 204.5", "0x1F", "1_000"])
def test_one_bad_cell_stops_the_run(tmp_path, cell):
    path = saved(tmp_path, CLEAN.replace(SALES, cell))
    with pytest.raises(ValueError, match=f"'sales' has '{cell}' at data row 8"):
        cluster(path)
    assert cluster(path, exclude=["sales"]).columns == ["margin"]


PREFIXED = ["${}", "-${}", "EUR {}", "XOF -{}", "usd{}", "R$ {}", "Rs. {}", "≥{}", "({})"]
PREFIXED += ['="{}"', "\u200b{}", "[{}]", "{}D+00", "{} ± 3", "{} L/100km"]
SUFFIXES = ["%", "-", " €", "mm", " kg", "KG", "K", " Months", " sq ft", "°C", " m²", "km/h", "円"]


@pytest.mark.parametrize("form", PREFIXED + ["{}" + suffix for suffix in SUFFIXES])
def test_a_column_of_dressed_numbers_does_not_drop_out_silently(form):
    for sales in (TABLE.sales, TABLE.sales.astype(int)):
        with pytest.raises(ValueError, match=r"'sales' has .* at row 0"):
            cluster(TABLE.assign(sales=sales.map(form.format)))


@pytest.mark.parametrize("form", ["shop {}", "INV{}", "N{}AA", "{} Main St", "3fa{}e", "2020-{}"])
def test_names_with_digits_are_text(form):
    result = cluster(TABLE.assign(name=TABLE.index.map(form.format)))
    assert result.left_out["name"] == "text"


@pytest.mark.parametrize("rows", [slice(0, 1200), slice(1800, 3000), slice(None, None, 3)])
def test_the_majority_of_all_batches_tells_text_from_faulty_numbers(monkeypatch, rows):
    monkeypatch.setattr("gpukm.analysis.tables.base.BATCH_ROWS", 900)
    table, is_few = shops(3000)[0], np.zeros(3000, bool)
    is_few[rows] = True
    with pytest.raises(ValueError, match=f"'extra' has 'x' at row {is_few.argmax()}"):
        cluster(table.assign(extra=np.where(is_few, "x", "1.5")))
    assert cluster(table.assign(extra=np.where(is_few, "1.5", "x"))).left_out["extra"] == "text"


def test_one_remark_among_missing_marks_is_text():
    table = shops(3000)[0].assign(remark="NA")
    table.loc[7, "remark"] = "late"
    assert cluster(table).left_out["remark"] == "text"


def test_one_bad_cell_among_a_frames_numbers_stops_the_run():
    with pytest.raises(ValueError, match="'sales' has 'closed' at row 4"):
        cluster(TABLE.assign(sales=[*TABLE.sales[:4], "closed", *TABLE.sales[5:]]))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (HEADER + "\n", "no rows"),
        (CLEAN.replace(SALES, "1,2"), "has 4 fields, but a line has 5: 'shop 7"),
        (CLEAN.replace(SALES, "inf"), "'sales' has inf at data row 8"),
        (CLEAN.replace("street", '"street', 1), "unclosed quote"),
        ("a,b\nx,y\nz,w\n", "no numeric columns"),
        (bytes(range(256)), "not utf-8 text"),
    ],
    ids=range(8),
)
def test_broken_files_name_their_fault(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        cluster(saved(tmp_path, content))


def test_other_formats_give_the_clean_result(tmp_path):
    pytest.importorskip("openpyxl")
    TABLE.to_parquet(tmp_path / "a[1].parquet")
    TABLE.to_excel(tmp_path / "a.xlsx", index=False)
    np.save(tmp_path / "a.npy", np.asfortranarray(TABLE[["sales", "margin"]]))
    saved(tmp_path, gzip.compress(CLEAN.encode()), "A.CSV.GZ")
    (tmp_path / "parts").mkdir()
    TABLE[:25].to_parquet(tmp_path / "parts" / "0.parquet", index=False)
    TABLE[25:].to_parquet(tmp_path / "parts" / "1.parquet", index=False)
    for name in ("a[1].parquet", "a.xlsx", "a.npy", "A.CSV.GZ", "parts"):
        assert_clean(cluster(tmp_path / name))
        with pytest.raises(FileNotFoundError):
            cluster(tmp_path / f"no-{name}")


def test_sheets_titles_and_text_cells_in_workbooks(tmp_path):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame({"About": ["See the next sheet"]}).to_excel(book, index=False)
        TABLE.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        TABLE.to_excel(book, sheet_name="titled", index=False, startrow=2)
        book.sheets["titled"]["A1"] = "Shops"
        TABLE.to_excel(book, sheet_name="dirty", index=False)
        book.sheets["dirty"]["B61"] = "closed"
    with pytest.raises(ValueError, match="`sheet` picks another"):
        cluster(path)
    assert_clean(cluster(path, sheet="data"))
    assert_clean(cluster(path, sheet="titled", skip_lines=2))
    assert_clean(cluster(path, sheet="titled"))
    with pytest.raises(ValueError, match="'sales' has 'closed' at data row 60"):
        cluster(path, sheet="dirty")


def test_a_workbooks_cells_come_back_with_their_types_and_digits(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    mixed = [0.123456789012345, "NA", 1e-12, "7", True, "#DIV/0!"] * 10
    TABLE.assign(mixed=mixed).to_excel(path := tmp_path / "a.xlsx", index=False)
    cluster(path, exclude="mixed").write(path, out := tmp_path / "out.xlsx")
    before, after = (list(openpyxl.load_workbook(file).active.values) for file in (path, out))
    assert [row[:-1] for row in after] == before and [row[4] for row in before[1:]] == mixed
    tiny = gpukm.cluster(path, 3, columns=["mixed"], na_values=["True", "#DIV/0!"])
    assert tiny.profile().mixed_mean.tolist() == [0.123456789012345, 1e-12, 7]


def with_formula(path, saved_value, asks_to_calculate=True):
    """Cell E9 is a formula, stored with that XML as its type and value."""
    TABLE.assign(twice=2 * TABLE.sales).to_excel(plain := io.BytesIO(), index=False)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            cell = '<c r="E9"{}><f>2*B9</f>{}</c>'.format(*saved_value)
            text = re.sub('<c r="E9".*?</c>', cell, old.read(name).decode())
            new.writestr(name, text if asks_to_calculate else re.sub("<calcPr.*?>", "", text))
    return path


@pytest.mark.parametrize("saved_value", [("", ""), ("", "<v/>"), ("", "<v>0</v>")])
def test_a_formula_without_a_value_is_neither_missing_nor_erased(tmp_path, saved_value):
    pytest.importorskip("openpyxl")
    path, out = with_formula(tmp_path / "a.xlsx", saved_value), tmp_path / "out.xlsx"
    with pytest.raises(ValueError, match=r"cell E9 of a\.xlsx has no saved value"):
        cluster(path)
    assert_clean(result := cluster(path, exclude="twice"))
    with pytest.raises(ValueError, match="cell E9"):
        result.write(path, out)
    assert not out.exists()


@pytest.mark.parametrize(
    ("saved_value", "value"),
    [(("", "<v>7.5</v>"), 7.5), (("", "<v>0</v>"), 0), ((' t="str"', "<v></v>"), None)],
)
def test_a_formula_gives_its_saved_value(tmp_path, saved_value, value):
    openpyxl = pytest.importorskip("openpyxl")
    path = with_formula(tmp_path / "a.xlsx", saved_value, asks_to_calculate=False)
    cluster(path).write(path, out := tmp_path / "out.xlsx")
    assert openpyxl.load_workbook(out).active["E9"].value == value


AWKWARD = [
    "007",
    "=1+1",
    'a "b", c',
    " x\ny ",
    "1.50",
    "NA",
    "",
    "12345678901234567890",
    "猫",
    "1e3",
]


@pytest.fixture
def awkward(tmp_path):
    rows = [["", "sales", "margin", "note", "note"]]
    rows += [
        [row, f"{s:.2f}", m, AWKWARD[row % 10], "-"]
        for row, (_, s, m, _) in enumerate(TABLE.values)
    ]
    rows[3][1] = "NA"
    with (path := tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path, cluster(path, columns=["sales", "margin"])


def read_rows(path, **options):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, **options))


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
def test_text_output_keeps_every_cell(tmp_path, awkward, name, delimiter):
    path, result = awkward
    result.write(path, tmp_path / name, escape=False)
    written = read_rows(tmp_path / name, delimiter=delimiter)
    assert [row[:-1] for row in written] == read_rows(path)
    assert [row[-1] for row in written[:5]] == ["cluster", "0", "1", "", "2"]


FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\tx", "\r=1", " =1", "\uff1d1", "+1-555-0100", "-x"]
HARMLESS = ["-5", "+3.2", "-1e-5", "-.5", "-1.234,5", "-5%", "-$5", "-", "a=b", "'=1+1"]


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("out.tsv", "\t")])
@pytest.mark.parametrize("kind", ["str", "category"])
def test_a_spreadsheet_runs_nothing_in_text_output(tmp_path, name, delimiter, kind):
    table = TABLE.assign(name=pd.Series((FORMULAS + HARMLESS) * 3, dtype=kind))
    table, out = table.rename(columns={"sales": "=sales"}), tmp_path / name
    result = cluster(table, exclude="name")
    for write in (result.write, result.assign):
        with pytest.warns(UserWarning, match=r"apostrophe before it \(31 in all"):
            write(table, out)
        header, *rows = read_rows(out, delimiter=delimiter)
        assert header[:3] == ["name", "'=sales", "margin"]
        assert [row[0] for row in rows[:20]] == ["'" + text for text in FORMULAS] + HARMLESS
        assert [float(row[2]) for row in rows] == TABLE.margin.tolist()


@pytest.mark.filterwarnings("ignore:Text that a spreadsheet")
def test_escaped_output_can_be_assigned_and_is_not_escaped_twice(tmp_path):
    table = TABLE.assign(kind="@" + TABLE.kind).rename(columns={"sales": "+/- sales"})
    result, first, second = cluster(table, nominal="kind"), tmp_path / "a.csv", tmp_path / "b.csv"
    result.write(table, first)
    assert result.assign(first, second)["notes"] == []
    assert [row[:5] for row in read_rows(second)] == read_rows(first)
    assert pd.read_csv(second).cluster_2.tolist() == GROUP.tolist()


def test_text_stays_text_in_workbooks_and_parquet(tmp_path, awkward):
    openpyxl = pytest.importorskip("openpyxl")
    path, result = awkward
    result.write(path, tmp_path / "out.xlsx")
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active["D"][1:11]
    assert [cell.value for cell in cells] == [text or None for text in AWKWARD]
    assert "f" not in [cell.data_type for cell in cells]
    result.write(path, tmp_path / "out.parquet")
    notes = pyarrow.parquet.read_table(tmp_path / "out.parquet")["note"].to_pylist()
    assert notes[:10] == [text or None for text in AWKWARD]


def test_assigning_a_path_gives_numbers_only_where_nothing_is_lost(awkward):
    path, result = awkward
    assigned = result.assign(path)
    assert (assigned.sales[0], assigned.note[0]) == (TABLE.sales[0], "007")


def test_output_follows_the_inputs_decimal_mark(tmp_path):
    path = saved(tmp_path, COMMAS)
    cluster(path, decimal=",").assign(path, tmp_path / "out.csv", decimal=",")
    written = pd.read_csv(tmp_path / "out.csv", sep=";", decimal=",")
    assert written.sales.equals(TABLE.sales) and written.cluster_distance.max() < 1


def test_a_polars_table_is_written_with_its_categories(tmp_path):
    pl = pytest.importorskip("polars")
    table = pl.from_pandas(TABLE).with_columns(pl.col("kind").cast(pl.Categorical))
    result = cluster(table)
    for name, read in [("a.csv", pl.read_csv), ("a.parquet", pl.read_parquet)]:
        result.write(table, tmp_path / name)
        assert read(tmp_path / name).rows() == table.with_columns(result.labels).rows()


def test_bytes_are_written_as_text_only_if_they_are_text(tmp_path):
    result, out = cluster(TABLE), tmp_path / "out.csv"
    with pytest.warns(UserWarning, match="apostrophe"):
        result.write(TABLE.assign(raw=b"=1"), out)
    with pytest.raises(ValueError, match="cannot hold column 'raw'"):
        result.write(TABLE.assign(raw=b"\xff"), out)
    assert read_rows(out)[1][4] == "'=1"


def test_an_earlier_cluster_column_is_kept(tmp_path):
    table = TABLE.assign(cluster=9)
    assigned = cluster(table).assign(table)
    assert (assigned.cluster == 9).all() and assigned.cluster_2.tolist() == GROUP.tolist()


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    path, out = saved(tmp_path, CLEAN), saved(tmp_path, "old", "out.csv")
    result = cluster(path)
    path.write_text(CLEAN + "late,1,1,mall\n")
    with pytest.raises(ValueError, match="has 61 rows, but 60 were"):
        result.write(path, out)
    assert out.read_text() == "old"
    assert {file.name for file in tmp_path.iterdir()} == {"shops.csv", "out.csv"}


@pytest.mark.parametrize("seed", range(5))
def test_random_cells_survive_a_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    marks = list("ab ,;\t|\"'\n#\\é0")
    texts = ["".join(rng.choice(marks, rng.integers(8))) for _ in range(60)]
    separator = ",;\t|"[seed % 4]
    path = tmp_path / "in.csv"
    TABLE.assign(name=texts).to_csv(path, index=False, sep=separator)
    result = cluster(path, columns=["sales", "margin"])
    assert_clean(result)
    result.write(path, tmp_path / "out.csv", escape=False)
    assert [row[0] for row in read_rows(tmp_path / "out.csv")[1:]] == texts


def test_levels_that_differ_by_an_apostrophe_stay_apart():
    table = TABLE.assign(name=np.resize(["=a", "'=a"], len(TABLE)))
    assert cluster(table, nominal="name").variables[-1].levels == ["'=a", "=a"]
