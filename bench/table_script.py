"""What a user writes without gpukm: pandas, with scikit-learn, fastcluster or MiniSom.

Libraries are imported where they are used, so that each job pays only for its own.
"""

import json
import sys
from contextlib import suppress

import numpy as np
import pandas as pd


def read(path, columns=None):
    is_csv = str(path).endswith(".csv")
    return pd.read_csv(path, usecols=columns) if is_csv else pd.read_parquet(path, columns=columns)


def write(table, path):
    (table.to_csv if path.endswith(".csv") else table.to_parquet)(path, index=False)


def fits(method, X, ks):
    """A model and its labels for each k."""
    if method == "mixture":
        from sklearn.mixture import GaussianMixture

        models = [GaussianMixture(k, random_state=0) for k in ks]
        return [(model, model.fit_predict(X)) for model in models]
    if method in ("kmeans", "minibatch", "bisecting"):
        from sklearn.cluster import BisectingKMeans, KMeans, MiniBatchKMeans

        kind = {"kmeans": KMeans, "minibatch": MiniBatchKMeans, "bisecting": BisectingKMeans}
        models = [kind[method](k, random_state=0).fit(X) for k in ks]
        return [(model, model.labels_) for model in models]
    if method == "som":
        from minisom import MiniSom
        from sklearn.metrics import pairwise_distances_argmin

        maps = [MiniSom(*((2, 2) if k == 4 else (1, k)), X.shape[1], random_seed=0) for k in ks]
        for som in maps:
            som.train(X, min(10 * len(X), 10_000))
        nodes = [som.get_weights().reshape(-1, X.shape[1]) for som in maps]
        return [(centers, pairwise_distances_argmin(X, centers)) for centers in nodes]
    import fastcluster
    from scipy.cluster.hierarchy import fcluster

    is_stored = method in ("average", "complete")
    tree = (fastcluster.linkage if is_stored else fastcluster.linkage_vector)(X, method)
    return [(tree, fcluster(tree, k, "maxclust")) for k in ks]


def cubic_clustering(r_squared, scales, n, k):
    for p in range(min(len(scales), k - 1), 0, -1):
        u = scales / (scales[:p].prod() / k) ** (1 / p)
        if u[p - 1] >= 1:
            break
    left = np.r_[1 / (n + u[:p]), u[p:] ** 2 / (n + u[p:])].sum() / (u**2).sum()
    expected = 1 - left * (n - k) ** 2 / n * (1 + 4 / n)
    return np.log((1 - expected) / (1 - r_squared)) * (n * p / 2) ** 0.5 / (0.001 + expected) ** 1.2


def cluster(
    path, ks, method="kmeans", columns=None, sample=10_000, out=None, model=None, plot=None
):
    from sklearn.metrics import silhouette_score
    from sklearn.preprocessing import StandardScaler

    table = read(path, columns)
    numbers, scaler = table.select_dtypes("number").dropna(), StandardScaler()
    X = scaler.fit_transform(numbers)
    n, total, lines, found = len(X), X.size, [], fits(method, X, ks)
    scales = np.sqrt(np.linalg.eigvalsh(np.cov(X.T)))[::-1]
    for k, (fit, labels) in zip(ks, found, strict=True):
        if (within := getattr(fit, "inertia_", None)) is None:
            sums = np.array([np.bincount(labels, column) for column in X.T])
            within = total - (sums**2 / np.maximum(np.bincount(labels), 1)).sum()
        line = {"k": k, "within_ss": within, "r_squared": 1 - within / total}
        if method == "mixture":
            line["bic"] = fit.bic(X)
        else:
            line["pseudo_f"] = (total - within) / (k - 1) / (within / (n - k))
            line["ccc"] = cubic_clustering(line["r_squared"], scales, n, k)
        with suppress(ValueError):  # the sample may miss all but one cluster
            line["silhouette"] = silhouette_score(X, labels, sample_size=sample, random_state=0)
        lines.append(line)
    best = int(np.argmax([line["ccc"] if "ccc" in line else -line["bic"] for line in lines]))
    fit, labels = found[best]
    profile = numbers.groupby(labels).agg(["mean", "std"])
    if out:
        write(table.assign(cluster=pd.Series(labels, numbers.index, "Int32")), out)
    if model:
        import joblib

        joblib.dump((scaler, fit), model)
    if plot:
        draw(numbers, X, labels, lines, plot)
    return {"k": ks[best], "comparison": lines, "profile": profile.to_numpy().tolist()}


def draw(numbers, X, labels, lines, path):
    import matplotlib.pyplot as plt
    from sklearn.decomposition import PCA
    from sklearn.metrics import silhouette_samples

    figure, panels = plt.subplots(3, 4, figsize=(14, 9), layout="constrained")
    panels, comparison = iter(panels.flat), pd.DataFrame(lines)
    for name in ("within_ss", "ccc", "pseudo_f", "silhouette"):
        next(panels).plot(comparison.k, comparison[name])
    next(panels).scatter(*PCA(2).fit_transform(X[:5000]).T, c=labels[:5000], rasterized=True)
    values = silhouette_samples(X[:2000], labels[:2000])
    next(panels).fill_betweenx(range(len(values)), values[np.lexsort((values, labels[:2000]))])
    for (name, column), panel in zip(numbers.items(), panels, strict=True):
        panel.boxplot([group for _, group in column.groupby(labels)], showfliers=False)
        panel.set_title(name)
    figure.savefig(path)


def assign(model, path, out):
    import joblib

    (scaler, fit), table = joblib.load(model), read(path)
    numbers = table[scaler.feature_names_in_].dropna()
    distances = fit.transform(scaler.transform(numbers))
    table["cluster"] = pd.Series(distances.argmin(axis=1), numbers.index, "Int32")
    table["cluster_distance"] = pd.Series(distances.min(axis=1), numbers.index)
    write(table, out)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
