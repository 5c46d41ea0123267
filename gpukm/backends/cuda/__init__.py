"""The "cuda" backend: launch code for the kernels in kernels/."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib import import_module

import numpy as np

from gpukm.backends.cuda.kmeans.primitives import CudaCenters
from gpukm.backends.cuda.kmeans.seeding import CudaSeeding
from gpukm.backends.cuda.memory import MEMORY
from gpukm.backends.cuda.metrics import CudaMetrics
from gpukm.backends.cuda.mixture import CudaMixture
from gpukm.backends.cuda.trees import CudaTrees
from gpukm.protocols import BackendUnavailableError

OLDEST_ARCHITECTURE = 75


class CudaBackend(CudaCenters, CudaSeeding, CudaMixture, CudaMetrics, CudaTrees):
    """Every primitive, on the device it is given."""


_backends: dict[int, CudaBackend] = {}
_opened_by: int | None = None  # a process


@cache  # Python would try a failed import anew for every job
def _import_problem() -> str | None:
    try:
        import_module("gpukm.backends.cuda.device")
    except ImportError as error:
        return f"CuPy cannot be imported ({error}). Install gpukm[cuda12] or gpukm[cuda13]."
    except OSError as error:  # Importing it makes its cache folder.
        return f"CuPy cannot be imported ({error}). Set CUPY_CACHE_DIR to a writable folder."
    return None


def open_backend() -> CudaBackend:
    """The backend of the current GPU, or BackendUnavailableError with the reason."""
    global _opened_by
    if _opened_by not in (None, os.getpid()):
        raise BackendUnavailableError(
            "CUDA does not work in a fork of a process that has used it. "
            "Start workers with the 'spawn' method."
        )
    if not sys.modules.get("cupy") and (problem := _import_problem()):
        raise BackendUnavailableError(problem)
    from gpukm.backends.cuda.device import CupyDevice, current_device_id

    try:
        gpu = current_device_id()
        backend = _backends.get(gpu) or _backends.setdefault(gpu, CudaBackend(CupyDevice(gpu)))
    except RuntimeError as error:
        raise BackendUnavailableError(f"CuPy finds no usable GPU ({error}).") from error
    _opened_by, limits = os.getpid(), backend.device.limits
    if limits.architecture < OLDEST_ARCHITECTURE:
        raise BackendUnavailableError(
            f"{limits.name} is sm_{limits.architecture}; the kernels need sm_{OLDEST_ARCHITECTURE}."
        )
    try:  # CuPy imports and finds the card even where it has no compiler for it.
        backend.kernels(MEMORY, ITEM=np.dtype(np.float32))
    except MemoryError as error:
        raise BackendUnavailableError(f"{limits.name} is full ({error}).") from error
    return backend
