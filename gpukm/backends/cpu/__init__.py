"""The "cpu" backend: serial numba kernels over explicit vectors, run on one thread pool."""

from gpukm.backends.cpu.centers import CpuCenters
from gpukm.backends.cpu.memory import CpuMemory
from gpukm.backends.cpu.metrics import CpuMetrics
from gpukm.backends.cpu.mixture import CpuMixture
from gpukm.backends.cpu.trees import CpuTrees
from gpukm.protocols import Backend


class CpuBackend(CpuMemory, CpuCenters, CpuMixture, CpuMetrics, CpuTrees):
    name = "cpu"


def open_backend() -> Backend:
    return CpuBackend()
