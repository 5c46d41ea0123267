"""Loads, stores, reductions and register tiles over the vectors of `vector.py`.

Positions are flat offsets into C-ordered arrays, and nothing is bounds-checked. Lane counts are
compile-time constants, the same on every processor, so the order of a sum is too.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from gpukm.backends.cpu import vector
from gpukm.backends.cpu.vector import INT32, VectorType, as_vector, broadcast, call, shuffle, suffix

LANES = 16  # float32 values in 64 bytes
DOUBLE_LANES = 8

# Those that numba compiles for, which its settings may make fewer than the processor has.
FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES

# 64-byte accumulators in a register tile: enough to hide latency, few enough not to spill.
TILE = 8 if "+avx512f" in FEATURES else 4


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An uninitialised array that starts on a cache line, so no vector straddles two."""
    size = np.dtype(dtype).itemsize
    for length in shape:
        size *= length
    raw = np.empty(size + 64, np.uint8)
    return np.ndarray(
        shape, dtype, raw, -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % 64
    )


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def address(context: Any, builder: Any, signature: Any, values: Any, at: int = 0) -> Any:
    """The pointer given by argument `at`, an array, and the next one, a flat offset."""
    data = context.make_array(signature.args[at])(context, builder, values[at]).data
    offset = context.cast(builder, values[at + 1], signature.args[at + 1], types.intp)
    return builder.gep(data, [offset])


def _read(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _write(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _first_lanes(context: Any, builder: Any, count: Any, kind: Any, lanes: int) -> Any:
    limit = broadcast(builder, context.cast(builder, count, kind, types.int32), lanes)
    return builder.icmp_signed("<", ir.Constant(limit.type, list(range(lanes))), limit)


def lane_counter(n_bytes: int) -> Any:
    """Make a function that gives, as a constant, how many of an array's elements fill `n_bytes`."""

    @intrinsic(prefer_literal=True)
    def count(typing: Any, array: Any) -> Any:
        lanes = 8 * n_bytes // array.dtype.bitwidth
        result = types.literal(lanes)
        return result(array), lambda context, *_: context.get_constant(types.intp, lanes)

    return count


lanes_of = lane_counter(64)


@intrinsic(prefer_literal=True)
def splat(typing: Any, scalar: Any, lanes: Any) -> Any:
    result = VectorType(types.unliteral(scalar), lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return as_vector(context, builder, values[0], signature.args[0], result)

    return result(scalar, lanes), generate


@intrinsic(prefer_literal=True)
def load(typing: Any, array: Any, offset: Any, lanes: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        return _read(builder, address(context, builder, signature, values), kind)

    return VectorType(array.dtype, lanes.literal_value)(array, offset, lanes), generate


@intrinsic(prefer_literal=True)
def load_first(typing: Any, array: Any, offset: Any, count: Any, lanes: Any) -> Any:
    """Read only the first `count` lanes; the others are 0."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = context.get_value_type(signature.return_type)
        mask = _first_lanes(context, builder, values[2], signature.args[2], kind.count)
        pointer = builder.bitcast(address(context, builder, signature, values), kind.as_pointer())
        arguments = [pointer, INT32(1), mask, ir.Constant(kind, None)]
        return call(builder, f"llvm.masked.load.{suffix(kind)}.p0", kind, arguments)

    return VectorType(array.dtype, lanes.literal_value)(array, offset, count, lanes), generate


@intrinsic
def store(typing: Any, array: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _write(builder, address(context, builder, signature, values), values[2])

    return (types.void(array, offset, value), generate) if value.dtype == array.dtype else None


@intrinsic
def store_first(typing: Any, array: Any, offset: Any, count: Any, value: Any) -> Any:
    """Write only the first `count` lanes."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        mask = _first_lanes(context, builder, values[2], signature.args[2], value.lanes)
        kind = values[3].type
        pointer = builder.bitcast(address(context, builder, signature, values), kind.as_pointer())
        name = f"llvm.masked.store.{suffix(kind)}.p0"
        call(builder, name, ir.VoidType(), [values[3], pointer, INT32(1), mask])

    matches = value.dtype == array.dtype
    return (types.void(array, offset, count, value), generate) if matches else None


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.bitcast(address(context, builder, signature, values), cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, INT32(0), INT32(3), INT32(1)])

    return types.void(array, offset), generate


@intrinsic
def fetch_later(typing: Any, byte_address: Any) -> Any:
    """Prefetch into the second-level cache. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = builder.inttoptr(values[0], cgutils.voidptr_t)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, INT32(0), INT32(2), INT32(1)])

    return types.void(types.intp), generate


@intrinsic
def convert(typing: Any, value: Any, to: Any) -> Any:
    """Cast the lanes to a NumPy scalar type or an array's dtype; floats truncate to integers."""
    result = VectorType(to.dtype, value.lanes)
    floats = isinstance(value.dtype, types.Float), isinstance(result.dtype, types.Float)
    widens = result.dtype.bitwidth > value.dtype.bitwidth
    name = {
        (True, True): "fpext" if widens else "fptrunc",
        (False, False): "sext" if widens else "trunc",
        (True, False): "fptosi",
        (False, True): "sitofp",
    }[floats]

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, name)(values[0], context.get_value_type(result))

    return result(value, to), generate


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, other: Any) -> Any:
    result: Any = vector.common_vector(chosen, other)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values[1:], signature.args[1:], strict=True)
        return builder.select(values[0], *(as_vector(context, builder, *p, result) for p in pairs))

    return result(mask, chosen, other), generate


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 in the lowest bit."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), ir.IntType(64))

    return types.int64(mask), generate


@intrinsic
def lowest_bit(typing: Any, value: Any) -> Any:
    """The index of the lowest set bit; 64 if there is none."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.int64), generate


@intrinsic
def count_bits(typing: Any, value: Any) -> Any:
    return types.int64(types.int64), lambda _, builder, __, values: builder.ctpop(values[0])


def _across_lanes(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def reduction(typing: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            rest = values[0]
            while (half := rest.type.count // 2) > 0:
                low = shuffle(builder, rest, rest, list(range(half)))
                rest = emit(builder, low, shuffle(builder, rest, rest, list(range(half, 2 * half))))
            return builder.extract_element(rest, INT32(0))

        return value.dtype(value), generate

    return reduction


lane_sum = _across_lanes(vector.emit_add)
lane_min = _across_lanes(vector.emit_min)
lane_max = _across_lanes(vector.emit_max)


@intrinsic
def transpose(
    typing: Any, source: Any, start: Any, stride: Any, target: Any, to: Any, step: Any
) -> Any:
    """Transpose a square of 64-byte rows, `stride` apart, into rows `step` apart."""
    size = 512 // source.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def row(at: int, index: int) -> Any:
            distance = builder.mul(values[at + 2], values[at + 2].type(index))
            return builder.gep(address(context, builder, signature, values, at), [distance])

        kind = ir.VectorType(context.get_value_type(source.dtype), size)
        rows = [_read(builder, row(0, index), kind) for index in range(size)]
        for level in range(size.bit_length() - 1):  # swap blocks across the diagonal, doubling
            gap = 1 << level
            upper = [lane - gap + size if lane & gap else lane for lane in range(size)]
            lower = [lane + size if lane & gap else lane + gap for lane in range(size)]
            for top in (index for index in range(size) if not index & gap):
                pair = rows[top], rows[top + gap]
                rows[top] = shuffle(builder, pair[0], pair[1], upper)
                rows[top + gap] = shuffle(builder, pair[0], pair[1], lower)
        for index in range(size):
            _write(builder, row(3, index), rows[index])

    return types.void(source, start, types.intp, target, to, types.intp), generate


@intrinsic(prefer_literal=True)
def repeat(typing: Any, value: Any, count: Any) -> Any:
    """A register tile: a tuple of `count` copies of a vector."""
    result = types.UniTuple(value, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return context.make_tuple(builder, result, [values[0]] * len(result))

    return result(value, count), generate


@intrinsic(prefer_literal=True)
def offsets(typing: Any, array: Any, start: Any, scale: Any, count: Any) -> Any:
    """The tuple of `array[start + i] * scale`, for a tile whose rows are scattered."""
    result = types.UniTuple(types.intp, count.literal_value)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = address(context, builder, signature, values)
        items = [builder.load(builder.gep(first, [INT32(i)])) for i in range(len(result))]
        items = [context.cast(builder, item, array.dtype, types.intp) for item in items]
        return context.make_tuple(builder, result, [builder.mul(i, values[2]) for i in items])

    return result(array, start, types.intp, count), generate


def tile_update(emit: Callable[..., Any]) -> Any:
    """Make `update(tile, lanes, array, offset, spread)` from `emit(builder, lanes, scalar, sum)`.

    Accumulator i meets `lanes` and the scalar `array[offset + i * spread]` or, where `spread` is
    a tuple, `array[offset + spread[i]]`.
    """

    @intrinsic
    def update(typing: Any, tile: Any, lanes: Any, array: Any, offset: Any, spread: Any) -> Any:
        scattered = isinstance(spread, types.BaseTuple)

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            first = address(context, builder, signature, values, 2)
            sums = []
            for index, total in enumerate(cgutils.unpack_tuple(builder, values[0])):
                if scattered:
                    distance = builder.extract_value(values[4], index)
                else:
                    distance = builder.mul(values[4], values[4].type(index))
                scalar = builder.load(builder.gep(first, [distance]))
                scalar = as_vector(context, builder, scalar, array.dtype, lanes)
                sums.append(emit(builder, values[1], scalar, total))
            return context.make_tuple(builder, tile, sums)

        return tile(tile, lanes, array, offset, spread if scattered else types.intp), generate

    return update


def _emit_squared_gap(builder: Any, lanes: Any, scalar: Any, total: Any) -> Any:
    gap = builder.fsub(lanes, scalar)
    return vector.emit_fma(builder, gap, gap, total)


def _emit_absolute_gap(builder: Any, lanes: Any, scalar: Any, total: Any) -> Any:
    return builder.fadd(vector.emit_abs(builder, builder.fsub(lanes, scalar)), total)


add_absolute_gaps = tile_update(_emit_absolute_gap)
add_products = tile_update(vector.emit_fma)
add_squared_gaps = tile_update(_emit_squared_gap)


@intrinsic
def store_tile(typing: Any, array: Any, offset: Any, stride: Any, tile: Any) -> Any:
    """Write accumulator i at `offset + i * stride`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = address(context, builder, signature, values)
        for index, total in enumerate(cgutils.unpack_tuple(builder, values[3])):
            distance = builder.mul(values[2], values[2].type(index))
            _write(builder, builder.gep(first, [distance]), total)

    matches = tile.dtype.dtype == array.dtype
    return (types.void(array, offset, types.intp, tile), generate) if matches else None
