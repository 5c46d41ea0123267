"""Mini-batch steps that are queued many at a time, on one reused batch."""

from collections.abc import Callable

import numpy as np

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.kmeans.assigner import Assigner
from gpukm.backends.cuda.kmeans.center_state import PACK_TEAM_SIZE, ROW_THREADS
from gpukm.backends.cuda.kmeans.programs import COSTS, get_item_variant
from gpukm.backends.cuda.launch import ceil_div
from gpukm.backends.cuda.memory import CudaMemory
from gpukm.protocols import Chunk
from gpukm.protocols.centers import BatchStep

_COST, _GAIN, _WEIGHTS_START = range(3)  # Columns of `batch_records` in kernels/centers.cu.


class BatchRunner:
    """A batch's rows, gathered from a pool at each step, with their assigner."""

    def __init__(
        self,
        backend: CudaMemory,
        pool: Chunk,
        batch_size: int,
        make_assigner: Callable[[Chunk], Assigner],
    ) -> None:
        self._backend, self._pool_rows, self._pool_weights = backend, pool.data, pool.weights
        self._scratch_bytes = pool.scratch_bytes
        # Taken rows inherit the pool's value range, which then holds for every batch.
        self._batch = backend.take(pool, np.zeros(batch_size, np.int64))
        self.assigner = make_assigner(self._batch)
        self._packed_rows = self.assigner.delegate_packing()
        self._row_costs = self.assigner.enable_row_costs()
        self._costs = self._row_costs or backend.device.empty(1, np.float64)

    def is_reusable_for(self, pool: Chunk, batch_size: int, k: int) -> bool:
        is_same_pool = pool.data is self._pool_rows and pool.weights is self._pool_weights
        return is_same_pool and (batch_size, k) == (self.assigner.n, self.assigner.k)

    def run_steps(
        self,
        batch_indices: np.ndarray,
        keeps: np.ndarray,
        centers: Buffer,
        seen: np.ndarray,
        unit_length: bool,
    ) -> tuple[list[BatchStep], bool]:
        """Run the first steps, as many as time and scratch memory allow, and wait once.

        Also return whether a step was abandoned because its filter left too much to recheck.
        """
        device, assigner = self._backend.device, self.assigner
        max_steps = min(len(keeps), max(1, self._scratch_bytes // centers.nbytes))
        step_count = assigner.count_steps_per_wait(max_steps)
        records = np.full((step_count + 1, _WEIGHTS_START + assigner.k), np.nan)
        records[0, _WEIGHTS_START:] = seen
        history = device.empty((step_count, *centers.shape), np.float64)
        arguments = {
            "pool_rows": self._pool_rows,
            "pool_weights": self._pool_weights,
            "batch_indices": device.upload(batch_indices[:step_count]),
            "n": assigner.n,
            "x": assigner.x,
            "weights": assigner.weights,
            **self._packed_rows,
        }
        device_records = device.upload(records)
        mode = {
            "keeps": device.upload(keeps[:step_count]),
            "batch_costs": self._costs,
            "batch_cost_count": len(self._costs),
            "batch_records": device_records,
            "center_history": history,
            "unit_length": unit_length,
        }
        assigner.set_centers(centers)
        kernels = self._backend.kernels(COSTS, **get_item_variant(assigner.x.dtype))
        gather_grid = ceil_div(assigner.n * PACK_TEAM_SIZE, ROW_THREADS)
        iterations = [
            [
                kernels.bind_by_name(
                    "gather_batch",
                    gather_grid,
                    ROW_THREADS,
                    assigner.center_state.arguments[parity] | arguments,
                ),
                *assigner.get_pass_launches(parity, has_labels=False),
                *([] if self._row_costs else [assigner.bind_costs(parity, self._costs)]),
                assigner.bind_update(parity, **mode),
            ]
            for parity in (0, 1)
        ]
        for step in range(step_count):
            for launch in iterations[(assigner.parity + step) % 2]:
                launch()
        records = device.read(device_records)[1:]
        records = records[~np.isnan(records[:, _COST])]
        steps = [
            BatchStep(
                history[step : step + 1].view(centers.shape),
                record[_WEIGHTS_START:],
                float(record[_COST]),
                float(record[_GAIN]),
            )
            for step, record in enumerate(records)
        ]
        return steps, len(steps) < step_count
