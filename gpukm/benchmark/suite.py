"""The workloads of `gpukm bench`, and their sizes on each backend."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from gpukm.benchmark.datasets import make_blobs, make_patches
from gpukm.benchmark.records import Workload
from gpukm.benchmark.runtime import Runtime
from gpukm.benchmark.workloads import distances, kmeans, mixture


class Shape(NamedTuple):
    """Rows, columns and clusters."""

    n: int
    d: int
    k: int

    def __str__(self) -> str:
        return f"{self.n}x{self.d}-k{self.k}"


@dataclass(frozen=True)
class Sizes:
    """The shapes of the workloads, and the sizes that measure the device's ceilings."""

    narrow_kmeans: Shape
    wide_kmeans: Shape
    mixture: Shape
    distances: Shape
    silhouette: Shape
    copy_bytes: int
    matrix_size: int


# On cuda, the largest array of any contender is about 1 GB.
SIZES = {
    "cuda": Sizes(
        narrow_kmeans=Shape(4_000_000, 16, 32),
        wide_kmeans=Shape(1_000_000, 128, 1024),
        mixture=Shape(200_000, 64, 16),
        distances=Shape(16_384, 128, 10),
        silhouette=Shape(50_000, 128, 10),
        copy_bytes=1 << 30,
        matrix_size=8192,
    ),
    "cpu": Sizes(
        narrow_kmeans=Shape(300_000, 16, 32),
        wide_kmeans=Shape(50_000, 64, 128),
        mixture=Shape(20_000, 16, 8),
        distances=Shape(3000, 64, 10),
        silhouette=Shape(6000, 64, 10),
        copy_bytes=1 << 28,
        matrix_size=2048,
    ),
    "numpy": Sizes(
        narrow_kmeans=Shape(30_000, 16, 32),
        wide_kmeans=Shape(10_000, 64, 64),
        mixture=Shape(5000, 16, 8),
        distances=Shape(1500, 64, 10),
        silhouette=Shape(2000, 64, 10),
        copy_bytes=1 << 28,
        matrix_size=2048,
    ),
}
TINY_SIZES = Sizes(
    narrow_kmeans=Shape(400, 4, 3),
    wide_kmeans=Shape(300, 16, 8),
    mixture=Shape(300, 4, 3),
    distances=Shape(100, 8, 3),
    silhouette=Shape(150, 8, 3),
    copy_bytes=1 << 16,
    matrix_size=64,
)


def iter_workloads(runtime: Runtime, sizes: Sizes) -> Iterator[Workload]:
    """Yield the workloads, generating each data set when the first of its workloads is due."""

    def bind_data(
        dataset_name: str, shape: Shape, *factories: Callable[[Runtime, Any, int], Workload]
    ) -> Iterator[Workload]:
        if dataset_name == "blobs":
            X = make_blobs(*shape, xp=runtime.xp)
        else:
            X = make_patches(shape.n, shape.d, runtime.xp)
        for make_workload in factories:
            workload = make_workload(runtime, X, shape.k)
            yield replace(workload, name=f"{workload.name}: {dataset_name} {shape}")

    yield from bind_data(
        "blobs",
        sizes.narrow_kmeans,
        kmeans.make_lloyd_workload,
        kmeans.make_default_fit_workload,
        partial(kmeans.make_default_fit_workload, estimator_name="MiniBatchKMeans"),
    )
    yield from bind_data(
        "patches", sizes.wide_kmeans, kmeans.make_lloyd_workload, kmeans.make_predict_workload
    )
    yield from bind_data(
        "blobs",
        sizes.mixture,
        partial(mixture.make_em_workload, covariance_type="full"),
        partial(mixture.make_em_workload, covariance_type="diag"),
    )
    yield from bind_data(
        "blobs", sizes.distances, lambda runtime, X, _: distances.make_distance_workload(runtime, X)
    )
    yield from bind_data("blobs", sizes.silhouette, distances.make_silhouette_workload)
