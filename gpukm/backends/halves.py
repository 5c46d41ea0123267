"""`halve` from other primitives, for backends where a kernel of its own would gain little."""

from typing import Any

import numpy as np

from gpukm.protocols import Array, Chunk
from gpukm.protocols.metrics import Halves


class HalvesByNearest:
    def halve(self: Any, chunk: Chunk, members: Array, centers: np.ndarray) -> Halves:
        part = self.take(chunk, members)
        sides = self.nearest(part, centers, labels=True).labels
        weights, offsets, scatter = map(self.download, self.moments(part, sides, centers))
        counts = weights if part.weights is None else np.bincount(self.download(sides), minlength=2)
        return Halves(sides, np.column_stack([offsets, scatter.sum(axis=1), weights, counts]))
