"""Opening a backend by name, or choosing the one that finishes a job first."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any
from uuid import uuid4

from joblib import cpu_count

from gpukm.protocols import Backend, BackendUnavailableError

_MODULES = {
    "cuda": "gpukm.backends.cuda",
    "cpu": "gpukm.backends.cpu",
    "numpy": "gpukm.backends.reference",
}
NAMES = tuple(_MODULES)

# In units of `pass_work`. NumPy does about two billion a second.
_WORTH_STARTING_CUDA = 1e9
_WORTH_LOADING_NUMBA = 2e8
_WORTH_CALLING_NUMBA = 3e4

# One core with two 256-bit fused multiply-adds per clock at 2.5 GHz.
_FLOAT64_FLOPS_PER_CORE = 4e10

_PROCESS_TOKEN = uuid4()
_work_so_far = 0.0


def open_backend(name: str) -> Backend:
    """The named backend, or a `BackendUnavailableError` with the reason."""
    try:
        module = import_module(_MODULES[name])
    except ImportError as error:
        raise BackendUnavailableError(f"The {name} backend cannot load: {error}") from error
    return module.open_backend()


def choose_backend(
    name: str,
    work: float,
    passes: float = 1,
    *,
    on_gpu: bool = False,
    gpu_pays: bool = True,
    needs_float64: bool = False,
) -> Backend:
    """The backend for `passes` passes of `work` each.

    `on_gpu` says where the data is, and `gpu_pays` whether the method gains from moving it there.
    A job that `needs_float64` throughout stays on the host if the card is slower at that.
    """
    origin = "backend"
    if name == "auto":
        name, origin = os.environ.get("GPUKM_BACKEND") or "auto", "GPUKM_BACKEND"
    if name != "auto" and name not in NAMES:
        raise ValueError(f"{origin} must be 'auto', 'cuda', 'cpu' or 'numpy'. Got {name!r}.")
    if on_gpu:
        if name not in ("auto", "cuda"):
            raise ValueError(f"X is on a GPU, but {origin} is {name!r}. Copy X to the host first.")
        return open_backend("cuda")
    if name != "auto":
        return open_backend(name)

    if gpu_pays and work * passes >= _WORTH_STARTING_CUDA:
        with suppress(BackendUnavailableError):
            cuda: Any = open_backend("cuda")
            if not needs_float64 or cuda.device.limits.float64_flops > _get_host_float64_flops():
                return cuda
    if work >= _WORTH_CALLING_NUMBA:
        # Loading numba pays once a process has enough to do, in one job or in many.
        global _work_so_far
        _work_so_far += work * passes
        if _work_so_far >= _WORTH_LOADING_NUMBA or _MODULES["cpu"] in sys.modules:
            with suppress(BackendUnavailableError):
                return open_backend("cpu")
    return open_backend("numpy")


def _get_host_float64_flops() -> float:
    return _FLOAT64_FLOPS_PER_CORE * cpu_count(only_physical_cores=True)


def bind_to_current_gpu(choose: Callable[..., Backend], name: str) -> Callable[..., Backend]:
    """Make `choose` use this thread's current GPU in any thread of this process.

    A new thread starts on GPU 0. Other processes keep their own current GPU.
    """
    if name in ("auto", "cuda") and (cupy := sys.modules.get("cupy")):
        with suppress(RuntimeError):  # there is no driver or no device
            return partial(_choose_on_gpu, _PROCESS_TOKEN, cupy.cuda.runtime.getDevice(), choose)
    return choose


def _choose_on_gpu(
    process_token: Any, gpu_id: int, choose: Callable[..., Backend], **options: Any
) -> Backend:
    if process_token == _PROCESS_TOKEN:
        with suppress(RuntimeError):  # in a fork; opening the backend gives the reason
            sys.modules["cupy"].cuda.runtime.setDevice(gpu_id)
    return choose(**options)
