"""A backend together with its array library: where benchmark data lives, and how to wait for it."""

import sys
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from gpukm.backends import open_backend
from gpukm.inputs import to_host


@dataclass(frozen=True)
class Runtime:
    """`xp` generates data and checks answers. `cupy` is None on the host backends."""

    backend: str
    device_name: str
    xp: ModuleType = np
    cupy: ModuleType | None = None

    @property
    def is_gpu(self) -> bool:
        return self.cupy is not None

    def to_device(self, array: Any) -> Any:
        """Return a NumPy or `xp` array as one that is resident on the backend's device."""
        return array if self.cupy is None else self.cupy.asarray(array)

    def to_xp(self, array: Any) -> Any:
        """Return a NumPy, CuPy or PyTorch array as an `xp` array."""
        if self.xp is np:
            return np.asarray(to_host(array))
        return (
            self.xp.asarray(array) if isinstance(array, np.ndarray) else self.xp.from_dlpack(array)
        )

    def synchronize(self) -> None:
        """Wait for the work that any library has queued on the device."""
        if self.cupy is not None:
            self.cupy.cuda.runtime.deviceSynchronize()

    def release_cached_memory(self) -> None:
        """Free the device memory that CuPy and PyTorch cache, since neither can use the other's."""
        if self.cupy is not None:
            self.cupy.get_default_memory_pool().free_all_blocks()
            if torch := sys.modules.get("torch"):
                torch.cuda.empty_cache()


def open_runtime(backend: str, *, checks_on_host: bool = False) -> Runtime:
    """Return the runtime of `backend`, or raise `BackendUnavailableError`.

    With `checks_on_host`, a GPU runtime generates data and checks answers in NumPy, so it needs
    neither cuRAND nor cuBLAS. That suits small inputs only.
    """
    opened: Any = open_backend(backend)
    if backend != "cuda":
        return Runtime(backend, _describe_cpu())
    cupy = import_module("cupy")
    return Runtime(backend, opened.device.limits.name, np if checks_on_host else cupy, cupy)


def _describe_cpu() -> str:
    """Name the BLAS kernels in use, which set the peers' speed and the matrix-product ceiling."""
    descriptions = {
        f"{library['internal_api']} {library.get('architecture', library['version'])}, "
        f"{library['num_threads']} threads"
        for library in ThreadpoolController().select(user_api="blas").info()
    }
    return f"CPU ({'; '.join(sorted(descriptions))})" if descriptions else "CPU"
