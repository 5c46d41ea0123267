"""Which columns `cluster` uses, and the values that it reads from them."""

import datetime

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import gpukm
from tests.analysis.conftest import shops

TABLE = shops(30)[0]
IDENTIFIERS = ["customerid", "USERID", "id_customer", "idCliente", "o_custkey", "barcode", "jobid"]
MEASUREMENTS = ["amountpaid", "uric_acid", "maxbid", "idle", "lines_of_code", "number_of_visits"]


def cluster(table, k=2, **options):
    return gpukm.cluster(table, k, n_init=1, **options)


def test_identifiers_are_told_from_measurements_by_name():
    rng = np.random.default_rng(0)
    columns = {name: rng.integers(10**5, 10**6, 30) for name in IDENTIFIERS + MEASUREMENTS}
    assert cluster(pd.DataFrame(columns)).columns == MEASUREMENTS


def test_repeated_and_hierarchical_indexes_are_left_out(tmp_path):
    nested = TABLE.set_axis(pd.MultiIndex.from_arrays([np.arange(30) // 3, np.arange(30) % 3]))
    nested.to_csv(path := tmp_path / "in.csv")
    for table in (path, nested.reset_index(), pd.concat([TABLE, TABLE]).reset_index()):
        assert cluster(table).columns == ["sales", "margin"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_column_constant_up_to_rounding_does_not_affect_labels(dtype):
    shares = np.random.default_rng(0).dirichlet([1, 1, 1], 30).astype(dtype)
    table = TABLE.assign(total=shares.sum(axis=1))
    assert table.total.nunique() > 1
    assert cluster(table).left_out["total"] == "constant"
    named = cluster(table, 3, columns=["sales", "margin", "total"])
    assert named.labels.equals(cluster(TABLE, 3).labels)


@pytest.mark.parametrize("form", ["square", "lower", "upper", "indexed"])
def test_distance_matrix_is_not_scaled_as_measurements(form):
    points = np.random.default_rng(0).normal(size=(12, 2))
    table = pd.DataFrame(cdist(points, points).round(2)).add_prefix("site_")
    if form == "indexed":
        table = table.reset_index().assign(name="a site")
    elif form != "square":
        table = table.where(np.tri(12, dtype=bool) if form == "lower" else np.tri(12).T > 0)
    with pytest.raises(ValueError, match="matrix of distances"):
        cluster(table)
    if form == "square":
        assert any("distances" in note for note in cluster(table, columns=list(table)).notes)
        assert cluster(table + np.eye(12)).k == 2


@pytest.mark.parametrize(
    "levels",
    [
        ["1st", "2nd", "3rd"],
        ["<40", "40-59", "60+"],
        ["<18", ">=18"],
        ["1A", "1B", "2A"],
        [f"{1970 + index // 4} Q{index % 4 + 1}" for index in range(30)],
    ],
    ids=lambda levels: levels[0],
)
def test_categories_with_digits_are_left_out(levels):
    assert cluster(TABLE.assign(group=np.resize(levels, 30))).left_out["group"] == "text"


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["12.5%", "-3 %"], [0.125, -0.03]),
        (["$1,200.50", "($3)"], [1200.5, -3]),
        (["-$1,200", "5"], [-1200, 5]),
        (["7.5 \u20ac", "8\xa0\u20ac"], [7.5, 8]),
        (["EUR 5", "EUR -6"], [5, -6]),
        (["0:01:30", "2 days 01:00:00.5"], [90, 176400.5]),
        (pd.to_timedelta([1.5, -2], "min"), [90, -120]),
        ([datetime.time(1), datetime.time(0, 0, 5)], [3600, 5]),
    ],
    ids=lambda values: str(values[0]),
)
def test_named_column_is_read_in_its_unit(tmp_path, cells, expected):
    table = pd.DataFrame({"amount": list(cells) * 2})
    result = cluster(table, columns="amount")
    assert result.profile().amount_mean.tolist() == pytest.approx(expected)
    result.write(table, path := tmp_path / "out.csv", escape=False)
    gpukm.save(result, tmp_path / "m.gpukm")
    assert gpukm.load(tmp_path / "m.gpukm").assign(path).cluster_2.tolist() == [0, 1, 0, 1]


def test_percentages_are_read_with_decimal_commas(tmp_path):
    (path := tmp_path / "in.csv").write_text("rate;name\n1,5 %;a\n20,25 %;b\n")
    assert cluster(path, columns="rate").profile().rate_mean.tolist() == [0.015, 0.2025]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5%", "5"], "with and without the unit '%'"),
        (["$5", "\u20ac5"], "convert it to one unit"),
        (["1,200 \u20ac", "5 \u20ac"], "`thousands"),
        (["\u20ac950", "\u20ac1.020"], "may mark thousands"),
        (["1:30", "2:45"], "not a number"),
    ],
)
def test_ambiguous_unit_raises_value_error(cells, message):
    with pytest.raises(ValueError, match=message):
        cluster(pd.DataFrame({"amount": cells}), columns="amount")


@pytest.mark.parametrize("fitted", [[5, 9], ["$5", "$9"]])
def test_assign_rejects_another_unit(fitted):
    result = cluster(pd.DataFrame({"amount": fitted}), columns="amount")
    with pytest.raises(ValueError, match="'5%' at row 0"):
        result.assign(pd.DataFrame({"amount": ["5%"]}))
