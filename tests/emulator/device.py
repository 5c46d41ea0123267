"""The emulated twin of CupyDevice."""

import ctypes
import dataclasses
import math
import shutil
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from ctypes import c_int64, c_uint, c_void_p
from functools import partial

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, Device, Limits, Strided
from gpukm.backends.cuda.programs import signatures
from gpukm.backends.cuda.staging import Staging
from tests.emulator import build

# The runtime holds one launch at a time.
_RUNTIME_LOCK = threading.Lock()
_REQUEST_COUNTERS = "sectors_read sectors_written shared_requests bank_conflicts multiplies".split()  # noqa: SIM905


class KernelFault(AssertionError):
    """A kernel did something that CUDA leaves undefined."""


class _Array(ctypes.Structure):
    _fields_ = [("start", c_void_p)] + [
        (name, c_int64) for name in ("bytes", "item_bytes", "writable", "bytes_read")
    ]


class _Launch(ctypes.Structure):
    _fields_ = (
        [(name, c_void_p) for name in ("entry", "slots", "library", "arrays")]
        + [(name, c_int64) for name in ("array_count", "dynamic_bytes", "count_requests")]
        + [("grid", c_uint * 3), ("block", c_uint * 3)]
        + [(name, c_int64) for name in _REQUEST_COUNTERS]
        + [("fault_site", c_void_p), ("fault", ctypes.c_char * 256)]
    )


@dataclasses.dataclass
class LaunchRecord:
    """One launch. Sectors are 32 bytes, counted per warp request; `bytes_read` is by address."""

    name: str
    bytes_read: dict
    sectors_read: int
    sectors_written: int
    shared_requests: int
    bank_conflicts: int
    multiplies: int


@dataclasses.dataclass
class Counters:
    launches: list = dataclasses.field(default_factory=list)
    waits: int = 0
    allocations: int = 0
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    fills_and_copies: int = 0

    def total(self, counter, kernel=None):
        return sum(getattr(one, counter) for one in self.launches if kernel in (None, one.name))

    def bytes_read(self, buffer):
        return sum(one.bytes_read.get(buffer.address, 0) for one in self.launches)


class EmulatedArray:
    """Stands for a CuPy or PyTorch array: on the GPU, and closed to NumPy."""

    def __init__(self, values):
        self.values = values
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return EmulatedArray(self.values[index])

    def __dlpack_device__(self):
        return (2, 0)

    def __dlpack__(self, **_):
        raise BufferError("Only the emulated device can read this array.")

    def __array__(self, *_, **__):
        raise TypeError("A GPU array was sent through the host.")


class _Kernel:
    def __init__(self, library, name):
        self.library, self.name = library, name
        self.entry = ctypes.cast(library[f"emu_run_{name}"], c_void_p)
        text = ctypes.create_string_buffer(400)
        self.max_threads = library[f"emu_describe_{name}"](text)
        codes = text.value.decode()
        self.types = [(codes[i], codes[i + 1 : i + 3]) for i in range(0, len(codes), 3)]

    def find_arrays(self, values):
        """The arrays among the arguments, checked against g++'s types."""
        if len(values) != len(self.types):
            raise KernelFault(f"{self.name}: wrong argument count")
        arrays = []
        for index, ((role, code), value) in enumerate(zip(self.types, values, strict=True)):
            if (role == "v") == (value is None or isinstance(value, Buffer)):
                raise KernelFault(f"{self.name}: wrong argument type at {index}: pointer or value")
            if isinstance(value, Buffer):
                if code not in ("V1", value.dtype.str[1:]):
                    raise KernelFault(f"{self.name}: wrong argument type at {index}: needs {code}")
                arrays.append(
                    _Array(value.address, value.nbytes, value.dtype.itemsize, role == "w")
                )
        return (_Array * len(arrays))(*arrays)

    def locate(self, offset):
        if not offset or not shutil.which("addr2line"):
            return ""
        return build.run("addr2line", "-i", "-s", "-e", self.library._name, hex(offset))


def _host_view(buffer):
    memory = (ctypes.c_char * buffer.nbytes).from_address(buffer.address)
    memory.owner = buffer.owner
    return np.frombuffer(memory, buffer.dtype).reshape(buffer.shape)


class _LateArea:
    """A staging area whose copies happen as late as they may, so that a missing wait shows."""

    BYTES = 1 << 18

    def __init__(self):
        self.bytes, self._pending = np.empty(self.BYTES, np.uint8), []

    def send(self, target):
        self._pending.append((target.address, self.bytes.ctypes.data, target.nbytes))

    def receive(self, source):
        self.bytes[:] = 0xFF
        self._pending.append((self.bytes.ctypes.data, source.address, source.nbytes))

    def wait(self):
        while self._pending:
            ctypes.memmove(*self._pending.pop(0))


class EmulatedDevice(Device):
    def __init__(self, architecture=80, capacity=1 << 32, multiprocessors=2):
        shared_bytes = {75: 64, 90: 227}.get(architecture, 99) * 1024
        self.limits = Limits("the emulator", architecture, multiprocessors, shared_bytes)
        self.capacity = capacity
        self.used_bytes = self.peak_bytes = 0
        self._kernel_times = {}
        self._memory_lock = threading.RLock()
        self._counters = Counters()
        self._counting = self._counting_requests = False

    @contextmanager
    def counting(self, requests=False):
        """Yield Counters for the work inside. Sectors and bank conflicts need `requests`: slow."""
        counters = self._counters = Counters()
        self._counting, self._counting_requests = True, requests
        try:
            yield counters
        finally:
            self._counters = Counters()
            self._counting = self._counting_requests = False

    def _account(self, nbytes):
        with self._memory_lock:
            if nbytes > 0 and nbytes > self.capacity - self.used_bytes:
                raise MemoryError(f"The emulated device cannot allocate {nbytes} bytes.")
            self.used_bytes += nbytes
            self.peak_bytes = max(self.peak_bytes, self.used_bytes)

    def allocate(self, nbytes):
        self._account(nbytes)
        self._counters.allocations += 1
        owner = np.full(nbytes + 256, 0xFF, np.uint8)  # NaN, or -1.
        weakref.finalize(owner, self._account, -nbytes)
        return owner, owner.ctypes.data + -owner.ctypes.data % 256

    def free_bytes(self):
        return self.capacity - self.used_bytes

    def upload(self, values, dtype=None, on_piece=None):
        buffer = self.empty(values.shape, values.dtype.type if dtype is None else dtype)
        self._counters.bytes_to_device += buffer.nbytes
        pieces = []
        if buffer.nbytes <= _LateArea.BYTES:
            _host_view(buffer)[...] = values
        else:
            staging = Staging(_LateArea)
            staging.write(buffer, values, pieces.append)
            for area in staging.areas:
                area.wait()
        for piece in (pieces or [buffer]) if on_piece else []:
            on_piece(piece)
        return buffer

    def read(self, source):
        self._counters.waits += 1
        self._counters.bytes_to_host += source.nbytes
        if source.nbytes <= _LateArea.BYTES:
            return _host_view(source).copy()
        host = np.empty(source.shape, source.dtype)
        Staging(_LateArea).read(source, host)
        return host

    def copy(self, target, source):
        assert target.nbytes == source.nbytes
        self._counters.fills_and_copies += 1
        ctypes.memmove(target.address, source.address, target.nbytes)

    def fill_bytes(self, target, byte):
        self._counters.fills_and_copies += 1
        ctypes.memset(target.address, byte, target.nbytes)

    def synchronize(self):
        """Emulated work is done when its call returns."""
        self._counters.waits += 1

    def copy_stream(self):
        return nullcontext()

    def wrap(self, array):
        values = array.values
        return Strided(values, values.ctypes.data, values.shape, values.strides, values.dtype)

    def export(self, parts, like):
        return EmulatedArray(np.concatenate([_host_view(part) for part in parts]))

    def compile(self, source, names, options):
        library = build.kernel_library(source)
        kernels = {name: _Kernel(library, name) for name in names}
        parsed = signatures(source)
        for name, kernel in kernels.items():
            for parameter, (role, code) in zip(parsed[name], kernel.types, strict=True):
                if role == "v" and parameter.dtype.str[1:] != code:
                    raise KernelFault(f"{name}: wrong argument type for {parameter.name}")
        return kernels

    @contextmanager
    def record_kernel_times(self):
        self._kernel_times = {}
        yield self._kernel_times
        self._kernel_times = {}

    def bind(self, kernel, plan):
        return partial(self._launch, kernel, plan)

    def _launch(self, kernel, plan):
        grid, block, shared = plan.grid, plan.block, plan.shared_bytes
        if math.prod(block) > kernel.max_threads:
            raise KernelFault(f"{kernel.name}: the block {block} exceeds its launch bounds")
        arrays = kernel.find_arrays(plan.values)
        slots = ctypes.create_string_buffer(plan.packed)
        pointers = kernel.entry, ctypes.addressof(slots), kernel.library._handle
        sizes = len(arrays), shared, self._counting_requests
        launch = _Launch(*pointers, ctypes.addressof(arrays), *sizes, grid, block)
        with _RUNTIME_LOCK:
            start = time.perf_counter()
            build.runtime().emu_launch(ctypes.byref(launch))
            launch_count, seconds = self._kernel_times.get(kernel.name, (0, 0.0))
            seconds += time.perf_counter() - start
            self._kernel_times[kernel.name] = launch_count + 1, seconds
        if launch.fault:
            where = kernel.locate(launch.fault_site)
            raise KernelFault(f"{kernel.name}: {launch.fault.decode()}\n{where}")
        if self._counting:
            bytes_read = {}
            for array in arrays:
                bytes_read[array.start] = bytes_read.get(array.start, 0) + array.bytes_read
            counts = (getattr(launch, name) for name in _REQUEST_COUNTERS)
            self._counters.launches.append(LaunchRecord(kernel.name, bytes_read, *counts))
