import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.cluster import hierarchy
from sklearn import metrics, preprocessing
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA

import gpukm
from gpukm.analysis.methods import METHODS
from tests.analysis.conftest import MEASUREMENTS, shops
from tests.samples import same_partition, three_blobs


def test_a_mixture_finds_the_three_penguin_species(penguins, penguin_mixture):
    result = penguin_mixture
    assert (result.k, result.chosen_by, result.columns) == (3, "bic", MEASUREMENTS)
    assert result.left_out == {"species": "text", "island": "text", "sex": "text", "year": "years"}
    kept = result.labels.notna()
    assert np.flatnonzero(~kept).tolist() == [3, 271]
    assert metrics.adjusted_rand_score(penguins.species[kept], result.labels[kept]) >= 0.95


@pytest.mark.parametrize("scale", ["standard", "minmax", "robust", "none"])
def test_likelihoods_are_in_original_units(scale):
    table = gpukm.cluster(load_iris().data, [1, 2], method="mixture", scale=scale).comparison
    np.testing.assert_allclose(table.log_likelihood, [-379.9146, -214.3547], atol=0.01)
    assert table.bic[1] == pytest.approx(2 * 214.3547 + 29 * np.log(150), abs=0.02)
    assert table.aicc[1] == pytest.approx(2 * 214.3547 + 58 + 58 * 30 / 120, abs=0.02)


def test_ward_criteria_match_the_iris_reference():
    result = gpukm.cluster(load_iris().data, range(2, 5), method="ward", scale="none")
    table = result.comparison
    np.testing.assert_allclose(table.r_squared, [0.7726, 0.8836, 0.9137], atol=1e-4)
    np.testing.assert_allclose(table.pseudo_f, [502.8, 558.1, 515.1], atol=0.1)
    np.testing.assert_allclose(table.ccc, [3.833, 4.329, 3.987], atol=1e-3)
    assert table.picked_by.tolist() == ["silhouette, elbow", "pseudo_f, ccc", ""]
    assert (result.k, result.chosen_by) == (3, "ccc")


@pytest.mark.parametrize(
    ("scale", "scaler"),
    [
        ("standard", preprocessing.StandardScaler()),
        ("minmax", preprocessing.MinMaxScaler()),
        ("robust", preprocessing.RobustScaler()),
        ("none", preprocessing.FunctionTransformer()),
    ],
)
def test_criteria_and_profile_describe_the_labels(penguins, scale, scaler):
    result = gpukm.cluster(penguins, 3, scale=scale, n_init=1)
    kept = penguins.assign(cluster=result.labels).dropna(subset="cluster")
    X, labels = scaler.fit_transform(kept[MEASUREMENTS].to_numpy()), kept.cluster.to_numpy(int)
    line = result.comparison.iloc[0]
    within = sum(np.square(X[labels == c] - X[labels == c].mean(0)).sum() for c in range(3))
    assert line.within_ss == pytest.approx(within)
    assert line.pseudo_f == pytest.approx(metrics.calinski_harabasz_score(X, labels))
    assert line.silhouette == pytest.approx(metrics.silhouette_score(X, labels))
    assert not line.silhouette_sampled
    groups, profile = kept.groupby("cluster"), result.profile()
    assert result.sizes == groups.size().tolist() == sorted(profile["size"], reverse=True)
    np.testing.assert_allclose(profile.body_mass_g_mean, groups.body_mass_g.mean())
    np.testing.assert_allclose(profile.bill_depth_mm_std, groups.bill_depth_mm.std())
    boxes = result.overview.profile.quantiles
    np.testing.assert_allclose(boxes[:, 0, 1], groups.bill_length_mm.quantile(0.25))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_groups_and_assigns_them_again(method):
    table, group = shops()
    result = gpukm.cluster(table, range(2, 5), method=method)
    assert (result.k, result.labels.tolist()) == (3, group.tolist())
    assert result.assign(table[table.columns[::-1]]).cluster.tolist() == group.tolist()
    assert not any("nearest" in note for note in result.notes)


def test_more_columns_than_rows():
    X = np.random.default_rng(0).normal(size=(12, 40)) + 3 * (np.arange(12) % 2)[:, None]
    result = gpukm.cluster(X, 2, scale=None)
    assert result.labels.tolist() == [0, 1] * 6
    assert result.comparison.ccc[0] == pytest.approx(
        gpukm.cubic_clustering_criterion(X, [0, 1] * 6)
    )
    np.testing.assert_allclose(result.overview.biplot.loadings, PCA(2).fit(X).components_.T)


def test_a_range_builds_one_tree(monkeypatch):
    fits, fit = [], gpukm.AgglomerativeClustering.fit
    monkeypatch.setattr(
        gpukm.AgglomerativeClustering, "fit", lambda self, X: fits.append(X) or fit(self, X)
    )
    gpukm.cluster(shops()[0], range(2, 7), method="average")
    assert len(fits) == 1


@pytest.mark.parametrize("method", ["ward", "single"])
def test_the_top_of_a_tree_holds_every_cut(method):
    X = np.random.default_rng(1).normal(size=(150, 3))
    tree = gpukm.cluster(X, 4, method=method, scale="none").overview.tree
    reference = hierarchy.linkage(X, method)
    np.testing.assert_allclose(tree.heights, reference[-49:, 2])
    for k in (1, 4, 17, 50):
        sizes = np.bincount(hierarchy.fcluster(reference, k, "maxclust"))[1:]
        found = np.bincount(tree.numbers[k - 1], tree.profile.sizes)
        assert found.tolist() == sorted(sizes, reverse=True)


def test_labels_stay_with_their_rows_in_every_kind_of_table():
    pl = pytest.importorskip("polars")
    table, group = shops()
    table.loc[5, "sales"] = np.nan
    expected = [None if row == 5 else label for row, label in enumerate(group.tolist())]
    indexed = table.set_axis(range(159, 99, -1))
    labels = gpukm.cluster(indexed, 3).labels
    assert labels.index.equals(indexed.index)
    assert pa.array(labels).to_pylist() == expected
    for given in (pl.from_pandas(table), pa.Table.from_pandas(table)):
        result = gpukm.cluster(given, 3)
        assert list(pa.array(result.labels).to_pylist()) == expected
        assigned = result.assign(given)
        assert type(assigned) is type(given)
        assert pa.table(assigned)["cluster"].to_pylist() == expected
    values = table[["sales", "margin"]].to_numpy()
    for given in (values, values.tolist(), np.ma.masked_invalid(values), values.astype(">f4")):
        assert pa.array(gpukm.cluster(given, 3).labels).to_pylist() == expected


def test_columns_that_are_not_measurements_are_left_out_with_a_reason():
    table, rng = shops()[0], np.random.default_rng(0)
    extra = {
        "Unnamed: 0": ("row numbers", np.arange(60) * 3),
        "n": ("row numbers", rng.permutation(60) + 1),
        "customerID": ("identifiers, by its name", rng.integers(10**6, size=60)),
        "area": (
            "codes with leading zeros",
            [f"{code:05}" for code in rng.integers(2000, size=60)],
        ),
        "Sample Number": ("identifiers, by its name", rng.integers(50, size=60)),
        "version": ("constant", 2.5),
        "cluster": ("an earlier clustering's output", rng.integers(3, size=60)),
        "cluster_distance": ("an earlier clustering's output", rng.random(60)),
        "opened": ("dates or times", pd.date_range("2020-01-01", periods=60)),
        "order_date": ("dates or times, by its name", rng.integers(43000, 46000, size=60)),
        "closed": ("text", "31.12.2020"),
        "is_open": ("true or false", rng.random(60) < 0.5),
        "floor": ("categories", pd.Categorical(rng.integers(3, size=60))),
        "nothing": ("empty", None),
        "rarely": ("missing in 95% of rows", [1.5, 2.5, 7.0] + [None] * 57),
    }
    table = table.assign(**{name: cells for name, (_, cells) in extra.items()})
    result = gpukm.cluster(table.assign(paid=rng.integers(99, size=60)), 2, n_init=1)
    assert result.columns == ["sales", "margin", "paid"]
    reasons = {name: reason for name, (reason, _) in extra.items()}
    assert result.left_out == {"name": "text", "kind": "text"} | reasons
    assert gpukm.cluster(table, 2, columns=["n", "version"]).columns == ["n", "version"]


def test_nominal_and_ordinal_distances_follow_their_definitions():
    table = pd.DataFrame({"colour": ["red", "red", "blue", "blue"], "size": ["S", "S", "L", "L"]})
    result = gpukm.cluster(
        table, 2, nominal="colour", ordinal={"size": ["S", "M", "L"]}, scale=None
    )
    assert result.profile()["colour=red"].tolist() == [1, 0]
    assert result.profile().size_mean.tolist() == [0, 2]
    new = pd.DataFrame({"colour": ["red", "blue", "green", "red"], "size": ["S", "S", "L", "M"]})
    with pytest.warns(UserWarning, match="No cluster has the level 'green'"):
        assigned = result.assign(new)
    assert assigned.cluster.tolist() == [0, 0, 1, 0]
    np.testing.assert_allclose(assigned.cluster_distance, [0, 1, 1, 1], atol=1e-12)
    with pytest.raises(ValueError, match="'XL' at row 0, which is not in its order"):
        result.assign(new.assign(size="XL"))


def test_a_level_is_the_same_as_an_int_a_float_or_text():
    result = gpukm.cluster(pd.DataFrame({"floor": [1, 1, 1, 2]}), 2, nominal=["floor"])
    for cells in ([2.0, 1.0], ["2.0", " 1"]):
        assigned = result.assign(pd.DataFrame({"floor": cells}))
        assert assigned.cluster.tolist() == [1, 0]
        assert assigned.cluster_distance.max() < 1e-12


def test_imputing_keeps_rows_and_is_repeated_by_assign():
    table, _ = shops()
    table.loc[0, "margin"] = table.loc[1, "kind"] = None
    table.loc[2, ["sales", "margin", "kind"]] = None
    result = gpukm.cluster(table, 3, nominal=["kind"], missing="impute")
    assert np.flatnonzero(result.labels.isna()).tolist() == [2]
    filled = table.fillna({"margin": table.margin.mean(), "kind": "kiosk"})
    distances = [result.assign(rows[:2]).cluster_distance for rows in (table, filled)]
    np.testing.assert_allclose(*distances)
    means = table.groupby(result.labels).margin.mean()
    np.testing.assert_allclose(result.profile().margin_mean, means)


@pytest.mark.parametrize("method", ["kmeans", "mixture"])
@pytest.mark.parametrize("scale", ["standard", "robust"])
def test_a_count_of_two_is_two_rows(method, scale):
    table = shops()[0].assign(count=np.arange(60) % 5)
    options = {"method": method, "scale": scale}
    weighted = gpukm.cluster(table, 3, counts="count", **options)
    repeated = gpukm.cluster(
        table.loc[table.index.repeat(table["count"])], 3, exclude="count", **options
    )
    assert weighted.labels.isna().tolist() == (table["count"] == 0).tolist()
    pd.testing.assert_frame_equal(weighted.comparison, repeated.comparison, rtol=1e-4)
    assert weighted.profile().weight.tolist() == repeated.sizes
    same = ["share", "sales_mean", "sales_std"]
    pd.testing.assert_frame_equal(weighted.profile()[same], repeated.profile()[same])


def test_weights_are_relative_and_the_profile_totals_them():
    table, group = shops()
    weights = np.random.default_rng(0).integers(1, 9, 60) / np.where(group == 2, 16, 1)
    small, large = (
        gpukm.cluster(table.assign(w=weights * c), 3, weights="w") for c in (1e-3, 1024)
    )
    pd.testing.assert_frame_equal(small.comparison, large.comparison)
    np.testing.assert_allclose(large.profile().weight, np.bincount(group, weights * 1024))
    lower, upper = small.overview.profile.quantiles[2, 0, [1, 3]]
    assert lower < table.sales[group == 2].median() < upper


@pytest.mark.parametrize("method", ["kmeans", "mixture"])
def test_large_weights_do_not_invent_clusters(method):
    rng = np.random.default_rng(0)
    blob = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"])
    blob["revenue"] = rng.lognormal(9, 1.2, 400).round()
    options = {"k": range(1, 5), "method": method, "n_init": 1}
    assert gpukm.cluster(blob, weights="revenue", **options).k == 1
    two = blob.add(np.outer(blob.index % 2, [12, 12, 0]))
    assert gpukm.cluster(two, weights="revenue", **options).k == 2
    equal = gpukm.cluster(two.assign(revenue=5000), 2, weights="revenue", method=method)
    plain = gpukm.cluster(two, 2, exclude="revenue", method=method)
    pd.testing.assert_frame_equal(equal.comparison, plain.comparison, rtol=1e-5)


def test_one_overwhelming_weight_cannot_choose_k():
    table = shops()[0].assign(w=[1e12] + [1] * 59)
    with pytest.raises(ValueError, match=r"counts as 1\.0 rows"):
        gpukm.cluster(table, weights="w", method="mixture")
    assert gpukm.cluster(table, 3, weights="w").k == 3


def test_a_lone_column_is_a_table_and_a_dict_is_not():
    pl = pytest.importorskip("polars")
    table, group = shops()
    for column in (table.sales, pl.Series(table.sales), pa.chunked_array([table.sales])):
        assert gpukm.cluster(column, 3).labels.tolist() == group.tolist()
    with pytest.raises(TypeError, match="dict"):
        gpukm.cluster(table.to_dict("list"), 3)


def test_assign_gives_distances_and_probabilities_for_every_row(penguins, penguin_mixture):
    assigned = penguin_mixture.assign(penguins)
    assert assigned.cluster.equals(penguin_mixture.labels)
    assert assigned[penguins.columns].equals(penguins)
    chances = assigned.dropna(subset="cluster").filter(like="probability")
    np.testing.assert_allclose(chances.sum(axis=1), 1)
    assert chances.to_numpy().argmax(axis=1).tolist() == assigned.cluster.dropna().tolist()
    one = penguin_mixture.assign(penguins[200:201])
    assert one.cluster_distance[200] == pytest.approx(assigned.cluster_distance[200])
    assert penguin_mixture.assign(penguins[3:4]).cluster.isna().all()
    with pytest.raises(ValueError, match="no column 'body_mass_g'"):
        penguin_mixture.assign(penguins.drop(columns="body_mass_g"))


def test_a_code_for_missing_values_is_remembered():
    table, _ = shops()
    table.loc[0, "sales"] = -999
    result = gpukm.cluster(table, 3, na_values=[-999])
    assert result.labels.isna().sum() == result.assign(table).cluster.isna().sum() == 1


@pytest.mark.parametrize("method", ["kmeans", "mixture"])
def test_one_blob_is_said_to_have_no_clusters(method):
    X = np.random.default_rng(0).normal(size=(300, 2)) @ [[1, 0.8], [0, 0.6]]
    assert "shows no" in gpukm.cluster(X, [2, 3], method=method, n_init=1).notes[0]
    assert gpukm.cluster(X, [1, 2, 3], method=method, n_init=1).k == 1


def test_a_best_k_at_the_edge_of_the_range_is_flagged():
    table = shops()[0]
    for ks, is_flagged in [([2, 3], True), ([3, 4], True), ([2, 3, 4], False), (3, False)]:
        assert any("edge" in note for note in gpukm.cluster(table, ks).notes) == is_flagged


@pytest.mark.parametrize("most_sums", [1, 4000, 10**6])
def test_silhouettes_of_a_range_match_those_of_each_k(monkeypatch, most_sums):
    monkeypatch.setattr("gpukm.analysis.samples._MOST_SUMS", most_sums)
    X, options = np.random.default_rng(0).random((120, 3)), {"scale": None, "n_init": 1}
    found = gpukm.cluster(X, range(2, 9), **options).comparison.silhouette
    labels = [gpukm.cluster(X, k, **options).labels for k in range(2, 9)]
    np.testing.assert_allclose(found, [metrics.silhouette_score(X, each) for each in labels])


def test_a_sampled_silhouette_is_marked_and_keeps_a_tiny_cluster(monkeypatch):
    monkeypatch.setattr("gpukm.analysis.samples._SILHOUETTE_ROWS", (300, 300))
    X = np.random.default_rng(0).normal(size=(5000, 2))
    X[:2] += 1000
    result = gpukm.cluster(X, 2, n_init=1)
    assert result.sizes == [4998, 2]
    assert result.comparison.silhouette_sampled[0]
    assert result.comparison.silhouette[0] > 0.99
    assert 1 in result.overview.biplot.labels


@pytest.mark.parametrize("factor", [1e-200, 1e100])
def test_origin_and_units_do_not_matter(factor):
    X, y = three_blobs(90)
    assert same_partition(gpukm.cluster(np.add(X, [1.7e9, 0]) * [1, factor], [2, 3, 4]).labels, y)


@pytest.mark.parametrize("method", METHODS)
def test_k_never_exceeds_the_distinct_rows(method):
    X = np.tile([[0.1, 5.3], [4.7, 1.1], [9.9, 7.7]], (10, 1))
    result = gpukm.cluster(X, range(2, 6), method=method)
    assert (result.sizes, result.comparison.k.tolist()) == ([10, 10, 10], [2, 3])
    assert "No k above 3 was tried: there are 30 usable rows, 3 of them distinct." in result.notes
    with pytest.raises(ValueError, match="3 of them distinct"):
        gpukm.cluster(X, 4, method=method)
    assert gpukm.cluster(X[::3], columns=[0, 1], method=method).sizes == [10]


@pytest.mark.parametrize("seed", range(10, 20))
def test_a_map_does_not_choose_more_nodes_than_distinct_rows(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(rng.integers(1, 6), rng.integers(1, 4)))
    X = points.repeat(rng.integers(1, 30, len(points)) + 1, axis=0)
    assert gpukm.cluster(X, columns=range(X.shape[1]), method="som").k <= len(points)


def test_the_seed_is_fixed_and_the_input_is_untouched():
    X = np.random.default_rng(0).random((200, 3))
    copy = X.copy()
    first, again, other = (gpukm.cluster(X, 9, n_init=1, **seed) for seed in ({}, {}, {"seed": 1}))
    assert first.labels.equals(again.labels) and not first.labels.equals(other.labels)
    assert (copy == X).all()


def test_data_beyond_the_memory_limit_gives_the_same_clusters(tmp_path, monkeypatch):
    monkeypatch.setattr("gpukm.analysis.tables.delimited._BLOCK_BYTES", 4096)
    monkeypatch.setattr("gpukm.analysis.samples._SILHOUETTE_ROWS", (100, 100))
    table, group = shops(3000)
    table.to_csv(path := tmp_path / "shops.csv", index=False)
    options = {"nominal": ["kind"], "n_init": 1}
    streamed = gpukm.cluster(path, 3, memory_limit="100kB", **options)
    assert streamed.labels.tolist() == group.tolist()
    pd.testing.assert_frame_equal(streamed.profile(), gpukm.cluster(table, 3, **options).profile())
    assert streamed.assign(path, memory_limit="100kB").cluster.tolist() == group.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "`k` must be a positive int"),
        ({"k": 2.5}, "`k` must be a positive int"),
        ({"k": 61}, "has 60 usable rows"),
        ({"k": range(1, 10**12)}, "The limit is 10,000"),
        ({"seed": -1}, "`seed` must be"),
        ({"method": "dbscan"}, "`method` must be one of"),
        ({"colums": ["sales"]}, "no option 'colums'"),
        ({"colums": ["sales"]}, "Did you mean `columns`"),
        ({"random_state": 0}, "Did you mean `seed`"),
        ({"n_clusters": 3}, "Did you mean `k`"),
        ({"n_components": 3, "method": "mixture"}, "Did you mean `k`"),
        ({"sep": ";"}, "Did you mean `separator`"),
        ({"ninit": 3}, "Did you mean `n_init`"),
        ({"metric": "cosine", "method": "mixture"}, "no option 'metric'"),
        ({"metric": "precomputed", "method": "average"}, "use gpukm.linkage"),
        ({"columns": ["sale"]}, "Did you mean 'sales'"),
        ({"columns": ["kind"]}, "'kiosk' at row 0, .* `nominal`"),
        ({"columns": []}, "no numeric columns"),
        ({"weights": "margin"}, "must not be negative, but 'margin' has -0.5.* at row 0"),
        ({"counts": "sales"}, "'sales' has fractions"),
        ({"counts": "sales", "weights": "sales"}, "not both"),
        ({"weights": "sales", "method": "ward"}, "takes no `weights`"),
        ({"nominal": ["kind"], "method": "mixture"}, "cannot model `nominal`"),
        ({"ordinal": {"kind": ["kiosk", "mall"]}}, "'street' at row 3"),
        ({"method": "som", "grid": (2, 2)}, "has 4 nodes, but `k` is 3"),
    ],
)
def test_bad_options_name_their_cause(options, message):
    with pytest.raises(ValueError, match=message):
        gpukm.cluster(shops()[0], **{"k": 3} | options)


@pytest.mark.parametrize("levels", [2, 5])
def test_a_mixture_does_not_split_on_the_values_of_a_rating(levels):
    rng, group = np.random.default_rng(0), np.arange(300) % 3 // 2
    X = np.column_stack([rng.normal(8 * group), rng.integers(levels, size=300)])
    result = gpukm.cluster(X, range(1, 6), method="mixture")
    assert result.labels.tolist() == group.tolist()


@pytest.mark.parametrize("structure", ["full", "diag", "spherical"])
def test_collapsed_components_do_not_choose_k_in_a_small_table(structure):
    group = np.arange(24) % 2
    X = np.random.default_rng(0).normal(8 * group[:, None], size=(24, 3))
    result = gpukm.cluster(X, [2, 5, 8], method="mixture", covariance_type=structure)
    assert result.labels.tolist() == group.tolist()


def test_silhouettes_do_not_depend_on_the_unit_of_weights_or_count_a_rows_own_copies():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=["a", "b"])
    plain = gpukm.cluster(table, 8).comparison.silhouette.item()
    for weights, tolerance in [(0.1, 1e-9), (1 + np.arange(60) * 1e-5, 0.01)]:
        weighted = gpukm.cluster(table.assign(w=weights), 8, weights="w")
        labels = weighted.labels.to_numpy(int)
        exact = gpukm.silhouette_score((table - table.mean()) / table.std(), labels)
        assert weighted.comparison.silhouette.item() == pytest.approx(exact, abs=tolerance)
        assert exact == pytest.approx(plain, abs=0.05)


@pytest.mark.parametrize("n", [9, 12])
def test_the_default_k_on_a_tiny_table(n):
    groups = 10 * np.eye(3, 2)[np.arange(n) % 3]
    noises = (np.random.default_rng(seed).normal(size=(n, 2)) for seed in range(8))
    assert [gpukm.cluster(groups + noise).k for noise in noises] == [3] * 8


def test_counts_are_rows_in_the_default_k_and_the_numbering():
    result = gpukm.cluster(pd.DataFrame({"a": [0, 5, 9.5], "n": [100, 200, 700]}), counts="n")
    assert result.labels.tolist() == [2, 1, 0]
