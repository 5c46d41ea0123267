"""`Rows` over a chunk at hand, so that any algorithm can run on a sample or a batch."""

from typing import Any

import numpy as np

from gpukm.protocols import Array, Backend, Chunk, Merge, Step, add_records


class OneChunk:
    """Per-row output comes back on the host."""

    is_streamed = False

    def __init__(self, backend: Backend, chunk: Chunk, memory_limit: int) -> None:
        self.backend, self.chunk, self.memory_limit = backend, chunk, memory_limit
        chunk.scratch_bytes = min(chunk.scratch_bytes, memory_limit // 8)
        self.n_rows, self.n_columns, self.dtype = chunk.n_rows, chunk.n_columns, chunk.dtype
        self.n_weighted, self.total_weight = chunk.n_rows, float(chunk.n_rows)
        self.has_unequal_weights = False
        if chunk.weights is not None:
            weights = backend.download(chunk.weights)
            self.n_weighted = int(np.count_nonzero(weights))
            self.total_weight = float(weights.sum())
            self.has_unequal_weights = bool(np.ptp(weights))

    def resident(self) -> Chunk:
        return self.chunk

    def reduce[Record](self, step: Step[Record], merge: Merge[Record] = add_records) -> Record:
        return step(self.backend, self.chunk)

    def map(self, step: Step[Array]) -> Any:
        return self.backend.download(step(self.backend, self.chunk))

    def map_reduce[Record](self, step: Step[tuple[Array, Record]]) -> tuple[Any, Record]:
        values, record = step(self.backend, self.chunk)
        return self.backend.download(values), record

    def take(self, rows: np.ndarray) -> Chunk:
        return self.backend.take(self.chunk, rows)

    def close(self) -> None:
        self.chunk.cache.clear()
