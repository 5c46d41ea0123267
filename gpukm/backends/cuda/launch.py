"""Launches, with the checks that CuPy leaves out."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from gpukm.backends.cuda.buffers import Buffer, Device, Extent, Launch, LaunchPlan
from gpukm.backends.cuda.programs import COMPILER_OPTIONS, Parameter, signatures

MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_THREADS = 1024
WARP = 32
TILE_THREADS, TILE_SIDE = 256, 64  # As in kernels/distance_tile.cuh.

Size = int | tuple[int, ...]


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def _extent(name: str, size: Size, limits: Extent) -> Extent:
    x, y, z = (*size, 1, 1)[:3] if isinstance(size, tuple) else (size, 1, 1)
    if not (0 <= x <= limits[0] and 0 <= y <= limits[1] and 0 <= z <= limits[2]):
        raise ValueError(f"The {name} {size} is outside CUDA's limits {limits}.")
    return int(x), int(y), int(z)


def _get_slot_format(parameter: Parameter) -> str:
    """Return the `struct` format of a parameter, padded to 8 bytes."""
    dtype = parameter.dtype
    if parameter.is_pointer or dtype is None:
        return "Q"
    return {"l": "q", "L": "Q"}.get(dtype.char, dtype.char) + "x" * (8 - dtype.itemsize)


class _Signature:
    """Validates and packs the arguments of one kernel."""

    def __init__(self, name: str, parameters: Sequence[Parameter]) -> None:
        self._name = name
        self.parameters = parameters
        self._pointers = [(index, p.dtype) for index, p in enumerate(parameters) if p.is_pointer]
        self._format = struct.Struct("<" + "".join(map(_get_slot_format, parameters)))

    def pack_arguments(self, values: Sequence[Any]) -> bytes:
        if len(values) != len(self.parameters):
            raise TypeError(
                f"Kernel {self._name!r} takes {len(self.parameters)} arguments, not {len(values)}."
            )
        numbers = list(values)
        for index, dtype in self._pointers:
            value = values[index]
            if value is None:
                numbers[index] = 0
            elif isinstance(value, Buffer) and (dtype is None or dtype == value.dtype):
                numbers[index] = value.address
            else:
                raise TypeError(
                    f"Parameter {self.parameters[index].name!r} of kernel {self._name!r} takes a "
                    f"buffer of {dtype}, not a {type(value).__name__} of "
                    f"{getattr(value, 'dtype', 'no dtype')}."
                )
        try:
            return self._format.pack(*numbers)
        except (struct.error, OverflowError) as error:
            scalars = {
                parameter.name: value
                for parameter, value in zip(self.parameters, values, strict=True)
                if not parameter.is_pointer
            }
            raise TypeError(f"Kernel {self._name!r} cannot take {scalars}: {error}.") from error


class Kernels:
    """The kernels of one compiled source."""

    def __init__(self, device: Device, source: str) -> None:
        self._device = device
        self._signatures = {name: _Signature(name, p) for name, p in signatures(source).items()}
        self._compiled = device.compile(source, self._signatures, COMPILER_OPTIONS)
        self.bound_names: set[str] = set()

    def launch(self, name: str, grid: Size, block: Size, *values: Any, shared: int = 0) -> None:
        """Start a kernel once. The arguments are those of `bind`."""
        self.bind(name, grid, block, *values, shared=shared)()

    def bind(self, name: str, grid: Size, block: Size, *values: Any, shared: int = 0) -> Launch:
        """Return a function that starts a kernel with `shared` bytes of dynamic shared memory.

        Numbers are converted to the declared types. A pointer takes a buffer of its type, or None.
        With an empty grid, the function does nothing.
        """
        packed = self._signatures[name].pack_arguments(values)
        blocks, threads = _extent("grid", grid, MAX_GRID), _extent("block", block, MAX_BLOCK)
        if not 1 <= math.prod(threads) <= MAX_THREADS:
            raise ValueError(f"A block has 1 to {MAX_THREADS} threads, not {block}.")
        if not 0 <= shared <= self._device.limits.shared_bytes:
            raise ValueError(
                f"Kernel {name!r} requests shared={shared} bytes, but the device limit is "
                f"{self._device.limits.shared_bytes} bytes per block."
            )
        if 0 in blocks:
            return lambda: None
        self.bound_names.add(name)
        plan = LaunchPlan(name, blocks, threads, int(shared), packed, values)
        return self._device.bind(self._compiled[name], plan)

    def bind_by_name(
        self, name: str, grid: Size, block: Size, arguments: Mapping[str, Any], shared: int = 0
    ) -> Launch:
        """Like `bind`, with each parameter's value looked up by its name in `arguments`."""
        values = [arguments[parameter.name] for parameter in self._signatures[name].parameters]
        return self.bind(name, grid, block, *values, shared=shared)
