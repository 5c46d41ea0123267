"""`gpukm info` and `gpukm demo`."""

import os
import platform
import timeit
from functools import partial
from importlib import metadata

import gpukm

_LIBRARIES = ("numpy", "scipy", "scikit-learn", "numba", "cupy", "dask", "pyarrow", "matplotlib")
_COLOURS = 16


def info() -> None:
    from gpukm.backends import NAMES, open_backend
    from gpukm.protocols import BackendUnavailableError

    print(f"gpukm {gpukm.__version__}, Python {platform.python_version()}, {platform.platform()}")
    print("\nBackends")
    for name in NAMES:
        try:
            state = f"available, {open_backend(name).free_bytes() / 1e9:.1f} GB free"
        except BackendUnavailableError as error:
            state = f"unavailable: {' '.join(str(error).split())}"
        print(f"  {name:<14}{state}")
    for variable in ("GPUKM_BACKEND", "OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES"):
        if variable in os.environ:
            print(f"  {variable}={os.environ[variable]}")
    print("\nLibraries")
    for library in _LIBRARIES:
        builds = [library, f"{library}-cuda12x", f"{library}-cuda13x"]
        found = [found.version for name in builds for found in metadata.distributions(name=name)]
        print(f"  {library:<14}{found[0] if found else 'not installed'}")


def demo(backend: str = "auto") -> None:
    import numpy as np
    from sklearn.datasets import load_sample_images

    pixels = np.concatenate(load_sample_images().images).reshape(-1, 3).astype(np.float32) / 255
    total = len(pixels) * pixels.var(axis=0, dtype=np.float64).sum()
    print(f"Clustering {len(pixels):,} pixels of two photographs into {_COLOURS} colours.")
    print("The first fit loads or compiles kernels; the second shows the speed.\n")
    print(f"{'estimator':<17}{'backend':<9}{'first s':>8}{'second s':>10}  quality", flush=True)
    for name in ("KMeans", "MiniBatchKMeans", "GaussianMixture"):
        model = getattr(gpukm, name)(_COLOURS, random_state=0, backend=backend)
        first, second = timeit.repeat(partial(model.fit, pixels), repeat=2, number=1)
        if name == "GaussianMixture":
            quality = f"log-likelihood {model.score(pixels):.3f} a pixel"
        else:
            quality = f"explains {1 - model.inertia_ / total:.2%} of the variance"
        print(f"{name:<17}{model.backend_:<9}{first:>8.2f}{second:>10.2f}  {quality}", flush=True)
