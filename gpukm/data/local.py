"""Rows in this process. Resident data is streamed data whose chunks are kept."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from traceback import clear_frames
from typing import Any

import numpy as np

from gpukm.data.sources import Source
from gpukm.protocols import Array, Backend, BadValueError, Chunk, Merge, Step, add_records
from gpukm.threads import submit_or_run

ALWAYS_FITS = 64 << 20  # asking the system for its free memory would take longer than a tiny job

_SCRATCH_PER_ROW = 48  # bytes of labels, distances and weights that a step may hold for a row
_MIN_CACHE_PER_ROW = 16  # bytes of labels and bounds, without which keeping rows gains little
_CHUNKS_IN_LIMIT = 8  # one computed, one loading and the reader's copy fit in half the limit
_LARGEST_STREAMED_CHUNK = 128 << 20  # Ctrl-C waits for the chunk that is being read
_SMALLEST_RETRY = 1 << 16
_SHARE_OF_FREE_MEMORY = 0.7


def default_limit(backend: Backend) -> int:
    return max(int(_SHARE_OF_FREE_MEMORY * backend.free_bytes()), 1 << 20)


class LocalRows:
    def __init__(
        self,
        source: Source,
        backend: Backend,
        memory_limit: int,
        weights: np.ndarray | None = None,
        *,
        unit_rows: bool = False,
        revisited: bool = True,
        max_cache_per_row: int = 1 << 40,
        assigns_only: bool = False,
    ) -> None:
        """Rows that are not `revisited` keep no streamed chunks and no caches.

        `assigns_only` is that of `gpukm.inputs.open_rows`.
        """
        self.source, self.backend, self.weights = source, backend, weights
        self.n_rows, self.n_columns, self.dtype = source.n_rows, source.n_columns, source.dtype
        self.n_weighted = self.n_rows if weights is None else int(np.count_nonzero(weights))
        self.total_weight = float(self.n_rows if weights is None else weights.sum())
        self.has_unequal_weights = weights is not None and bool(np.ptp(weights))
        self._unit_rows, self._revisited = unit_rows, revisited
        self._row_bytes = self.n_columns * self.dtype.itemsize + _SCRATCH_PER_ROW
        self._max_cache_per_row = max_cache_per_row if revisited else 0
        self._n_checked = 0
        # Rows far below the limit get all the cache they can use either way.
        is_large = _CHUNKS_IN_LIMIT * self.n_rows * self._row_bytes > memory_limit
        self._is_borrowed = is_large and self._can_borrow_gpu_rows(assigns_only)
        self._plan(memory_limit)

    def _can_borrow_gpu_rows(self, assigns_only: bool) -> bool:
        """Return whether the job reads the user's GPU array in place, at no cost in memory."""
        if self.source.gpu_array is None or self._unit_rows:
            return False
        data = self.backend.load(next(self.source.blocks(0, 2)), self.dtype, check=False).data
        return self.source.lends(data) and (assigns_only or data.dtype == self.dtype)

    def _plan(self, memory_limit: int) -> None:
        self.memory_limit = memory_limit
        self._scratch_bytes = memory_limit // _CHUNKS_IN_LIMIT
        self._kept: list[Chunk] = []
        if self._is_borrowed:
            held_per_row = _SCRATCH_PER_ROW
            needed_bytes = self.n_rows * (held_per_row + _MIN_CACHE_PER_ROW)
        else:  # Half is left for a reader's copy while loading, and for caches afterwards.
            held_per_row = self._row_bytes
            needed_bytes = 2 * self.n_rows * held_per_row
        self.fits = needed_bytes <= memory_limit
        self.is_streamed = not self.fits
        if self.fits:
            self._chunk_rows = self.n_rows
            spare_per_row = (memory_limit - self._scratch_bytes) // self.n_rows - held_per_row
        else:
            chunk_bytes = min(memory_limit // _CHUNKS_IN_LIMIT, _LARGEST_STREAMED_CHUNK)
            self._chunk_rows = max(1, chunk_bytes // self._row_bytes)
            spare_per_row = min(self._row_bytes // 2, 128)
        self._cache_per_row = min(spare_per_row, self._max_cache_per_row)
        self._room = memory_limit // 2 if self._revisited else -1  # for keeping streamed chunks
        self.resident_bytes = self.n_rows * (held_per_row + self._cache_per_row)

    def resident(self) -> Chunk | None:
        def load_all() -> Chunk | None:
            return list(self._chunks())[0] if self.fits else None  # noqa: RUF015

        return self._shrinking(load_all)

    def reduce[Record](self, step: Step[Record], merge: Merge[Record] = add_records) -> Record:
        def run() -> Record:
            with closing(self._chunks()) as chunks:
                total = step(self.backend, next(chunks))
                for chunk in chunks:
                    total = merge(self.backend, total, step(self.backend, chunk))
            return total

        return self._shrinking(run)

    def map(self, step: Step[Array]) -> Any:
        if self.source.gpu_array is None:
            return self.map_reduce(lambda backend, chunk: (step(backend, chunk), None))[0]
        parts = self.reduce(lambda *given: [step(*given)], lambda _, left, right: left + right)
        return self.backend.export(parts, self.source.gpu_array)

    def map_reduce[Record](self, step: Step[tuple[Array, Record]]) -> tuple[Any, Record]:
        output: Any = None

        def collect(backend: Backend, chunk: Chunk) -> Record:
            nonlocal output
            values, record = step(backend, chunk)
            part = backend.download(values)
            if chunk.n_rows == self.n_rows:
                output = part
                return record
            if output is None:
                output = np.empty((self.n_rows, *part.shape[1:]), part.dtype)
            output[self._span(chunk)] = part
            return record

        record = self.reduce(collect)
        return output, record

    def take(self, rows: np.ndarray) -> Chunk:
        if (whole := self.resident()) is not None:
            return self.backend.take(whole, rows)
        order = np.argsort(rows)
        ascending = rows[order]
        taken = np.empty((len(rows), self.n_columns), self.dtype)

        def collect(backend: Backend, chunk: Chunk) -> None:
            span = self._span(chunk)
            first, last = ascending.searchsorted([span.start, span.stop])
            if last > first:
                part = backend.take(chunk, ascending[first:last] - span.start)
                taken[order[first:last]] = backend.download_rows(part)

        # The first pass checks every value, so it is never skipped.
        gathered = self.source.gather(ascending) if self._n_checked == self.n_rows else None
        if gathered is None:
            self.reduce(collect)
        else:
            taken[order] = gathered
        unit_rows = self._unit_rows and gathered is not None
        chunk = self.backend.load(taken, self.dtype, unit_rows=unit_rows, check=False)
        chunk.scratch_bytes = self._scratch_bytes
        if self.weights is not None:
            chunk.weights = self.backend.upload(self.weights[rows])
        return chunk

    def close(self) -> None:
        self._kept = []

    def _span(self, chunk: Chunk) -> slice:
        start = chunk.start - self.source.first_row
        return slice(start, start + chunk.n_rows)

    def _shrinking[Record](self, run: Callable[[], Record]) -> Record:
        """Run a pass, and again in smaller chunks for as long as memory runs out."""
        while True:
            try:
                return run()
            except MemoryError as error:
                in_use = min(self.memory_limit, 2 * self.n_rows * self._row_bytes)
                if in_use < _SMALLEST_RETRY:
                    raise
                # The loader's future and this error form a cycle that holds the pass's buffers.
                clear_frames(error.__traceback__)
            self._plan(in_use // 2)

    def _chunks(self) -> Generator[Chunk, None, None]:
        start = sum(chunk.n_rows for chunk in self._kept)
        if start == self.n_rows:
            yield from self._kept
            return
        loading = self._load_from(start)
        if self.fits:
            self._kept = list(loading)
            self._kept[0].cache_bytes = self._cache_per_row * self.n_rows
            yield from self._kept
            return
        with _one_ahead(loading) as chunks:
            yield from self._kept
            for chunk in chunks:
                self._keep_if_room(chunk)
                yield chunk

    def _keep_if_room(self, chunk: Chunk) -> None:
        """The first chunks stay: least-recently-used would never hit on a cyclic scan."""
        per_row = self._cache_per_row + (0 if chunk.weights is None else 8)
        if not self.source.lends(chunk.data):
            per_row += self.n_columns * self.dtype.itemsize
        if per_row * chunk.n_rows <= self._room:
            self._room -= per_row * chunk.n_rows
            chunk.cache_bytes = self._cache_per_row * chunk.n_rows
            self._kept.append(chunk)
        else:
            self._room = -1  # a shorter chunk further on must not be kept either

    def _load_from(self, start: int) -> Generator[Chunk, None, None]:
        for block in self.source.blocks(start, self._chunk_rows):
            stop = start + block.shape[0]
            if self._unit_rows and self.weights is not None and isinstance(block, np.ndarray):
                block = _fill_dropped_zero_rows(block, self.weights[start:stop])
            try:
                chunk = self.backend.load(
                    block, self.dtype, unit_rows=self._unit_rows, check=stop > self._n_checked
                )
            except BadValueError as error:
                raise self.source.explain(error, start) from None
            del block
            self._n_checked = max(self._n_checked, stop)
            chunk.start, chunk.scratch_bytes = self.source.first_row + start, self._scratch_bytes
            if self.weights is not None:
                chunk.weights = self.backend.upload(self.weights[start:stop])
            yield chunk
            start = stop


def _fill_dropped_zero_rows(block: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Give a direction to each row of zeros that has weight 0, copying the block if it has any."""
    dropped = np.flatnonzero(weights == 0)
    zero_rows = dropped[~block[dropped].any(axis=1)]
    if len(zero_rows):
        block = block.copy()
        block[zero_rows] = 1
    return block


@contextmanager
def _one_ahead(chunks: Generator[Chunk, None, None]) -> Iterator[Iterator[Chunk]]:
    """A second thread reads and loads the next chunk while the caller computes on this one."""

    # Ctrl-C while the pool starts or joins its thread leaves that thread running.
    reading = threading.Lock()

    def load() -> Chunk | None:
        with reading:
            return next(chunks, None)

    def receive(coming: Future[Chunk | None]) -> Iterator[Chunk]:
        while (chunk := coming.result()) is not None:
            coming = submit_or_run(loader, load)
            yield chunk

    try:
        with ThreadPoolExecutor(1, thread_name_prefix="gpukm-load") as loader:
            yield receive(submit_or_run(loader, load))
    finally:
        with reading:
            chunks.close()
