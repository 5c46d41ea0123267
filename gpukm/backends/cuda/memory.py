"""Rows and arrays into and out of device memory. A chunk's data is a row-major (n, d) Buffer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from gpukm.backends.cuda.base import CudaBase
from gpukm.backends.cuda.buffers import BFLOAT16, Buffer, Strided, ValueRange
from gpukm.backends.cuda.launch import WARP
from gpukm.backends.cuda.programs import FLOATS, Program, Variant, variants
from gpukm.protocols import MAX_MAGNITUDE, Array, BadValueError, Chunk

HALF = np.dtype(np.float16)
ITEMS = (HALF, *FLOATS)
THREADS = 256
# Narrower float16 rows are widened, which spares the small-row kernels a variant.
NARROWEST_HALF_ROW = 33
_NOT_FOUND = np.iinfo(np.uint64).max


def probe_chunk(backend: Any, n: int, d: int, item: np.dtype, *, weighted: bool = True) -> Chunk:
    """Small seeded rows for a first-use check, stored as `item` on CUDA."""
    random = np.random.default_rng(0)
    rows = (3 * random.normal(size=(8, d)))[random.integers(8, size=n)] + random.normal(size=(n, d))
    chunk = backend.load(rows.astype(item), np.promote_types(item, np.float32))
    chunk.weights = backend.upload(random.integers(0, 4, n) / 3) if weighted else None
    return chunk


def _probe(backend: Any, variant: Variant) -> list[Any]:
    chunk = probe_chunk(backend, 20, 35, variant["ITEM"])
    taken = backend.take(chunk, np.array([19, 0, 7, 7]))
    results = [backend.download_rows(taken), backend.download(taken.weights)]
    if variant["ITEM"] != HALF:
        block = np.arange(-70, 70, dtype=np.int16).reshape(4, 35)
        results.append(backend.download_rows(backend.load(block, chunk.dtype, unit_rows=True)))
    if variant["ITEM"] == np.float64:
        results.append(backend.download(backend.add(chunk.weights, chunk.weights)))
    try:
        backend.load(np.where(np.eye(9, 35, -5), np.nan, 1).astype(variant["ITEM"]), chunk.dtype)
    except BadValueError as error:
        results.append([error.row, error.column])
    return results


MEMORY = Program("memory.cu", variants(ITEM=ITEMS), _probe)


def _decode_value_range(result: np.ndarray, dtype: np.dtype) -> ValueRange:
    """Interpret the output of the kernel `measure_value_range`."""
    largest_bits, negated_smallest_bits, checksum = result.tolist()
    if largest_bits == 0:
        return ValueRange(1, 0, 0.0, checksum)
    smallest_bits = -negated_smallest_bits % (1 << 8 * dtype.itemsize)
    bits = np.array([largest_bits, smallest_bits], f"u{dtype.itemsize}")
    largest, smallest = bits.view(dtype).tolist()
    bottom_exponent = math.frexp(smallest)[1] - np.finfo(dtype).nmant - 1
    return ValueRange(math.frexp(largest)[1], bottom_exponent, largest, checksum)


def _stored_type(given: np.dtype, d: int, dtype: np.dtype, unit_rows: bool) -> np.dtype:
    stays_half = given.type == np.float16 and dtype == np.float32 and d >= NARROWEST_HALF_ROW
    return HALF if stays_half and not unit_rows else np.dtype(dtype)


class CudaMemory(CudaBase):
    def free_bytes(self) -> int:
        return self.device.free_bytes()

    def upload(self, array: np.ndarray | Array) -> Buffer:
        return array if isinstance(array, Buffer) else self.device.upload(array)

    def upload_optional(self, array: np.ndarray | Array | None) -> Buffer | None:
        return None if array is None else self.upload(array)

    def download(self, array: np.ndarray | Array) -> np.ndarray:
        return self.device.read(array) if isinstance(array, Buffer) else array

    def download_rows(self, chunk: Chunk) -> np.ndarray:
        return self.device.read(chunk.data).astype(chunk.dtype, copy=False)

    def rows_of(self, chunk: Chunk) -> Buffer:
        """The rows in the chunk's dtype, for kernels that do not read float16."""
        return self.as_type(chunk.data, chunk.dtype)

    def as_type(self, rows: Buffer, dtype: np.dtype) -> Buffer:
        return rows if rows.dtype == dtype else self._cast(rows, dtype)

    def load(
        self, block: Any, dtype: np.dtype, *, unit_rows: bool = False, check: bool = True
    ) -> Chunk:
        n, d = block.shape
        if isinstance(block, np.ndarray):
            stored = _stored_type(block.dtype, d, dtype, unit_rows)
            with self.device.copy_stream():
                is_narrower = block.dtype.itemsize < stored.itemsize  # Fewer bytes cross the bus.
                if is_narrower:
                    data = self._cast(self.device.upload(block), stored)
                else:
                    data = self._upload_and_measure(block, stored)
                self._check_and_scale(data, unit_rows, check)
        else:
            source = self.device.wrap(block)
            data = Buffer(source, source.address, (n, d), source.dtype)
            stored = _stored_type(source.dtype, d, dtype, unit_rows)
            dense = source.strides == data.strides and source.address % 16 == 0
            if unit_rows or not dense or stored != source.dtype:
                data = self._cast(source, stored)
                self.device.synchronize()  # The caller may now free or change its array.
            self._check_and_scale(data, unit_rows, check)
        return Chunk(data, n, d, np.dtype(dtype))

    def _cast(self, source: Buffer | Strided, stored: np.dtype) -> Buffer:
        (n, d), kind, size = source.shape, source.dtype.kind, source.dtype.itemsize
        if kind not in "biuf" and source.dtype != BFLOAT16:
            raise TypeError(f"GPU arrays of {source.dtype} are not supported.")
        reaches = [(n - 1) * source.strides[0], (d - 1) * source.strides[1]]
        origin = -sum(min(reach, 0) for reach in reaches)
        span = sum(map(abs, reaches)) + size
        raw = Buffer(source.owner, source.address - origin, (span,), np.dtype(np.uint8))
        out = self.device.empty((n, d), stored)
        self.kernels(MEMORY, ITEM=stored).launch(
            "cast_rows", self.grid(n * d, THREADS), THREADS,
            raw, origin, *source.strides, ord(kind), size, n, d, out,
        )  # fmt: skip
        return out

    def get_value_range(self, values: Buffer) -> ValueRange:
        """Return the range of a floating-point buffer. The first call reads it, and waits."""
        if values.value_range is None:
            result = self.device.zeros(3, np.uint64)
            self._measure_values(result, values)
            values.value_range = _decode_value_range(self.device.read(result), values.dtype)
        return values.value_range

    def _measure_values(self, result: Buffer, values: Buffer) -> None:
        self.kernels(MEMORY, ITEM=values.dtype).launch(
            "measure_value_range", self.grid(values.nbytes, 64 * THREADS), THREADS,
            values, values.size, values.address % 16 == 0, result,
        )  # fmt: skip

    def _upload_and_measure(self, block: np.ndarray, stored: np.dtype) -> Buffer:
        """Upload rows, measuring each piece's value range while the next one is prepared."""
        self.kernels(MEMORY, ITEM=stored)  # Its first-use check uploads too, so it cannot nest.
        result = self.device.zeros(3, np.uint64)
        data = self.device.upload(block, stored, partial(self._measure_values, result))
        data.value_range = _decode_value_range(self.device.read(result), stored)
        return data

    def _check_and_scale(self, data: Buffer, unit_rows: bool, check: bool) -> None:
        n, d = data.shape
        if check and not self.get_value_range(data).max_magnitude <= MAX_MAGNITUDE:
            grid = self.grid(n * d, 4 * THREADS)
            index = self._find_first("find_bad_value", grid, data, n * d, MAX_MAGNITUDE)
            value = self.device.read(data.view((n * d,))[index : index + 1])[0]
            raise BadValueError(*divmod(index, d), float(value))
        if unit_rows:
            zero_row = self._find_first("scale_to_unit", self.grid(WARP * n, THREADS), data, n, d)
            data.value_range = None
            if check and zero_row != _NOT_FOUND:
                raise BadValueError(zero_row, None, 0.0)

    def _find_first(self, kernel_name: str, grid: int, data: Buffer, *arguments: Any) -> int:
        """Run a kernel whose last argument gets the lowest index of a fault, and return that."""
        first = self.device.empty(1, np.uint64)
        self.device.fill_bytes(first, 0xFF)
        kernels = self.kernels(MEMORY, ITEM=data.dtype)
        kernels.launch(kernel_name, grid, THREADS, data, *arguments, first)
        return int(self.device.read(first)[0])

    def take(self, chunk: Chunk, rows: Array) -> Chunk:
        rows, d = self.upload(rows), chunk.n_columns
        data = self.device.empty((len(rows), d), chunk.data.dtype)
        weights = None if chunk.weights is None else self.device.empty(len(rows), np.float64)
        self.kernels(MEMORY, ITEM=data.dtype).launch(
            "take_rows", self.grid(data.size, THREADS), THREADS,
            chunk.data, chunk.weights, rows, len(rows), d, data, weights,
        )  # fmt: skip
        # The range of all rows holds for any of them, and spares each sample a wait.
        data.value_range = self.get_value_range(chunk.data)
        if weights and chunk.weights:
            weights.value_range = self.get_value_range(chunk.weights)
        return Chunk(data, len(rows), d, chunk.dtype, weights, scratch_bytes=chunk.scratch_bytes)

    def add(self, left: Array, right: Array) -> Buffer:
        left, right = self.upload(left), self.upload(right)
        out = self.device.empty(left.shape, np.float64)
        self.kernels(MEMORY, ITEM=out.dtype).launch(
            "add", self.grid(out.size, THREADS), THREADS, left, right, out.size, out
        )
        return out

    def export(self, parts: Sequence[Array], like: Any) -> Any:
        return self.device.export([self.upload(part) for part in parts], like)
