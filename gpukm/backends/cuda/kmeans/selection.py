"""Which strategy assigns a chunk's rows. Each choice and change is logged at level INFO."""

import logging
from collections.abc import Hashable
from threading import Lock

from gpukm.backends.cuda.buffers import Buffer
from gpukm.backends.cuda.kmeans.assigner import Assigner
from gpukm.backends.cuda.kmeans.strategies import (
    DirectAssigner,
    FusedAssigner,
    TensorAssigner,
)
from gpukm.backends.cuda.memory import CudaMemory

logger = logging.getLogger(__name__)

# These thresholds come from instruction counts, and have not been timed.
# The fused pass spends k * (2 * width + 6) instructions on a row. The tensor filter's traffic for a
# row padded to 64 columns takes about as long as this many.
MAX_FUSED_INSTRUCTIONS = 2600
# Below this many rows the tensor filter's extra launches and its wait cost more than they save,
MIN_ROWS_FOR_TENSOR = 1 << 14
# unless one block of the direct filter would have this many center values to go through.
MIN_CENTER_VALUES_FOR_TENSOR = 1 << 13
_MAX_REMEMBERED_COUNT = 1 << 16


class StrategySelector:
    """Remembers, for the life of the process, the rows that the tensor filter cannot separate."""

    def __init__(self, backend: CudaMemory) -> None:
        self._backend = backend
        self._lock = Lock()
        self._rejected: set[Hashable] = set()
        self._logged: set[Hashable] = set()

    def select_strategy(self, x: Buffer, k: int) -> type[Assigner]:
        strategy = next(
            strategy
            for strategy in self._rank_strategies(x, k)
            if strategy is DirectAssigner or self._is_available(strategy, x, k)
        )
        if self._add_key(self._logged, (strategy, x.dtype, x.shape[1], k)):
            logger.info(
                "Assigning %s rows of d=%d to k=%d centers with the %s strategy.",
                x.dtype, x.shape[1], k, strategy.name,
            )  # fmt: skip
        return strategy

    def reject_filter(self, assigner: Assigner) -> None:
        """Record that the tensor filter left too much to recheck on the assigner's rows."""
        self._add_key(self._rejected, self._identify_job(assigner.x, assigner.k))
        logger.info(
            "Leaving the %s strategy for %d rows of d=%d and k=%d: float16 left over %d distances "
            "to recheck.",
            assigner.name, assigner.n, assigner.d, assigner.k, assigner.max_recheck_count,
        )  # fmt: skip

    def _rank_strategies(self, x: Buffer, k: int) -> list[type[Assigner]]:
        n, d = x.shape
        if self._rejected and self._identify_job(x, k) in self._rejected:
            return [FusedAssigner, DirectAssigner]
        if n < MIN_ROWS_FOR_TENSOR and k * d < MIN_CENTER_VALUES_FOR_TENSOR:
            return [FusedAssigner, DirectAssigner]
        width = FusedAssigner.get_variant(x)["WIDTH"]
        if k * (2 * width + 6) <= MAX_FUSED_INSTRUCTIONS:
            return [FusedAssigner, TensorAssigner, DirectAssigner]
        return [TensorAssigner, FusedAssigner, DirectAssigner]

    def _is_available(self, strategy: type[Assigner], x: Buffer, k: int) -> bool:
        if not strategy.supports_shape(x, k):
            return False
        return self._backend.usable(strategy.program, **strategy.get_variant(x))

    def _identify_job(self, x: Buffer, k: int) -> Hashable:
        return x.shape, x.dtype, self._backend.get_value_range(x).checksum, k

    def _add_key(self, keys: set[Hashable], key: Hashable) -> bool:
        """Add `key` to a set of bounded size, and return whether it was new."""
        with self._lock:
            if key in keys:
                return False
            if len(keys) >= _MAX_REMEMBERED_COUNT:
                keys.clear()
            keys.add(key)
            return True
