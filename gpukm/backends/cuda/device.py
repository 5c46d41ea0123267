"""A real GPU, through CuPy."""

from __future__ import annotations

import logging
import sys
import threading
from array import array as typed_array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver, runtime
from numpy.typing import DTypeLike

from gpukm.backends.cuda.buffers import (
    BFLOAT16,
    Buffer,
    Device,
    KernelTimes,
    Launch,
    LaunchPlan,
    Limits,
    PieceCallback,
    Strided,
)
from gpukm.backends.cuda.staging import Staging

logger = logging.getLogger(__name__)

_AREA_BYTES = 16 << 20
_MIN_STAGED_BYTES = 8 << 20
_OUT_OF_MEMORY_STATUS = 2  # Both CUDA_ERROR_OUT_OF_MEMORY and cudaErrorMemoryAllocation.


def current_device_id() -> int:
    """Raises where there is no driver or no device."""
    runtime.getDeviceCount()
    return runtime.getDevice()


@contextmanager
def _raise_memory_error() -> Iterator[None]:
    """Turn the driver's and the runtime's out-of-memory errors into MemoryError."""
    try:
        yield
    except RuntimeError as error:
        if getattr(error, "status", None) == _OUT_OF_MEMORY_STATUS:
            raise MemoryError(str(error)) from error
        raise


def _is_pinned(values: np.ndarray) -> bool:
    return runtime.pointerGetAttributes(values.ctypes.data).type == runtime.memoryTypeHost


class _CopiedMemory:
    """Memory from the copy stream's pool that kernels on the compute stream go on to read.

    CuPy lends a freed block again at once on the stream that allocated it, so that stream must
    first wait for the kernels queued until then.
    """

    def __init__(self, memory: Any, device: CupyDevice) -> None:
        self.memory = memory
        self._device = device

    def __del__(self, finalizing: Any = sys.is_finalizing) -> None:
        if not finalizing():
            self._device.hold_copies()


class _PinnedArea:
    def __init__(self, device: CupyDevice) -> None:
        self._device, self._done = device, device.new_event()
        try:
            with _raise_memory_error():
                memory = cupy.cuda.alloc_pinned_memory(_AREA_BYTES)
        except MemoryError:
            logger.warning("No pinned memory is available: copies to the GPU will be slower.")
            memory = bytearray(_AREA_BYTES)
        self.bytes = np.frombuffer(memory, np.uint8, _AREA_BYTES)

    def send(self, target: Buffer) -> None:
        kind, address = runtime.memcpyHostToDevice, self.bytes.ctypes.data
        self._device.transfer(target.address, address, target.nbytes, kind, self._done)

    def receive(self, source: Buffer) -> None:
        kind, address = runtime.memcpyDeviceToHost, self.bytes.ctypes.data
        self._device.transfer(address, source.address, source.nbytes, kind, self._done)

    def wait(self) -> None:
        self._done.synchronize()  # An event never recorded counts as done.


class CupyDevice(Device):
    """Calls make this GPU current and leave it so.

    It already is in the caller's thread. A loader thread starts on GPU 0, and switching back
    would open a context there, on a card that may be full or another process's.
    """

    def __init__(self, device_id: int) -> None:
        self._id = device_id
        self._local = threading.local()
        self._outbound, self._inbound = (Staging(lambda: _PinnedArea(self)) for _ in range(2))
        self._released = self.new_event()
        self._compute = cupy.cuda.Stream(non_blocking=True)
        self._copies = cupy.cuda.Stream(non_blocking=True)
        # Importing cuML or cuDF replaces CuPy's allocator with one that does not pool.
        self._pool = cupy.get_default_memory_pool()
        self._timed_launches: list[tuple[str, Any, Any]] | None = None
        properties = runtime.getDeviceProperties(device_id)
        architecture = 10 * properties["major"] + properties["minor"]
        self.limits = Limits(
            name=properties["name"].decode(),
            architecture=architecture,
            multiprocessors=properties["multiProcessorCount"],
            shared_bytes=properties["sharedMemPerBlockOptin"],
        )

    def _select(self) -> None:
        runtime.setDevice(self._id)

    def _stream(self) -> Any:
        """This thread's stream, ready for use."""
        self._select()
        return getattr(self._local, "stream", self._compute)

    def new_event(self) -> Any:
        self._select()
        return cupy.cuda.Event(disable_timing=True)

    def hold_copies(self) -> None:
        """Make later work on the copy stream wait for the kernels queued so far.

        The garbage collector may call it in any thread, so it leaves the current GPU alone.
        """
        self._copies.wait_event(self._compute.record(self._released))

    @contextmanager
    def copy_stream(self) -> Iterator[None]:
        outer, self._local.stream = self._stream(), self._copies
        try:
            yield
        finally:
            self._local.stream = outer
            self._copies.synchronize()

    def allocate(self, nbytes: int) -> tuple[object, int]:
        with self._stream() as stream:
            memory = self._pool.malloc(nbytes)
        return (_CopiedMemory(memory, self) if stream is self._copies else memory), memory.ptr

    def free_bytes(self) -> int:
        self._select()
        pool = self._pool
        free, limit = runtime.memGetInfo()[0] + pool.free_bytes(), pool.get_limit()
        return min(free, limit - pool.used_bytes()) if limit else free

    def transfer(self, target: int, source: int, nbytes: int, kind: int, done: Any = None) -> None:
        """Start a copy between addresses, and record the event `done` after it."""
        stream = self._stream()
        if nbytes:
            runtime.memcpyAsync(target, source, nbytes, kind, stream.ptr)
        if done is not None:
            stream.record(done)

    def upload(
        self, values: np.ndarray, dtype: DTypeLike | None = None, on_piece: PieceCallback = None
    ) -> Buffer:
        buffer = self.empty(values.shape, values.dtype.type if dtype is None else dtype)
        if buffer.nbytes < _MIN_STAGED_BYTES:
            # The copy is pageable, so the driver has read it when the call returns.
            values = values.astype(buffer.dtype, order="C")
            self._send(buffer, values)
        elif values.dtype == buffer.dtype and values.flags.c_contiguous and _is_pinned(values):
            self._send(buffer, values)
            self.synchronize()
        else:
            self._outbound.write(buffer, values, on_piece)
            return buffer
        if on_piece:
            on_piece(buffer)
        return buffer

    def _send(self, target: Buffer, values: np.ndarray) -> None:
        self.transfer(target.address, values.ctypes.data, target.nbytes, runtime.memcpyHostToDevice)

    def read(self, source: Buffer) -> np.ndarray:
        host = np.empty(source.shape, source.dtype)
        if host.nbytes >= _MIN_STAGED_BYTES:
            self._inbound.read(source, host)
        else:
            self.transfer(host.ctypes.data, source.address, host.nbytes, runtime.memcpyDeviceToHost)
            self.synchronize()
        return host

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.transfer(target.address, source.address, target.nbytes, runtime.memcpyDeviceToDevice)

    def fill_bytes(self, target: Buffer, byte: int) -> None:
        if target.nbytes:
            runtime.memsetAsync(target.address, byte, target.nbytes, self._stream().ptr)

    def synchronize(self) -> None:
        self._stream().synchronize()

    def wrap(self, array: Any) -> Strided:
        home = int(array.__dlpack_device__()[1])
        if home != self._id:
            raise ValueError(
                f"The array is on GPU {home}, but the current GPU is {self._id}. "
                f"Run this inside `with cupy.cuda.Device({home}):`."
            )
        is_bfloat16 = str(array.dtype).endswith("bfloat16")
        with self._stream():
            if hasattr(array, "detach"):  # PyTorch exports no tensor that records gradients.
                array = array.detach()
                if is_bfloat16:  # CuPy would need ml_dtypes to take it.
                    array = array.view(sys.modules["torch"].int16)
            borrowed = array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
        # DLPack orders only this thread's current stream, and a loader thread's is not the user's.
        runtime.deviceSynchronize()
        dtype = BFLOAT16 if is_bfloat16 else borrowed.dtype
        return Strided(borrowed, borrowed.data.ptr, borrowed.shape, borrowed.strides, dtype)

    def export(self, parts: Sequence[Buffer], like: Any) -> Any:
        self._select()
        # From the caller's own stream and pool. Any stream may still be reading its last contents.
        array = cupy.empty((sum(map(len, parts)), *parts[0].shape[1:]), parts[0].dtype)
        runtime.deviceSynchronize()
        address = array.data.ptr
        for part in parts:
            self.transfer(address, part.address, part.nbytes, runtime.memcpyDeviceToDevice)
            address += part.nbytes
        self.synchronize()
        for kind in type(like).__mro__:  # A subclass may come from any package.
            library = sys.modules.get(kind.__module__.partition(".")[0])
            if library is not None and hasattr(library, "from_dlpack"):
                return array if library is cupy else library.from_dlpack(array)
        return array

    def compile(self, source: str, names: Iterable[str], options: Sequence[str]) -> dict[str, Any]:
        self._select()
        with _raise_memory_error():
            module = cupy.RawModule(code=source, options=tuple(options))
            kernels = {name: module.get_function(name) for name in names}
            for kernel in kernels.values():
                allowed = self.limits.shared_bytes - kernel.shared_size_bytes
                kernel.max_dynamic_shared_size_bytes = allowed
        return {name: kernel.kernel for name, kernel in kernels.items()}

    def bind(self, kernel: Any, plan: LaunchPlan) -> Launch:
        slots = typed_array("Q", plan.packed)
        start, slot_count = slots.buffer_info()
        pointers = typed_array("Q", range(start, start + 8 * slot_count, 8))
        configuration = (kernel.ptr, *plan.grid, *plan.block, plan.shared_bytes)

        def launch(_owners: object = (kernel, plan, slots)) -> None:
            stream, timed_launches = self._stream(), self._timed_launches
            if timed_launches is not None:
                start_event = stream.record(cupy.cuda.Event())
            driver.launchKernel(*configuration, stream.ptr, pointers.buffer_info()[0], 0)
            if timed_launches is not None:
                timed_launches.append((plan.name, start_event, stream.record(cupy.cuda.Event())))

        return launch

    @contextmanager
    def record_kernel_times(self) -> Iterator[KernelTimes]:
        times: KernelTimes = {}
        timed_launches = self._timed_launches = []
        try:
            yield times
        finally:
            self._timed_launches = None
        for name, start_event, end_event in timed_launches:
            end_event.synchronize()
            launch_count, seconds = times.get(name, (0, 0.0))
            seconds += cupy.cuda.get_elapsed_time(start_event, end_event) / 1000
            times[name] = launch_count + 1, seconds
