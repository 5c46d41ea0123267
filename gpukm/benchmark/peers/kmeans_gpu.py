"""k-means peers on a GPU, for CuPy arrays. Fits return their centers, and predictions labels."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

from gpukm.benchmark.records import Call, Contender

# flashlib has no stopping rule by default and would run 100 iterations, far past convergence.
FLASHLIB_DEFAULT_FIT_ITERATIONS = 20
_FLASHLIB_MODULES = ("flashlib", "torch", "triton")


def _to_tensor(array: Any, dtype_name: str) -> Any:
    torch = import_module("torch")
    return torch.from_dlpack(array).to(getattr(torch, dtype_name))


def _list_flashlib_precisions(prepare: Callable[[str], Call]) -> list[Contender]:
    """Return flashlib in float32 and in float16. The latter rounds X, outside the timed call."""
    make_peer = partial(Contender, modules=_FLASHLIB_MODULES, needs_warm_up=True)
    return [
        make_peer("flashlib", partial(prepare, "float32")),
        make_peer("flashlib (float16)", partial(prepare, "float16"), is_comparable=False),
    ]


def _make_cuml_model(k: int, **options: Any) -> Any:
    return import_module("cuml").KMeans(n_clusters=k, output_type="cupy", **options)


def list_lloyd_peers(X: Any, start: Any, iterations: int) -> list[Contender]:
    """Return peers that run `iterations` iterations from `start`."""
    k = len(start)

    def prepare_flashlib(dtype_name: str) -> Call:
        rows = _to_tensor(X, dtype_name)
        centers = _to_tensor(start, dtype_name)
        fit = partial(import_module("flashlib").flash_kmeans, max_iters=iterations, tol=0.0)
        # flashlib overwrites `init_centroids`, so each call gets a copy.
        return lambda: fit(rows, k, init_centroids=centers.clone())[1]

    def prepare_cuml() -> Call:
        model = _make_cuml_model(k, init=start, n_init=1, max_iter=iterations, tol=1e-30)
        return lambda: model.fit(X).cluster_centers_

    return [
        *_list_flashlib_precisions(prepare_flashlib),
        Contender("cuML", prepare_cuml, ["cuml"], needs_warm_up=True),
    ]


def list_default_fit_peers(X: Any, k: int, seeds: Sequence[int]) -> list[Contender]:
    """Return peers that choose their own start. Each answer is a list of centers for each seed."""

    def prepare_flashlib() -> Call:
        rows = _to_tensor(X, "float32")
        flash_kmeans = import_module("flashlib").flash_kmeans
        seed_generator = import_module("torch").cuda.manual_seed

        def fit(seed: int) -> Any:
            seed_generator(seed)
            return flash_kmeans(rows, k, max_iters=FLASHLIB_DEFAULT_FIT_ITERATIONS)[1]

        return lambda: [fit(seed) for seed in seeds]

    def prepare_cuml() -> Call:
        models = [_make_cuml_model(k, random_state=seed) for seed in seeds]
        return lambda: [model.fit(X).cluster_centers_ for model in models]

    return [
        Contender("flashlib", prepare_flashlib, _FLASHLIB_MODULES, needs_warm_up=True),
        Contender("cuML", prepare_cuml, ["cuml"], needs_warm_up=True),
    ]


def list_predict_peers(X: Any, centers: Any) -> list[Contender]:
    """Return peers that label each row of X with its nearest row of `centers`."""

    def prepare_flashlib(dtype_name: str) -> Call:
        rows = _to_tensor(X, dtype_name)
        # Its estimator accepts no centers: fit one iteration, then replace the batch of centers.
        model = import_module("flashlib").KMeans(X.shape[1], len(centers), 1, device=rows.device)
        model.fit(rows)
        model.centroids_b = _to_tensor(centers, dtype_name)[None]
        return partial(model.predict, rows)

    return _list_flashlib_precisions(prepare_flashlib)


def list_streaming_peers(host_rows: Any, start: Any, iterations: int) -> list[Contender]:
    """Return peers that copy the NumPy array `host_rows` to the GPU in each iteration."""

    def prepare_flashlib() -> Call:
        rows = _to_tensor(host_rows, "float32")
        centers = _to_tensor(start, "float32")
        fit = partial(
            import_module("flashlib").kmeans_largeN, max_iters=iterations, device=centers.device
        )
        return lambda: fit(rows, len(centers), init_centroids=centers.clone())[1]

    return [Contender("flashlib", prepare_flashlib, _FLASHLIB_MODULES, needs_warm_up=True)]
