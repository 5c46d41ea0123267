"""Named device arrays and scalars, from which kernels take their arguments by parameter name."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gpukm.backends.cuda.buffers import Buffer, Device, Launch
from gpukm.backends.cuda.launch import Kernels, Size, round_up
from gpukm.protocols import Chunk

_ALIGNMENT = 256
# With a cap, batch sizes and so the order of additions do not depend on the free memory.
_MAX_SCRATCH_BYTES = 2 << 30


def get_scratch_bytes(chunk: Chunk) -> int:
    return min(chunk.scratch_bytes, _MAX_SCRATCH_BYTES)


class Workspace(dict[str, Any]):
    """It keeps its launches, whose arguments are packed, so that they can be repeated cheaply."""

    def __init__(self, device: Device, **values: Any) -> None:
        super().__init__(values)
        self.device = device
        self._allocation_sizes: list[int] = []
        self._launches: list[Launch] = []

    @property
    def allocated_bytes(self) -> int:
        return sum(self._allocation_sizes)

    def derive(self, **values: Any) -> Workspace:
        """Return a copy with some values replaced, whose launches and bytes count as this one's."""
        derived = Workspace(self.device, **(self | values))
        derived._allocation_sizes, derived._launches = self._allocation_sizes, self._launches
        return derived

    def allocate(self, **layouts: tuple[int, DTypeLike]) -> None:
        """Add uninitialized flat arrays, each given as (size, dtype), from one allocation."""
        dtypes = [np.dtype(dtype) for _, dtype in layouts.values()]
        offsets = [0]
        for (size, _), dtype in zip(layouts.values(), dtypes, strict=True):
            offsets.append(offsets[-1] + round_up(size * dtype.itemsize, _ALIGNMENT))
        self._allocation_sizes.append(offsets[-1])
        owner, address = self.device.allocate(offsets.pop())
        for (name, (size, _)), dtype, offset in zip(layouts.items(), dtypes, offsets, strict=True):
            self[name] = Buffer(owner, address + offset, (size,), dtype)

    def launch(self, kernels: Kernels, name: str, grid: Size, block: Size, shared: int = 0) -> None:
        self._start(kernels.bind_by_name(name, grid, block, self, shared))

    def fill_zeros(self, buffer: Buffer) -> None:
        self._start(partial(self.device.fill_bytes, buffer, 0))

    def repeat_launches(self) -> None:
        """Start all launches and fills so far again, in order and with the same arguments."""
        for launch in self._launches:
            launch()

    def _start(self, launch: Launch) -> None:
        launch()
        self._launches.append(launch)


def slice_optional(buffer: Buffer | None, rows: slice) -> Buffer | None:
    return None if buffer is None else buffer[rows]
