"""The kernel files of k-means, with their variants and first-use probes."""

from typing import Any, NamedTuple

import numpy as np

from gpukm.backends.cuda.memory import HALF, ITEMS, CudaMemory, probe_chunk
from gpukm.backends.cuda.programs import FLOATS, Program, Variant, variants

# A variant that leaves more than this fraction of a probe's distances to recheck is rejected.
_MAX_RECHECK_FRACTION = 1 / 16
_PROBE_ROW_COUNT = 150
_PROBE_WIDTHS = (35, 36)  # Rows are read by scalar loads, or by vector loads.
SLICE_COLUMNS = 64  # As in kernels/filter_layout.cuh.


def get_item_variant(item: np.dtype) -> Variant:
    return {"ITEM": item, "REAL": np.dtype(np.float32) if item == HALF else item}


ITEM_VARIANTS = [get_item_variant(item) for item in ITEMS]


class FilterShape(NamedTuple):
    """The macros of kernels/filter.cu."""

    RESIDENT_SLICES: int
    TILE_SIZE: int
    WARPS: int
    ROW_TILES: int
    STAGES: int
    BLOCKS_PER_SM: int


# By increasing row width. These fit the 64 KB of shared memory of sm_75.
FILTER_SHAPES = [
    FilterShape(1, 64, 4, 2, 3, 2),
    FilterShape(2, 64, 4, 2, 3, 2),
    FilterShape(0, 64, 4, 2, 3, 2),
]


def _probe_strategy(backend: Any, strategy: str, item: np.dtype, d: int, k: int) -> list[Any]:
    """Run two Lloyd iterations, the first from a start with a tie in it."""
    chunk = probe_chunk(backend, _PROBE_ROW_COUNT, d, item)
    chunk.cache_bytes = 1 << 22
    centers = backend.download_rows(chunk)[np.arange(k) % (k - 1)].astype(np.float64)
    is_cuda = isinstance(backend, CudaMemory)
    options = {"strategy": strategy} if is_cuda else {}
    results = []
    for step in (0.125, 0):
        nearest = backend.nearest(
            chunk, centers, labels=True, distances=True, sums=True, cost=True, **options
        )
        move = backend.move_centers(centers, nearest, chunk.dtype)
        results += [*map(backend.download, (*nearest, move.centers)), move.gain, move.n_empty]
        centers = centers + step * (np.arange(k) % 3)[:, None]
    if is_cuda:
        recheck_count = chunk.cache["assigner"].read_recheck_count()
        if recheck_count > _MAX_RECHECK_FRACTION * _PROBE_ROW_COUNT * k:
            raise ValueError(f"it rechecked {recheck_count} of {_PROBE_ROW_COUNT * k} distances")
    return results


def _probe_steps(backend: Any, item: np.dtype) -> list[Any]:
    """Run mini-batch steps, which update the centers without the host."""
    chunk = probe_chunk(backend, _PROBE_ROW_COUNT, 35, item)
    centers = backend.download_rows(chunk)[:5].astype(np.float64)
    indices, keeps = np.arange(_PROBE_ROW_COUNT).reshape(2, -1), np.array([0, 0.5])
    *_, step = backend.iter_batch_steps(chunk, indices, keeps, centers, np.zeros(5), False)
    return list(map(backend.download, step))


def _probe_direct(backend: Any, variant: Variant) -> list[Any]:
    """Kernels that all strategies share are probed with the one that has no substitute."""
    item = variant.get("ITEM", variant["REAL"])
    results = [r for d in _PROBE_WIDTHS for r in _probe_strategy(backend, "direct", item, d, 71)]
    return results + _probe_steps(backend, item)


def _probe_fused(backend: Any, variant: Variant) -> list[Any]:
    return _probe_strategy(backend, "fused", variant["ITEM"], variant["WIDTH"] - 1, 9)


def _probe_filter(backend: Any, variant: Variant) -> list[Any]:
    d = (variant["RESIDENT_SLICES"] or 5) * SLICE_COLUMNS - 28
    return _probe_strategy(backend, "tensor", np.dtype(np.float32), d, 140)


def _probe_seeding(backend: Any, variant: Variant) -> list[Any]:
    random, results = np.random.default_rng(0), []
    for d in _PROBE_WIDTHS:
        chunk = probe_chunk(backend, 300, d, variant["ITEM"])
        results.append(backend.choose_seeds(chunk, random.random((3, 9))))
    scores = backend.upload(random.random(300))
    draw = backend.draw_rows(chunk, np.linspace(0.01, 0.99, 9), scores)
    return [
        *results,
        *map(backend.download, draw),
        backend.choose_farthest_seeds(chunk, 0.5, 3),
        *backend.find_highest_scores(chunk, scores, 2, 0.0),
    ]


CENTERS = Program("centers.cu", variants(REAL=FLOATS), _probe_direct)
COSTS = Program("costs.cu", ITEM_VARIANTS, _probe_direct)
REFINE = Program(
    "refine.cu",
    ITEM_VARIANTS,
    _probe_direct,
    instructions={"filter_directly": ["LDS.128", "[FD]FMA"]},
)
FUSED = Program(
    "fused.cu",
    [
        variant
        for variant in variants(ITEM=FLOATS, WIDTH=(4, 8, 16, 32))
        if variant["ITEM"].itemsize * variant["WIDTH"] <= 128
    ],
    _probe_fused,
    instructions={"assign_fused": ["LDS.128", "FFMA"]},
)
FILTER = Program(
    "filter.cu",
    [shape._asdict() for shape in FILTER_SHAPES],
    _probe_filter,
    instructions={"filter_candidates": ["HMMA.16816.F32", "LDSM.16.M88.4", "LDGSTS"]},
)
SEEDING = Program("seeding.cu", ITEM_VARIANTS, _probe_seeding)
