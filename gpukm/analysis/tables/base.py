"""A table is a list of names and a repeatable stream of batches."""

import datetime
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from gpukm.analysis.tables.formulas import unescaped

type Batch = list[pa.Array]
BATCH_ROWS = 1 << 17
_QUIET_SECONDS = 1
_TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta)


@dataclass(frozen=True)
class Dialect:
    """How a file is laid out and how it writes numbers."""

    separator: str | None = None
    encoding: str = "utf-8"
    decimal: str | None = None  # a point, unless a text file can only be read with commas
    thousands: str | None = None
    na_values: Sequence[str] = ()
    skip_lines: int | None = None  # above the header; by default, titles and comments
    skip_rows: int = 0  # below it
    header: bool | None = None
    sheet: str | None = None
    quoting: bool = True  # whether a quote can enclose a cell

    def __post_init__(self) -> None:
        object.__setattr__(self, "na_values", [str(s).strip() for s in as_list(self.na_values)])
        for name in ("separator", "decimal", "thousands"):
            mark = getattr(self, name)
            if mark is not None and (len(mark) != 1 or mark.isalnum()):
                raise ValueError(f"`{name}` must be one punctuation mark or space. Got {mark!r}.")
        if self.decimal_mark == self.thousands:
            raise ValueError("`decimal` and `thousands` must differ.")
        if min(self.skip_lines or 0, self.skip_rows) < 0:
            raise ValueError("`skip_lines` and `skip_rows` must not be negative.")

    @property
    def decimal_mark(self) -> str:
        return self.decimal or "."


READING_OPTIONS = {option.name for option in fields(Dialect)}


@dataclass
class Table:
    headers: list[str]  # as written: they may be padded, empty or repeated
    read: Callable[[list[int]], Iterable[Batch]]  # the columns at the given positions
    dialect: Dialect = field(default_factory=Dialect)
    title: str = "the table"
    form: str = "frame"  # or "text", "sheet" or "binary", for files
    notes: list[str] = field(default_factory=list)
    verbose: bool = False
    cells: Mapping[int, Sequence[Any]] = field(default_factory=dict)  # columns of Python objects
    index: Sequence[str] = ()  # columns in which pandas stored its index
    is_named: bool = True  # or the headers only number the columns
    metadata: dict[bytes, bytes] | None = None  # of an Arrow schema, such as pandas' dtypes
    files: Sequence[Path] = ()  # which must not change between or during the passes over them
    row_names: Sequence[Any] = ()  # a pandas index

    def __post_init__(self) -> None:
        self.names = _distinct(self.headers)
        self._positions = {name: position for position, name in enumerate(self.names)}
        self._file_versions = list(map(_get_file_version, self.files))

    @property
    def has_layout(self) -> bool:
        """Whether people arrange it by hand, with titles, units and totals."""
        return self.form in ("text", "sheet")

    def batches(self, names: Sequence[str]) -> Iterable[Batch]:
        """The next batch is read by a second thread while the caller works on this one."""
        reading = self._read_unchanged([self._positions[name] for name in names])
        with progress_bar(self.verbose, "Reading", " rows") as bar, ThreadPoolExecutor(1) as reader:
            coming = reader.submit(next, reading, None)
            while (batch := coming.result()) is not None:
                coming = reader.submit(next, reading, None)
                if len(batch[0]):
                    yield batch
                    bar.update(len(batch[0]))

    def _read_unchanged(self, positions: list[int]) -> Iterator[Batch]:
        """A change to a file is reported in place of any error that it caused."""
        try:
            yield from self.read(positions)
        except Exception:
            self._validate_file_versions()
            raise
        self._validate_file_versions()

    def _validate_file_versions(self) -> None:
        for file, version in zip(self.files, self._file_versions, strict=True):
            if _get_file_version(file) != version:
                raise ValueError(f"{file} changed while it was being read.")

    def make_empty_batch(self) -> Batch:
        """Return all columns without rows, for a table that has none."""
        untyped = [pa.array([], pa.string()) for _ in self.names]
        return next(iter(self.read(list(range(len(self.names))))), untyped)

    def read_texts(self, row: int) -> list[str]:
        """Return the text cells of one row, and its name in a pandas index."""
        texts, offset = [str(name) for name in self.row_names[row : row + 1]], row
        for batch in self.batches(self.names):
            if 0 <= offset < len(batch[0]):
                values = (cells[offset].as_py() for cells in batch)
                texts += [value for value in values if isinstance(value, str)]
            offset -= len(batch[0])
        return texts

    def find(self, key: Any) -> str:
        """The name of the column that `key` names or, for an int, is the position of."""
        name = str(key).strip()
        if name in self._positions:
            return name
        alike = [own for own in self.names if _loosely(own) == _loosely(name)]
        if len(alike) == 1:
            return alike[0]
        if np.issubdtype(type(key), np.integer) and 0 <= key < len(self.names):
            return self.names[key]
        if close := get_close_matches(name, self.names, 1):
            hint = f"Did you mean {close[0]!r}?"
        else:
            hint = f"It has {quoted(self.names)}."
            if self.has_layout:
                hint += " If the header is further down, pass `skip_lines`."
        raise ValueError(f"There is no column {name!r} in {self.title}. {hint}")

    def header_of(self, name: str) -> str:
        return self.headers[self._positions[name]].strip()

    def locate(self, row: int) -> str:
        return f"row {row}" if self.form == "frame" else f"data row {row + 1}"


def _get_file_version(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def canonical(text: str) -> str:
    """One form of a name or level, whichever program wrote it."""
    return unicodedata.normalize("NFC", text.strip())


def _loosely(name: str) -> str:
    return unescaped(canonical(name)).lower()


def as_list(keys: Any) -> list[Any]:
    """A lone name, or several."""
    if keys is None:
        return []
    return list(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else [keys]


def progress_bar(verbose: bool, label: str, unit: str, total: int | None = None) -> tqdm:
    """Appears only if the work takes a while."""
    style = {"unit": unit, "unit_scale": total is None, "delay": _QUIET_SECONDS, "leave": False}
    return tqdm(desc=label, total=total, disable=not verbose, **style)


def quoted(texts: Sequence[str], most: int = 12) -> str:
    shown = ", ".join(repr(text if len(text) <= 60 else text[:57] + "...") for text in texts[:most])
    return shown + (f" and {len(texts) - most} more" if len(texts) > most else "")


def numbered(count: int) -> list[str]:
    return [f"x{position}" for position in range(count)]


def from_objects(cells: Sequence[Any]) -> pa.Array:
    """A column of one type, or else, as for numbers mixed with text, of each cell's exact text."""
    kinds = {type(cell) for cell in cells if cell is not None}
    if len(kinds) == 1 or all(issubclass(kind, Real) and kind is not bool for kind in kinds):
        with suppress(pa.ArrowException, OverflowError, TypeError):
            array = pa.array(cells)
            if not pa.types.is_temporal(array.type) or _keeps_times(array, cells):
                return array
    return pa.array([None if cell is None else str(cell) for cell in cells], pa.string())


def _keeps_times(array: pa.Array, cells: Sequence[Any]) -> bool:
    """Arrow gives all cells the first one's time zone, and drops nanoseconds."""
    return all(
        cell is None
        or not isinstance(cell, _TIME_TYPES)
        or str(cell) == str(converted)
        or (isinstance(cell, datetime.timedelta) and cell == converted)
        for cell, converted in zip(cells, array.to_pylist(), strict=True)
    )


def batches_of(columns: Sequence[pa.Array | pa.ChunkedArray]) -> Iterator[Batch]:
    table = pa.table(columns, numbered(len(columns)))
    for start in range(0, max(len(table), 1), BATCH_ROWS):
        yield [column.combine_chunks() for column in table.slice(start, BATCH_ROWS)]


def _distinct(headers: list[str]) -> list[str]:
    names = [header.strip() or f"Unnamed: {position}" for position, header in enumerate(headers)]
    taken, repeats = set(names), Counter[str]()
    for position, name in enumerate(names):
        repeats[name] += 1
        if repeats[name] > 1:
            while f"{name}.{repeats[name] - 1}" in taken:
                repeats[name] += 1
            names[position] = f"{name}.{repeats[name] - 1}"
    return names
