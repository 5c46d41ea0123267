"""Large copies through two fixed areas of pinned memory: one is filled while the other travels."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from functools import cached_property
from typing import Protocol

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, PieceCallback
from gpukm.threads import submit_or_run

# One core copies more slowly than PCIe does, above all into pages that it touches first.
COPY_THREADS = min(8, os.cpu_count() or 1)


class Area(Protocol):
    """Host memory that the device copies to and from in the background."""

    bytes: np.ndarray

    def send(self, target: Buffer) -> None: ...

    def receive(self, source: Buffer) -> None: ...

    def wait(self) -> None:
        """Until the last copy has ended."""


def _pieces(buffer: Buffer, host: np.ndarray, capacity: int) -> Iterator[tuple[Buffer, np.ndarray]]:
    step = capacity // (buffer.nbytes // len(buffer))
    if step == 0:
        for index, row in enumerate(host):
            yield from _pieces(buffer[index : index + 1].view(row.shape), row, capacity)
        return
    for start in range(0, len(buffer), step):
        yield buffer[start : start + step], host[start : start + step]


def _shaped(area: Area, like: Buffer) -> np.ndarray:
    return area.bytes[: like.nbytes].view(like.dtype).reshape(like.shape)


def _copy(pool: Executor, target: np.ndarray, source: np.ndarray) -> None:
    shares = (np.array_split(array, COPY_THREADS) for array in (target, source))
    futures = [submit_or_run(pool, np.copyto, a, b, "unsafe") for a, b in zip(*shares, strict=True)]
    try:
        for future in futures:
            future.result()
    finally:  # After Ctrl-C, no thread may still write to an area that the next copy fills.
        wait(futures)


class Staging:
    def __init__(self, new_area: Callable[[], Area]) -> None:
        self._new_area = new_area
        self._lock = threading.Lock()
        self._pool = ThreadPoolExecutor(COPY_THREADS, thread_name_prefix="gpukm-copy")

    @cached_property
    def areas(self) -> list[Area]:
        return [self._new_area(), self._new_area()]

    def _turns(self, buffer: Buffer, host: np.ndarray) -> list[tuple[Area, Buffer, np.ndarray]]:
        pieces = _pieces(buffer, host, self.areas[0].bytes.size)
        return [(area, *piece) for area, piece in zip(itertools.cycle(self.areas), pieces)]

    def write(self, target: Buffer, source: np.ndarray, on_piece: PieceCallback = None) -> None:
        """The source, of any layout and type, may change as soon as this returns.

        `on_piece` gets each part of `target` once its copy is queued, before the next is filled.
        """
        with self._lock:
            for area, piece, values in self._turns(target, source):
                area.wait()
                _copy(self._pool, _shaped(area, piece), values)
                area.send(piece)
                if on_piece:
                    on_piece(piece)

    def read(self, source: Buffer, target: np.ndarray) -> None:
        with self._lock:
            turns = self._turns(source, target)
            for area, piece, _ in turns[:2]:
                area.receive(piece)
            for index, (area, piece, values) in enumerate(turns):
                area.wait()
                _copy(self._pool, values, _shaped(area, piece))
                if index + 2 < len(turns):
                    area.receive(turns[index + 2][1])
