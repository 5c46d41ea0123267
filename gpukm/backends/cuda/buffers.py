"""Device memory, and what the rest of the backend may ask of a device."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

# NumPy has no such type. Only a foreign array has it, until it is cast.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])

# A display driver resets a card whose kernel runs for 2 s. Kernels reach a quarter of the peak
# rate or more, so a launch of this many seconds at the peak ends within half of that.
_MAX_LAUNCH_SECONDS = 0.25
_NOMINAL_CLOCK_HZ = 1.5e9
# Fused multiply-adds per clock and multiprocessor as (float32, float64), by architecture.
_FMA_LANES = {75: (64, 2), 80: (64, 32), 90: (128, 64), 100: (128, 64)}
_DEFAULT_FMA_LANES = (128, 2)


class ValueRange(NamedTuple):
    """Values are multiples of 2**bottom_exponent, with magnitudes below 2**top_exponent."""

    top_exponent: int
    bottom_exponent: int
    max_magnitude: float  # NaN if any value is.
    checksum: int


@dataclass(eq=False, slots=True)
class Buffer:
    """A C-contiguous device array with no arithmetic: only kernels compute."""

    owner: object
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype
    value_range: ValueRange | None = None  # Set by `CudaMemory.get_value_range`.

    def __bool__(self) -> bool:
        return True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_borrowed(self) -> bool:
        """Whether it is the user's own array, so that keeping it costs no memory."""
        return isinstance(self.owner, Strided)

    @property
    def strides(self) -> tuple[int, ...]:
        inner = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        return tuple(count * self.dtype.itemsize for count in inner)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Buffer:
        """A view of consecutive entries along the first axis."""
        start, stop, step = rows.indices(self.shape[0])
        if step != 1:
            raise IndexError("A buffer can only be sliced in steps of one.")
        entry_shape = self.shape[1:]
        address = self.address + start * math.prod(entry_shape) * self.dtype.itemsize
        return Buffer(self.owner, address, (max(stop - start, 0), *entry_shape), self.dtype)

    def view(self, shape: tuple[int, ...], dtype: DTypeLike | None = None) -> Buffer:
        """The leading bytes under another shape or type."""
        kind = self.dtype if dtype is None else np.dtype(dtype)
        view = Buffer(self.owner, self.address, shape, kind)
        if view.nbytes > self.nbytes:
            raise ValueError(f"A view of {view.nbytes} bytes exceeds its {self.nbytes} bytes.")
        return view


@dataclass(frozen=True)
class Strided:
    """Another library's device array. Strides are in bytes, and may be zero or negative."""

    owner: object
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Limits:
    name: str
    architecture: int  # 90 for sm_90.
    multiprocessors: int
    shared_bytes: int  # The most that one block can ask for.

    @property
    def float32_flops(self) -> float:
        """Peak float32 operations per second on CUDA cores, at a nominal clock."""
        return self._get_flops(0)

    @property
    def float64_flops(self) -> float:
        """Peak float64 operations per second on CUDA cores, at a nominal clock."""
        return self._get_flops(1)

    def get_launch_flops(self, dtype: DTypeLike) -> int:
        """Return the most operations in `dtype` that one launch may do."""
        flops = self.float64_flops if np.dtype(dtype) == np.float64 else self.float32_flops
        return int(flops * _MAX_LAUNCH_SECONDS)

    def _get_flops(self, precision_index: int) -> float:
        lanes = _FMA_LANES.get(self.architecture, _DEFAULT_FMA_LANES)[precision_index]
        return 2 * lanes * self.multiprocessors * _NOMINAL_CLOCK_HZ


Extent = tuple[int, int, int]
Launch = Callable[[], None]
PieceCallback = Callable[[Buffer], None] | None
KernelTimes = dict[str, tuple[int, float]]  # Kernel name to (launch count, seconds).


class LaunchPlan(NamedTuple):
    """A validated launch. `values` keeps the buffers alive whose addresses are in `packed`."""

    name: str
    grid: Extent
    block: Extent
    shared_bytes: int
    packed: bytes  # The arguments, each at the start of an 8-byte slot.
    values: Sequence[Any]


class Device(ABC):
    """One GPU. A thread's calls take effect in the order it makes them."""

    limits: Limits

    @abstractmethod
    def allocate(self, nbytes: int) -> tuple[object, int]:
        """An owner and its address, aligned to 256 bytes. Raises MemoryError."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def upload(
        self, values: np.ndarray, dtype: DTypeLike | None = None, on_piece: PieceCallback = None
    ) -> Buffer:
        """A host array of any layout and byte order, cast. It may change once this returns.

        `on_piece` is called with parts that cover the result. Kernels that it launches on a part
        run while the host prepares the next.
        """

    @abstractmethod
    def read(self, source: Buffer) -> np.ndarray:
        """Wait for earlier work, and copy a buffer to the host."""

    @abstractmethod
    def copy(self, target: Buffer, source: Buffer) -> None: ...

    @abstractmethod
    def fill_bytes(self, target: Buffer, byte: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def copy_stream(self) -> AbstractContextManager[None]:
        """Let this thread's calls overlap other threads' kernels, and wait for them on exit.

        Inside, touch only buffers that were allocated inside.
        """

    @abstractmethod
    def wrap(self, array: Any) -> Strided:
        """Borrow a DLPack array, once its producer has finished writing it."""

    @abstractmethod
    def export(self, parts: Sequence[Buffer], like: Any) -> Any:
        """Join buffers into the same kind of array as `like`."""

    @abstractmethod
    def compile(self, source: str, names: Iterable[str], options: Sequence[str]) -> dict[str, Any]:
        """Return the named kernels of a source with no includes. Raises MemoryError."""

    @abstractmethod
    def bind(self, kernel: Any, plan: LaunchPlan) -> Launch:
        """Return a function that starts the kernel. Nothing is checked: use `Kernels.bind`."""

    @abstractmethod
    def record_kernel_times(self) -> AbstractContextManager[KernelTimes]:
        """Yield a dict that is filled on exit with the time of the kernels launched inside."""

    def empty(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        shape = tuple(map(int, shape)) if isinstance(shape, tuple) else (int(shape),)
        dtype = np.dtype(dtype)
        owner, address = self.allocate(max(math.prod(shape) * dtype.itemsize, 1))
        return Buffer(owner, address, shape, dtype)

    def zeros(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> Buffer:
        buffer = self.empty(shape, dtype)
        self.fill_bytes(buffer, 0)
        return buffer

    def clone(self, source: Buffer) -> Buffer:
        buffer = self.empty(source.shape, source.dtype)
        self.copy(buffer, source)
        return buffer
