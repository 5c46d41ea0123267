"""Centers on the device, in the forms that the assignment kernels read."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cuda.buffers import Buffer, Launch
from gpukm.backends.cuda.kmeans.programs import CENTERS, COSTS, get_item_variant
from gpukm.backends.cuda.launch import ceil_div, round_up
from gpukm.backends.cuda.memory import HALF, CudaMemory

CENTER_THREADS = 128  # As in kernels/centers.cu.
ROW_THREADS = 256  # As in kernels/costs.cu, refine.cu and seeding.cu.
PACK_TEAM_SIZE = 8  # As in kernels/pack_row.cuh.

# As in kernels/status.cuh.
STATUS = np.dtype(
    [
        ("stop_reason", np.int32),
        ("step_count", np.int32),
        ("has_labels", np.int32),
        ("max_shift", np.float32),
        ("scaled_error", np.float32),
        ("rounding_error", np.float32),
        ("gain", np.float64),
    ]
)


class StopReason(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    EMPTY_CLUSTER = 2
    FILTER_REJECTED = 3


class CenterFormat(NamedTuple):
    """The forms that a strategy needs for rows of one precision and range."""

    real: np.dtype
    scale: float  # The power of two that turns distances into scaled units.
    has_origin: bool = False
    has_scaled_centers: bool = False
    depth: int = 0  # Columns of the float16 form; 0 for none.
    tile_size: int = 0


class CenterState:
    """Two sets of centers with their status records, and the forms of the one written last.

    An update reads the set of one parity and writes the other, so the centers that the labels
    describe survive it.
    """

    def __init__(self, backend: CudaMemory, x: Buffer, k: int, center_format: CenterFormat) -> None:
        device, (n, d), real = backend.device, x.shape, center_format.real
        self.format = center_format
        self._kernels = backend.kernels(CENTERS, REAL=real)
        self._block_count = backend.grid(k, 1)
        centers, statuses = device.empty((2 * k, d), np.float64), device.empty(2, STATUS)
        self.centers, self.statuses = (centers[:k], centers[k:]), (statuses[:1], statuses[1:])

        forms: dict[str, Buffer | None] = dict.fromkeys(
            ["origin", "float32_centers", "scaled_centers", "packed_centers", "norms"]
        )
        forms["shifts"] = device.empty(k, np.float32)
        if real == np.float32:
            forms["float32_centers"] = device.empty((k, d), real)
        if center_format.has_scaled_centers:
            forms["scaled_centers"] = device.empty((k, d), np.float32)
        if center_format.depth:
            padded_count = round_up(k, center_format.tile_size)
            forms["packed_centers"] = device.empty((padded_count, center_format.depth), HALF)
            forms["norms"] = device.empty(padded_count, np.float32)
        if center_format.has_origin:
            forms["origin"] = device.empty(d, real)
            backend.kernels(COSTS, **get_item_variant(x.dtype)).launch(
                "sample_origin", ceil_div(d, ROW_THREADS), ROW_THREADS,
                x, n, d, center_format.scale, forms["origin"],
            )  # fmt: skip
        self.nbytes = sum(b.nbytes for b in (centers, statuses, *forms.values()) if b is not None)

        common = {**forms, **center_format._asdict(), **backend.reduction_buffers, "k": k, "d": d}
        # Kernel arguments by the parity of the current centers.
        self.arguments = [
            common
            | {
                "status": self.statuses[parity],
                "centers": self.centers[parity],
                "rounded_centers": forms["float32_centers"] or self.centers[parity],
                "next_status": self.statuses[1 - parity],
                "next_centers": self.centers[1 - parity],
            }
            for parity in (0, 1)
        ]

    def bind_update(self, parity: int, arguments: Mapping[str, Any]) -> Launch:
        """Bind the update from the centers of `parity`. `arguments` selects its mode."""
        return self._kernels.bind_by_name(
            "update_centers",
            self._block_count,
            CENTER_THREADS,
            {**_UNUSED_ARGUMENTS, **self.arguments[parity], **arguments},
        )

    def bind_read_sums(self, parity: int, arguments: Mapping[str, Any]) -> Launch:
        arguments = {**self.arguments[parity], **arguments}
        return self._kernels.bind_by_name("read_sums", self._block_count, CENTER_THREADS, arguments)


_UNUSED_ARGUMENTS = {
    **dict.fromkeys(["source", "keeps", "batch_costs", "batch_records", "center_history"]),
    "batch_cost_count": 0,
    "unit_length": False,
    "min_gain": -np.inf,
}
