"""A device that allocates and runs nothing, to inspect the launches of full-size jobs."""

from typing import NamedTuple

import numpy as np

from gpukm.backends.cuda import CudaBackend
from gpukm.backends.cuda.buffers import Limits
from gpukm.backends.cuda.launch import Kernels
from gpukm.backends.cuda.programs import signatures
from gpukm.protocols import Chunk
from tests.emulator.device import EmulatedDevice

T4 = Limits("T4", 75, 40, 64 << 10)
H100 = Limits("H100", 90, 132, 227 << 10)


class TracedLaunch(NamedTuple):
    name: str
    block_count: int
    arguments: dict


class TracingDevice(EmulatedDevice):
    def __init__(self, limits):
        super().__init__()
        self.limits, self.launches, self.allocated_bytes = limits, [], 0

    def allocate(self, nbytes):
        self.allocated_bytes += nbytes
        return None, 256

    def upload(self, values, dtype=None):
        return self.empty(values.shape, dtype or values.dtype)

    def read(self, source):
        return np.zeros(source.shape, source.dtype)

    def fill_bytes(self, target, byte):
        pass

    def copy(self, target, source):
        pass

    def compile(self, source, names, options):
        return signatures(source)

    def bind(self, kernel, plan):
        arguments = {p.name: value for p, value in zip(kernel, plan.values, strict=True)}
        launch = TracedLaunch(plan.name, int(np.prod(plan.grid)), arguments)
        return lambda: self.launches.append(launch)


class TracingBackend(CudaBackend):
    def __init__(self, limits):
        super().__init__(TracingDevice(limits))
        self._unchecked = {}

    def kernels(self, program, **macros):
        label = program.label(macros)
        if label not in self._unchecked:
            self._unchecked[label] = Kernels(self.device, program.source(macros))
        return self._unchecked[label]

    def make_chunk(self, n, d, dtype, scratch_bytes=8 << 30):
        data = self.device.empty((n, d), dtype)
        return Chunk(data, n, d, data.dtype, scratch_bytes=scratch_bytes)

    def find_launches(self, *names):
        launches = [launch for launch in self.device.launches if launch.name in names]
        assert launches, f"None of {names} was launched."
        return launches
