"""Refusing, before any work, a result that cannot fit."""

import math

from gpukm.backends import open_backend
from gpukm.data.local import ALWAYS_FITS
from gpukm.data.sources import Source


class MemoryLimitError(MemoryError, ValueError):
    """Raised before any work is done, so it is also a fault of the arguments."""


def require_room(
    needed: int, what: str, advice: str, limit: float = math.inf, *, on_gpu: bool = False
) -> None:
    if needed > ALWAYS_FITS:
        limit = min(limit, open_backend("cuda" if on_gpu else "numpy").free_bytes())
    if needed > limit:
        raise MemoryLimitError(
            f"{what} need {_size(needed)}, but {_size(limit)} are available. {advice}"
        )


def require_output_room(source: Source, width: int, what: str, limit: float = math.inf) -> None:
    """For `width` values a row. Lazy output is never held at once."""
    if not source.has_lazy_output:
        require_room(
            source.n_rows * width * source.dtype.itemsize,
            f"{source.n_rows:,} x {width:,} {source.dtype} {what}",
            "Pass fewer rows at a time.",
            limit,
            on_gpu=source.gpu_array is not None,
        )


def _size(n_bytes: float) -> str:
    power = min(int(math.log10(max(n_bytes, 1))) // 3, 4)
    return f"{n_bytes / 1000**power:,.4g} {['bytes', 'kB', 'MB', 'GB', 'TB'][power]}"
