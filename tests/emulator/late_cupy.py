"""As much of CuPy as device.py uses, over the emulator, with CUDA's least helpful timing.

Queued work runs only when something waits for it, and a freed block is lent again at once on the
stream that allocated it. So a missing wait, or memory let go too early, gives a wrong result.
"""

import ctypes
import importlib.util
import sys
import threading
from collections import defaultdict, deque
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, LaunchPlan
from tests.emulator import emulated_device

_LOCK = threading.RLock()
_STREAMS = []
_BLOCKS = []
_PINNED = []
gpus_opened = set()


class _Current(threading.local):
    def __init__(self):
        self.gpu, self.streams = 0, []


_current = _Current()


def _set_device(gpu):
    _current.gpu = gpu
    gpus_opened.add(gpu)


class Stream:
    def __init__(self, non_blocking=False):
        self.gpu, self.ptr = _current.gpu, len(_STREAMS)
        self.waiting, self.n_run, self.free = deque(), 0, defaultdict(list)
        _STREAMS.append(self)

    def __enter__(self):
        assert self.gpu == _current.gpu
        _current.streams.append(self)
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def queue(self, work):
        with _LOCK:
            self.waiting.append(work)

    def run(self, count):
        with _LOCK:
            while self.n_run < count:
                self.n_run += 1
                self.waiting.popleft()()

    def record(self, event):
        assert self.gpu == event.gpu
        with _LOCK:
            event.stream, event.count = self, self.n_run + len(self.waiting)
        return event

    def wait_event(self, event):
        with _LOCK:
            self.queue(partial(event.stream.run, event.count))

    def synchronize(self):
        with _LOCK:
            self.run(self.n_run + len(self.waiting))


_NULL_STREAM = Stream()


def _current_stream():
    return _current.streams[-1] if _current.streams else _NULL_STREAM


class Event:
    def __init__(self, disable_timing=False):
        self.gpu, self.stream, self.count = _current.gpu, _NULL_STREAM, 0

    def synchronize(self):
        self.stream.run(self.count)


class _Memory:
    def __init__(self, nbytes):
        self._free = _current_stream().free[nbytes]
        with _LOCK:
            if not self._free:
                self._free.append(np.full(nbytes + 256, 0xFF, np.uint8))
                _BLOCKS.append(self._free[0])
            self._block = self._free.pop()
        self.bytes = self._block[-self._block.ctypes.data % 256 :][:nbytes]
        self.ptr = self.bytes.ctypes.data

    def __del__(self):
        self._free.append(self._block)


class ndarray:
    __module__ = "cupy"

    def __init__(self, values, memory, gpu):
        self.values, self.memory, self.gpu = values, memory, gpu
        self.shape, self.strides, self.ndim = values.shape, values.strides, values.ndim
        self.dtype, self.data = values.dtype, SimpleNamespace(ptr=values.ctypes.data, mem=memory)

    def __getitem__(self, index):
        return ndarray(self.values[index], self.memory, self.gpu)

    def __dlpack_device__(self):
        return 2, self.gpu

    @property
    def T(self):
        return ndarray(self.values.T, self.memory, self.gpu)

    def get(self):
        _current_stream().synchronize()
        return self.values.copy()


def empty(shape, dtype):
    memory = _Memory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(memory.bytes.view(dtype).reshape(shape), memory, _current.gpu)


def asarray(values):
    array = empty(values.shape, values.dtype)
    _current_stream().queue(partial(np.copyto, array.values, values.copy()))
    return array


class _Kernel:
    shared_size_bytes = 0

    def __init__(self, compiled):
        self.kernel = SimpleNamespace(ptr=compiled)


def _launch_kernel(device, compiled, *configuration):
    """Like the driver, copies the arguments before it returns."""
    *extents, shared_bytes, stream, pointers, _ = configuration
    addresses = (ctypes.c_uint64 * len(compiled.types)).from_address(pointers)
    slots = [ctypes.string_at(address, 8) for address in addresses]
    values = [_argument(slot, *kind) for slot, kind in zip(slots, compiled.types, strict=True)]
    grid, block = tuple(extents[:3]), tuple(extents[3:])
    plan = LaunchPlan(compiled.name, grid, block, shared_bytes, b"".join(slots), values)
    assert _STREAMS[stream].gpu == _current.gpu
    _STREAMS[stream].queue(device.bind(compiled, plan))


def _argument(slot, role, code):
    """A bare address reaches to the end of its block."""
    if role == "v":
        return np.frombuffer(slot, code, 1)[0]
    if not (value := int.from_bytes(slot, "little")):
        return None
    (end,) = (b.ctypes.data + b.size for b in _BLOCKS if 0 <= value - b.ctypes.data < b.size)
    return Buffer(None, value, ((end - value) // np.dtype(code).itemsize,), np.dtype(code))


def _raw_module(device, *, code, options):
    return SimpleNamespace(
        get_function=lambda name: _Kernel(device.compile(code, [name], options)[name])
    )


class CUDAError(RuntimeError):
    """Like CuPy's driver and runtime errors, it carries a status."""

    def __init__(self, status):
        super().__init__(f"CUDA status {status}")
        self.status = status


def allocate_pinned(nbytes):
    memory = np.empty(nbytes, np.uint8)
    _PINNED.append(memory)
    return memory


def _is_pinned(address):
    return any(0 <= address - memory.ctypes.data < memory.size for memory in _PINNED)


def _runtime(limits):
    def queue_on(stream, function, *arguments):
        _STREAMS[stream].queue(partial(function, *arguments))

    def copy(target, source, nbytes, kind, stream):
        if kind == 1 and not _is_pinned(source):  # The driver reads pageable memory at once.
            source = ctypes.string_at(source, nbytes)
        queue_on(stream, ctypes.memmove, target, source, nbytes)

    def synchronize():
        for stream in _STREAMS:
            stream.synchronize()

    return SimpleNamespace(
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
        memcpyDeviceToDevice=3,
        getDeviceCount=lambda: 2,
        getDevice=lambda: _current.gpu,
        setDevice=_set_device,
        deviceSynchronize=synchronize,
        memGetInfo=lambda: (1 << 30, 1 << 30),
        memcpyAsync=copy,
        memoryTypeHost=1,
        pointerGetAttributes=lambda address: SimpleNamespace(type=int(_is_pinned(address))),
        memsetAsync=lambda to, byte, n, on: queue_on(on, ctypes.memset, to, byte, n),
        getDeviceProperties=lambda _: {
            "name": limits.name.encode(),
            "major": limits.architecture // 10,
            "minor": limits.architecture % 10,
            "multiProcessorCount": limits.multiprocessors,
            "sharedMemPerBlockOptin": limits.shared_bytes,
        },
    )


def install(monkeypatch):
    """Stand in for CuPy during one test, under a fresh copy of device.py. Returns the stand-in."""
    device, cupy, cuda = emulated_device(), ModuleType("cupy"), ModuleType("cupy.cuda")
    pool = SimpleNamespace(free_bytes=int, used_bytes=int, get_limit=int, malloc=_Memory)
    vars(cuda).update(Stream=Stream, Event=Event, alloc_pinned_memory=allocate_pinned)
    vars(cuda).update(driver=SimpleNamespace(launchKernel=partial(_launch_kernel, device)))
    vars(cuda).update(runtime=_runtime(device.limits))
    vars(cupy).update(cuda=cuda, ndarray=ndarray, empty=empty, asarray=asarray)
    vars(cupy).update(RawModule=partial(_raw_module, device), get_default_memory_pool=lambda: pool)
    vars(cupy).update(from_dlpack=lambda foreign: foreign.__dlpack__())
    _PINNED.clear()
    monkeypatch.setattr(_current, "gpu", 0)
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "cupy.cuda", cuda)

    name = "gpukm.backends.cuda.device"
    monkeypatch.delitem(sys.modules, name, raising=False)
    module = importlib.util.module_from_spec(importlib.util.find_spec(name))
    module.__spec__.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("gpukm.backends.cuda._backends", {})
    monkeypatch.setattr("gpukm.backends.cuda._opened_by", None)
    return cupy
