"""Host memory, with checks and copies on all cores."""

import numpy as np

from gpukm.backends.cpu import pool
from gpukm.backends.cpu.jit import kernel
from gpukm.backends.cpu.unit import scale_to_unit
from gpukm.backends.host import HostMemory
from gpukm.protocols import MAX_MAGNITUDE

_VALUES_PER_TASK = 1 << 20
_TAKEN_PER_TASK = 1 << 19


@kernel
def _all_within(values: np.ndarray, limit: float) -> bool:
    inside = 0
    for index in range(values.size):
        inside += abs(values[index]) <= limit
    return inside == values.size


class CpuMemory(HostMemory):
    def _all_usable(self, data: np.ndarray) -> bool:
        values = data.reshape(-1)
        limit = data.dtype.type(min(MAX_MAGNITUDE, float(np.finfo(data.dtype).max)))
        spans = pool.spans(values.size, _VALUES_PER_TASK)
        return all(pool.run(lambda span: _all_within(values[span], limit), spans))

    def _unit_rows(self, data: np.ndarray) -> np.ndarray:
        return scale_to_unit(data)

    def _take_rows(self, data: np.ndarray, rows: np.ndarray) -> np.ndarray:
        taken = np.empty((len(rows), data.shape[1]), data.dtype)
        # Under any other mode than "clip" or "wrap", NumPy would fill a copy of `out`.
        pool.run(
            lambda span: data.take(rows[span], axis=0, out=taken[span], mode="clip"),
            pool.spans(len(rows), 1 + _TAKEN_PER_TASK // (data.shape[1] + 16)),
        )
        return taken
