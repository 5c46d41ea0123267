"""k-means workloads. X is a NumPy array or an array of `runtime.xp`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpukm.benchmark.datasets import sample_rows
from gpukm.benchmark.oracles import check_labels
from gpukm.benchmark.peers import kmeans_gpu, kmeans_host
from gpukm.benchmark.records import GPUKM, Contender, Verdict, Work, Workload
from gpukm.benchmark.runtime import Runtime
from gpukm.estimators.kmeans import KMeans
from gpukm.estimators.minibatch import MiniBatchKMeans
from gpukm.inputs import to_host

ITERATIONS = 20
_ESTIMATORS = {"KMeans": KMeans, "MiniBatchKMeans": MiniBatchKMeans}
_INERTIA_TOLERANCE = 1e-4  # Relative, between `inertia_` and the float64 oracle.
# From one start, paths diverge only by rounding and by the handling of empty clusters.
_MAX_HOST_INERTIA_RATIO = 1.02
_MAX_GPU_INERTIA_RATIO = 1.05  # flashlib rounds to TF32.


def make_lloyd_workload(runtime: Runtime, X: Any, k: int) -> Workload:
    """Return up to `ITERATIONS` Lloyd iterations from random rows, on resident data."""
    rows = runtime.to_device(X)
    model = _make_fixed_start_model(runtime, X, k, max_iter=ITERATIONS)
    iterations = model.fit(rows).n_iter_  # gpukm stops once no row moves; peers then run as few.
    peers = kmeans_gpu if runtime.is_gpu else kmeans_host
    contenders = peers.list_lloyd_peers(rows, runtime.to_device(model.init), iterations)
    return _make_fixed_start_workload(runtime, "Lloyd", rows, model, contenders)


def make_streaming_workload(runtime: Runtime, X: np.ndarray, k: int, iterations: int) -> Workload:
    """Return Lloyd iterations on a GPU that may hold a quarter of the host array X."""
    model = _make_fixed_start_model(runtime, X, k, max_iter=iterations, memory_limit=X.nbytes // 4)
    start = runtime.to_device(model.init)
    contenders = kmeans_gpu.list_streaming_peers(X, start, model.fit(X).n_iter_)
    return _make_fixed_start_workload(runtime, "Streamed Lloyd", X, model, contenders)


def make_default_fit_workload(
    runtime: Runtime,
    X: Any,
    k: int,
    estimator_name: str = "KMeans",
    *,
    seeds: Sequence[int] = (0,),
    max_inertia_ratio: float = 1.25,
) -> Workload:
    """Return a fit of `estimator_name` with default parameters for each of `seeds`.

    The check fails if the summed inertia exceeds `max_inertia_ratio` times any peer's.
    """
    rows = runtime.to_device(X)
    estimator = _ESTIMATORS[estimator_name]
    if runtime.is_gpu and estimator is KMeans:
        peers = kmeans_gpu.list_default_fit_peers(rows, k, seeds)
    else:
        peers = kmeans_host.list_default_fit_peers(to_host(X), k, estimator_name, seeds)
        if runtime.is_gpu:  # No GPU peer has mini-batch k-means.
            peers = [replace(peer, name=f"{peer.name} (CPU)") for peer in peers]

    def fit() -> list[Any]:
        return [
            estimator(k, random_state=seed, backend=runtime.backend).fit(rows) for seed in seeds
        ]

    def check(models: list[Any], peer_centers: Mapping[str, list[Any]]) -> Verdict:
        verdict = _check_fits(runtime, rows, models, peer_centers)
        for name, ratio in verdict.metrics["inertia_ratio"].items():
            _require_inertia_ratio(verdict, name, ratio, max_inertia_ratio)
        return verdict

    def count_work(models: list[Any]) -> Work:
        return _count_work(X, k, sum(_count_assigned_rows(model, len(X)) for model in models))

    return Workload(f"Default {estimator_name}.fit", fit, peers, check, count_work)


def make_predict_workload(runtime: Runtime, X: Any, k: int) -> Workload:
    """Return `predict` for the centers of the Lloyd workload, with a count of wrong labels."""
    rows = runtime.to_device(X)
    model = _make_fixed_start_model(runtime, X, k, max_iter=ITERATIONS).fit(rows)
    peers = kmeans_gpu if runtime.is_gpu else kmeans_host

    def check(labels: Any, peer_labels: Mapping[str, Any]) -> Verdict:
        verdict = Verdict()
        all_labels = {GPUKM: labels, **peer_labels}
        wrong_counts, _ = _run_oracle(runtime, rows, model.cluster_centers_, all_labels)
        _record_wrong_labels(verdict, wrong_counts)
        return verdict

    return Workload(
        "KMeans.predict",
        lambda: model.predict(rows),
        peers.list_predict_peers(rows, runtime.to_device(model.cluster_centers_)),
        check,
        lambda _: _count_work(X, k, len(X)),
    )


def compute_inertia(X: Any, centers: Any, backend: str = "auto") -> float:
    """Return the sum of squared distances from the rows of X to their nearest `centers`."""
    host_centers = np.asarray(to_host(centers), np.float64)
    if not np.isfinite(host_centers).all():
        return math.inf
    model = KMeans(len(host_centers), backend=backend)
    model.cluster_centers_ = host_centers
    return -model.score(X)


def _make_fixed_start_model(runtime: Runtime, X: Any, k: int, **options: Any) -> KMeans:
    return KMeans(k, init=to_host(sample_rows(X, k)), tol=0, backend=runtime.backend, **options)


def _make_fixed_start_workload(
    runtime: Runtime, name: str, rows: Any, model: KMeans, peers: Sequence[Contender]
) -> Workload:
    def check(fitted: KMeans, peer_centers: Mapping[str, Any]) -> Verdict:
        center_lists = {peer: [centers] for peer, centers in peer_centers.items()}
        verdict = _check_fits(runtime, rows, [fitted], center_lists)
        ratios = verdict.metrics["inertia_ratio"]
        reference = peers[0].name
        if reference in ratios:
            max_ratio = _MAX_GPU_INERTIA_RATIO if runtime.is_gpu else _MAX_HOST_INERTIA_RATIO
            _require_inertia_ratio(verdict, reference, ratios[reference], max_ratio)
        return verdict

    def count_work(fitted: KMeans) -> Work:
        return _count_work(rows, fitted.n_clusters, _count_assigned_rows(fitted, len(rows)))

    return Workload(name, lambda: model.fit(rows), peers, check, count_work)


def _check_fits(
    runtime: Runtime, rows: Any, models: Sequence[Any], peer_centers: Mapping[str, Sequence[Any]]
) -> Verdict:
    """Check the labels and inertia of `models`, and divide their inertia by each peer's."""
    verdict = Verdict(note=f"n_iter_ {', '.join(str(model.n_iter_) for model in models)}")
    wrong_count = 0.0
    for model in models:
        counts, inertia = _run_oracle(runtime, rows, model.cluster_centers_, {GPUKM: model.labels_})
        wrong_count += counts[GPUKM]
        verdict.require(
            math.isclose(model.inertia_, inertia, rel_tol=_INERTIA_TOLERANCE),
            f"inertia_ is {model.inertia_:.8g}, but float64 gives {inertia:.8g}",
        )
    _record_wrong_labels(verdict, {GPUKM: int(wrong_count)})
    total_inertia = sum(model.inertia_ for model in models)
    verdict.metrics["inertia_ratio"] = {
        name: total_inertia
        / sum(compute_inertia(rows, centers, runtime.backend) for centers in fits)
        for name, fits in peer_centers.items()
    }
    return verdict


def _run_oracle(
    runtime: Runtime, rows: Any, centers: np.ndarray, labels: Mapping[str, Any]
) -> tuple[dict[str, float], float]:
    converted = {name: runtime.to_xp(values) for name, values in labels.items()}
    return check_labels(runtime.xp, runtime.to_xp(rows), runtime.to_xp(centers), converted)


def _record_wrong_labels(verdict: Verdict, wrong_counts: dict[str, float]) -> None:
    verdict.metrics["wrong_labels"] = wrong_counts
    verdict.require(wrong_counts[GPUKM] == 0, f"{wrong_counts[GPUKM]} labels are wrong")


def _require_inertia_ratio(verdict: Verdict, peer: str, ratio: float, max_ratio: float) -> None:
    problem = f"the inertia is {ratio:.4f} times that of {peer}; the limit is {max_ratio}"
    verdict.require(ratio <= max_ratio, problem)


def _count_assigned_rows(model: Any, row_count: int) -> int:
    """Return the row assignments of the fit's iterations and its final labels, without seeding."""
    if isinstance(model, MiniBatchKMeans):
        return model.n_steps_ * min(model.batch_size, row_count) + row_count
    return (model.n_iter_ + 1) * row_count


def _count_work(X: Any, k: int, assigned_row_count: int) -> Work:
    value_count = assigned_row_count * X.shape[1]
    return Work(value_count * X.dtype.itemsize, 2 * value_count * k)
