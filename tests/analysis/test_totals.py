import numpy as np
import pandas as pd
import pytest

import gpukm
from gpukm.analysis.totals import find_summaries
from tests.samples import three_blobs


def shops(n):
    table = pd.DataFrame(three_blobs(n)[0].round(2) + 20, columns=["sales", "staff"])
    return table.assign(rate=(table.sales / table.staff).round(3))


def found(table):
    return find_summaries(np.array(table, float).T, np.ones(len(table), bool), lambda row: [])


@pytest.mark.parametrize("n", [12, 90, 6000])
@pytest.mark.parametrize("added", [["total"], ["total", "mean"], ["mean", "total"]])
def test_totals_with_a_ratio_and_means_beside_them(n, added):
    table = shops(n)
    total = table.sum()
    total["rate"] = total.sales / total.staff
    rows = {"total": total, "mean": table.mean().round(2)}
    assert found([*table.values, *map(rows.get, added)]) == list(range(n, n + len(added)))
    assert found([total, *table.values]) == [0]


def test_a_frames_totals_get_no_cluster_but_assign_labels_every_row():
    table = shops(90)
    table.loc[90] = table.sum()
    result = gpukm.cluster(table)
    assert list(result.sizes) == [30, 30, 30]
    assert "The totals in row 90 got no cluster." in result.notes
    assert result.assign(table).cluster.notna().all()


@pytest.mark.parametrize("factor", [1, 0.01, 7, 123.4])
def test_row_that_sums_one_column_is_a_total_only_if_labeled(factor):
    table = pd.DataFrame({"share": [50, 12, 10, 9, 8, 6, 5], "price": [3, 9, 4, 7, 1, 8, 5]})
    table["share"] *= factor
    for label, row_count in [("Acme", 7), ("Grand total", 6)]:
        named = table.assign(name=[label, *"bcdefg"])
        for source in (named, named.set_index("name")):
            assert sum(gpukm.cluster(source, 2, columns=["share", "price"]).sizes) == row_count


def test_real_rows_that_happen_to_add_up_are_kept():
    assert found(np.array([[1, 1, 2, 1, 1, 6, 9, 4]]).T) == []
    assert found(2.0 ** np.arange(14)[:, None]) == []
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = rng.integers([6, 1], [15, 12])
        assert found(rng.normal(size=shape)) == found(rng.poisson(1, shape)) == []
