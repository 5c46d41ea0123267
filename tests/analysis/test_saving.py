import io
import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.datasets import make_circles

import gpukm
from gpukm.analysis.saving import FORMAT_VERSION
from tests.analysis.conftest import shops

TABLE, GROUP = shops()
X = TABLE[["sales", "margin"]] / [1000, 0.1]
SAVED = Path(__file__).parent / "saved"
ESTIMATORS = {
    "AgglomerativeClustering": {"n_clusters": 3},
    "BisectingKMeans": {"n_clusters": 3, "random_state": 0},
    "GaussianMixture": {"n_components": 3, "random_state": 0, "outlier_component": True},
    "KMeans": {"n_clusters": 3, "init": X[:4].drop(2).to_numpy()},
    "MiniBatchGaussianMixture": {"n_components": 3, "random_state": 0, "covariance_type": "diag"},
    "MiniBatchKMeans": {"n_clusters": 3, "random_state": 0},
    "SelfOrganizingMap": {"grid": (1, 3)},
}
RESULTS = {
    "kmeans": {"nominal": ["kind"], "missing": "impute"},
    "mixture": {"ordinal": {"kind": ["kiosk", "street", "mall"]}, "scale": "robust"},
    "ward": {},
}


def fitted(name):
    return getattr(gpukm, name)(**ESTIMATORS[name]).fit(X)


def clustered(method):
    return gpukm.cluster(TABLE, [2, 3, 4], method=method, **RESULTS[method])


def outputs(model):
    """What a saved file must go on giving."""
    if hasattr(model, "assign"):
        return model.assign(TABLE[:8]).filter(like="cluster").to_numpy(float)
    if hasattr(model, "cut"):
        return model.cut(5)
    scores = model.score_samples(X[:8]) if hasattr(model, "means_") else model.transform(X[:8])
    return np.column_stack([model.predict(X[:8]), scores])


@pytest.fixture
def reload(tmp_path):
    def reload(model, **options):
        gpukm.save(model, tmp_path / "m.gpukm", **options)
        return gpukm.load(tmp_path / "m.gpukm")

    return reload


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    gpukm.save(fitted("KMeans"), path := tmp_path_factory.mktemp("saved") / "m.gpukm")
    return path.read_bytes()


def edited(content, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members["gpukm.json"])
    change(manifest, members)
    with zipfile.ZipFile(copy := io.BytesIO(), "w", compression) as archive:
        for name, data in (members | {"gpukm.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)
    return copy.getvalue()


def test_every_estimator_is_covered():
    classes = [name for name in gpukm.__all__ if hasattr(getattr(gpukm, name), "fit")]
    assert list(ESTIMATORS) == classes


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_estimator_comes_back_whole(reload, name):
    model = fitted(name)
    loaded = reload(model)
    assert type(loaded) is type(model) and vars(loaded).keys() == vars(model).keys()
    np.testing.assert_equal(loaded.get_params(), model.get_params())
    np.testing.assert_array_equal(outputs(loaded), outputs(model))
    assert loaded.feature_names_in_.tolist() == ["sales", "margin"]
    assert reload(type(model)()).get_params() == type(model)().get_params()


@pytest.mark.parametrize("name", ["MiniBatchKMeans", "MiniBatchGaussianMixture"])
@pytest.mark.parametrize("seeded", [int, np.random.RandomState, np.random.default_rng])
def test_partial_fit_goes_on_after_loading(reload, name, seeded):
    model = getattr(gpukm, name)(3, random_state=seeded(0)).partial_fit(X[:30])
    loaded = reload(model)
    np.testing.assert_array_equal(*(outputs(m.partial_fit(X[30:])) for m in (loaded, model)))


@pytest.mark.parametrize("method", RESULTS)
def test_a_result_comes_back_whole(reload, method):
    result = clustered(method)
    for loaded in (reload(result), pickle.loads(pickle.dumps(result))):
        assert (repr(loaded), loaded.to_dict()) == (repr(result), result.to_dict())
        assert loaded.labels.tolist() == result.labels.tolist()
        pd.testing.assert_frame_equal(loaded.assign(TABLE), result.assign(TABLE))


def test_loaded_labels_cannot_be_misaligned(reload):
    table = TABLE.set_axis(range(59, -1, -1))
    labels = reload(gpukm.cluster(table, 3)).labels
    assert table.assign(cluster=labels).cluster.tolist() == GROUP.tolist()


def test_files_of_every_format_still_give_the_same_answers():
    for version in range(1, FORMAT_VERSION + 1):
        expected = json.loads((SAVED / str(version) / "expected.json").read_text())
        assert len(expected) >= 10
        for name, values in expected.items():
            model = gpukm.load(SAVED / str(version) / f"{name}.gpukm")
            np.testing.assert_allclose(outputs(model), values, rtol=1e-7, atol=1e-12, err_msg=name)
            assert repr(model)


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    (path := tmp_path / "m.gpukm").write_text("old")
    with pytest.raises(TypeError, match=r"KMeans\.init, a function"):
        gpukm.save(gpukm.KMeans(init=lambda X, k, random_state: X[:k]), path)
    with pytest.raises(TypeError, match="takes a gpukm estimator"):
        gpukm.save(type("KMeans", (gpukm.KMeans,), {})(), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_newer_file_asks_for_an_upgrade(tmp_path, content):
    path = tmp_path / "m.gpukm"
    path.write_bytes(edited(content, lambda manifest, _: manifest.update(format=99, model=0)))
    with pytest.raises(ValueError, match=r"format 99, from a newer gpukm.*upgrade"):
        gpukm.load(path)


def test_a_flipped_bit_or_a_cut_is_refused_or_harmless(tmp_path, content):
    path, rng = tmp_path / "m.gpukm", np.random.default_rng(0)
    path.write_bytes(content)
    intact, refused = vars(gpukm.load(path)), 0
    for place in rng.integers(len(content), size=300).tolist():
        flipped = bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :]
        path.write_bytes(content[:place] + (flipped if place % 5 else b""))
        try:
            np.testing.assert_equal(vars(gpukm.load(path)), intact)
        except ValueError as error:
            assert "is damaged" in str(error)
            refused += 1
    assert refused > 200


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest, _: manifest.update(model={"object": ["Popen", {"dict": {}}]}),
        lambda manifest, _: manifest.update(model=[1]),
        lambda _, members: members.update({"arrays/0.npy": npy([{}], allow_pickle=True)}),
        lambda _, members: members.update(
            {
                "arrays/0.npy": npy(np.zeros(1)).replace(
                    b"(1,), }" + b" " * 12, b"(1000000000000,), }"
                )
            }
        ),
    ],
    ids=["foreign class", "no model", "pickle", "huge array"],
)
def test_a_file_that_we_did_not_write_is_refused(tmp_path, content, change):
    (path := tmp_path / "m.gpukm").write_bytes(edited(content, change))
    with pytest.raises(ValueError, match="is damaged"):
        gpukm.load(path)


def read_arrays(path):
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
        return {name: np.load(io.BytesIO(archive.read(name))) for name in names}


@pytest.mark.parametrize("method", ["kmeans", "mixture", "bisecting", "som", "ward", "single"])
def test_saved_result_contains_no_input_rows(tmp_path, method):
    rows, _ = make_circles(80, factor=0.3, noise=0.01, random_state=0)
    result, path = gpukm.cluster(rows, 2, method=method, scale="none"), tmp_path / "m.gpukm"
    loadings = result.overview.biplot.loadings

    def count_recovered_rows():
        arrays = [array for array in read_arrays(path).values() if array.shape[1:] == (2,)]
        points = np.concatenate(arrays)
        points = np.concatenate([points, points @ loadings.T + rows.mean(axis=0)])
        return np.isclose(rows[:, None], points).all(axis=2).any(axis=1).sum()

    gpukm.save(result, path)
    assert count_recovered_rows() == 0
    gpukm.save(result, path, include_rows=True)
    assert count_recovered_rows() == len(rows)


def test_result_saved_without_rows_reports_but_does_not_assign_by_row(reload, tmp_path):
    rows, _ = make_circles(120, factor=0.3, noise=0.01, random_state=0)
    result = gpukm.cluster(rows, 2, method="single")
    assert reload(result, include_rows=True).assign(rows).cluster.equals(result.labels)
    loaded = reload(result)
    with pytest.raises(ValueError, match="include_rows=True"):
        loaded.assign(rows)
    loaded.report(tmp_path / "r.html")
    assert '"points": []' in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_saved_bisecting_result_omits_leaves_below_k(reload, dtype):
    rows = X.to_numpy(dtype)
    result = gpukm.cluster(rows, [3, 50], method="bisecting", scale="none")
    loaded = reload(result)
    assert loaded.k == 3 and loaded.assign(rows).cluster.equals(result.labels)
    estimator = loaded.fit.estimator
    centers = np.concatenate([estimator.cluster_centers_, *estimator._split_centers])
    assert not np.isclose(rows[:, None], centers).all(axis=2).any()


def test_format_1_result_keeps_its_points_and_leaf_means(reload):
    loaded = gpukm.load(SAVED / "1" / "result-ward.gpukm")
    for result in (loaded, reload(loaded, include_rows=True)):
        assert result.overview.biplot.points.shape == (60, 2)
        assert result.overview.tree.profile.means.shape == (50, 2)
        assert result.assign(TABLE).cluster.tolist() == GROUP.tolist()


def test_metadata_requests_survive_saving(reload):
    with sklearn.config_context(enable_metadata_routing=True):
        model = gpukm.KMeans(3).set_fit_request(sample_weight="weight").fit(X)
    assert reload(model).get_metadata_routing().fit.requests == {"sample_weight": "weight"}


@pytest.mark.parametrize("method", RESULTS)
def test_load_rejects_result_with_any_reshaped_array(tmp_path, method):
    gpukm.save(result := clustered(method), path := tmp_path / "m.gpukm", include_rows=True)
    content, arrays = path.read_bytes(), read_arrays(path)
    # The estimator's arrays come first, and it validates them itself.
    attributes = vars(result.fit.estimator).values()
    for name in list(arrays)[sum(isinstance(value, np.ndarray) for value in attributes) :]:
        for array in (arrays[name][None], arrays[name].astype(str)):
            update = {name: npy(array)}
            path.write_bytes(edited(content, lambda _, members, new=update: members.update(new)))
            with pytest.raises(ValueError, match="is damaged"):
                gpukm.load(path)


@pytest.mark.parametrize(
    "attributes",
    [
        {"tol": {"scalar": ["(5000,5000)f8", 1]}},
        {"tol": {"scalar": ["U100000000", "a"]}},
        {"predict": 1},
        {"n_features_in_": 5000},
        {
            "random_state": {
                "random_state": {
                    "dict": {
                        "bit_generator": "MT19937",
                        "state": {"dict": {"key": [1] * 624, "pos": 10**9}},
                    }
                }
            }
        },
    ],
    ids=["subarray dtype", "string dtype", "overridden method", "width", "generator position"],
)
def test_load_rejects_invalid_attribute(tmp_path, content, attributes):
    def update_attributes(manifest, _):
        manifest["model"]["object"][1]["dict"].update(attributes)

    (path := tmp_path / "m.gpukm").write_bytes(edited(content, update_attributes))
    with pytest.raises(ValueError, match="is damaged"):
        gpukm.load(path)


if __name__ == "__main__":  # writes the files of a new format: python -m tests.analysis.test_saving
    (folder := SAVED / str(FORMAT_VERSION)).mkdir(parents=True)
    models = {name: fitted(name) for name in ESTIMATORS}
    models |= {f"result-{method}": clustered(method) for method in RESULTS}
    for name, model in models.items():
        gpukm.save(model, folder / f"{name}.gpukm")
    answers = {name: outputs(model).tolist() for name, model in models.items()}
    (folder / "expected.json").write_text(json.dumps(answers) + "\n")
