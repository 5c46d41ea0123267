"""Tables that can be read in blocks of rows."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from gpukm.protocols import MAX_MAGNITUDE, BadValueError

_DLPACK_CUDA_DEVICES = (2, 13)  # device memory, managed memory
_TILE_VALUES = 1 << 18  # a transpose of this size stays in cache
_TILE_COLUMNS = 128
_FEW_COLUMNS = 8  # strided writes beat a second copy
_LONGEST_CAST = 1 << 26  # values; Ctrl-C cannot interrupt a single cast


class Source(ABC):
    n_rows: int
    n_columns: int
    dtype: np.dtype  # the precision to compute in
    columns: list[Any] | None = None
    gpu_array: Any = None  # the input itself, where it lives on a GPU
    has_lazy_output = False
    first_row: int = 0  # where it starts, if it is one block of a larger table

    @abstractmethod
    def blocks(self, start: int, max_rows: int) -> Iterator[Any]:
        """Non-empty 2-D blocks of at most `max_rows` rows, from row `start` to the end.

        If `max_rows` covers all that is left, that is one block.
        """

    def gather(self, rows: np.ndarray) -> np.ndarray | None:
        """The given rows (ascending), or None if a pass over all blocks would be as quick."""
        return None

    def lends(self, data: Any) -> bool:
        """Whether a loaded chunk's data is the input's own memory, so that keeping it is free."""
        return False

    def locate(self, row: int) -> str:
        return f"row {self.first_row + row}"

    def explain(self, error: BadValueError, start: int) -> ValueError:
        """The user's error for a bad value in the block that begins at row `start`."""
        place = self.locate(start + error.row)
        if error.column is None:
            return ValueError(f"Input X is all zeros at {place}, which has no cosine distance.")
        column = error.column if self.columns is None else self.columns[error.column]
        if np.isnan(error.value):
            problem = "NaN (a missing value)"
        elif np.isinf(error.value):
            problem = "infinity"
        else:
            problem = f"{error.value:g}, beyond the limit of {MAX_MAGNITUDE:g},"
        return ValueError(f"Input X contains {problem} at {place}, column {column!r}.")


def is_on_gpu(X: Any) -> bool:
    return hasattr(X, "__dlpack_device__") and X.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES


def to_host(array: Any) -> Any:
    """A small GPU array, such as a start or weights, on the host; anything else unchanged."""
    if not is_on_gpu(array):
        return array
    if not hasattr(array, "detach"):
        cupy = import_module("cupy")
        return (array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)).get()
    tensor = array.detach().cpu()
    return (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()


def index_columns(schema: Any) -> list[str]:
    """The columns of an Arrow schema in which pandas or Dask stored an index."""
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in stored if isinstance(name, str)]


def precision_for(dtype_name: str) -> np.dtype:
    narrow = dtype_name.endswith(("float16", "float32"))
    return np.dtype(np.float32 if narrow else np.float64)


def require_matrix(shape: tuple[Any, ...], dtype: np.dtype, what: str) -> None:
    if len(shape) != 2 or 0 in shape or dtype.kind not in "biuf":
        raise ValueError(
            f"Expected a non-empty 2D array of real numbers, but {what} holds {dtype} "
            f"in shape {shape}."
        )


def fill_from_columns(block: np.ndarray, columns: Sequence[np.ndarray]) -> None:
    """Transpose 1-D columns of any real types into `block`, a cache-sized tile at a time."""
    width = min(len(columns), _TILE_COLUMNS)
    height = max(1, min(_TILE_VALUES // width, len(block)))
    # The padding keeps the tile's rows out of each other's cache sets.
    tile = np.empty((width, height + 16), block.dtype) if width > _FEW_COLUMNS else None
    for top in range(0, len(block), height):
        for left in range(0, len(columns), width):
            target = block[top : top + height, left : left + width].T
            staged = target if tile is None else tile[: target.shape[0], : target.shape[1]]
            for index, values in enumerate(columns[left : left + width]):
                staged[index] = values[top : top + height]
            if tile is not None:
                target[...] = staged


class ArraySource(Source):
    """A 2-D NumPy array or memory map, or a CuPy or PyTorch array on a GPU."""

    def __init__(self, array: Any, *, on_gpu: bool = False) -> None:
        self.array = array
        self.n_rows, self.n_columns = array.shape
        self.dtype = precision_for(str(array.dtype) if on_gpu else array.dtype.type.__name__)
        self.gpu_array = array if on_gpu else None

    def blocks(self, start: int, max_rows: int) -> Iterator[Any]:
        for first in range(start, self.n_rows, max_rows):
            part = self.array[first : first + max_rows]
            yield part if self.gpu_array is not None else as_block(part, self.dtype)

    def gather(self, rows: np.ndarray) -> np.ndarray | None:
        return self.array[rows] if self.gpu_array is None else None

    def lends(self, data: Any) -> bool:
        if self.gpu_array is not None:
            return data.is_borrowed
        return isinstance(data, np.ndarray) and np.may_share_memory(data, self.array)


def as_block(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert what a backend's `load` would convert slowly, or in one very long call."""
    by_columns = abs(part.strides[0]) < abs(part.strides[1]) and not part.flags.c_contiguous
    ready = part.flags.c_contiguous and part.dtype == dtype
    if ready or part.size <= (_TILE_VALUES if by_columns else _LONGEST_CAST):
        return part
    block = np.empty(part.shape, dtype)
    width = min(part.shape[1], _TILE_COLUMNS if by_columns else _TILE_VALUES)
    height = max(1, _TILE_VALUES // 2 // width)
    if by_columns and width <= _FEW_COLUMNS:
        width = 1
    for top in range(0, len(part), height):
        for left in range(0, part.shape[1], width):
            tile = slice(top, top + height), slice(left, left + width)
            block[tile] = part[tile]
    return block
