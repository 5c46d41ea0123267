"""One pass over a table: parse the columns that may be used, and name their bad cells."""

import re
from collections.abc import Collection
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from gpukm.analysis.records import Column
from gpukm.analysis.tables.base import Table, quoted
from gpukm.analysis.tables.cells import MAX_LEVELS, Levels, Numbers
from gpukm.analysis.tables.units import split_units
from gpukm.protocols import MAX_MAGNITUDE

_HEADING_ROWS = 20


class _Piece(NamedTuple):
    rows: slice
    offset: int  # in the spool
    dtype: np.dtype


def make_reader(
    table: Table, column: Column, *, fitted: bool, is_named: bool = False
) -> Numbers | Levels:
    if column.kind == "numeric":
        reads_units = column.unit is not None if fitted else is_named
        return Numbers(table.dialect, reads_units=reads_units, unit=column.unit)
    return Levels(table, column.name, column.levels, None if fitted else MAX_LEVELS)


class Survey:
    """Parsed columns, kept in `spool` so that the table is read once."""

    def __init__(
        self,
        table: Table,
        columns: list[Column],
        spool: IO[bytes],
        *,
        fitted: bool = False,
        named: Collection[str] = (),
    ) -> None:
        self.table, self._spool = table, spool
        self.readers: dict[str, Numbers | Levels] = {
            column.name: make_reader(table, column, fitted=fitted, is_named=column.name in named)
            for column in columns
        }
        self.n_rows = 0
        self._pieces: dict[str, list[_Piece]] = {name: [] for name in self.readers}
        for batch in table.batches(list(self.readers)):
            for (name, reader), cells in zip(self.readers.items(), batch, strict=True):
                if not np.isnan(values := reader.read(cells)).all():
                    rows = slice(self.n_rows, self.n_rows + len(values))
                    self._pieces[name].append(_Piece(rows, spool.tell(), values.dtype))
                    spool.write(np.ascontiguousarray(values).data)
            self.n_rows += len(batch[0])
        if self.n_rows == 0 and not fitted:
            raise ValueError(f"There are no rows in {table.title}.")

    def is_float32(self, name: str) -> bool:
        return all(piece.dtype == np.float32 for piece in self._pieces[name])

    def values(self, name: str) -> np.ndarray:
        """A whole column, NaN where missing."""
        values = np.full(self.n_rows, np.nan, np.float32 if self.is_float32(name) else np.float64)
        for rows, offset, dtype in self._pieces[name]:
            self._spool.seek(offset)
            size = (rows.stop - rows.start) * dtype.itemsize
            values[rows] = np.frombuffer(self._spool.read(size), dtype)
        return values

    def checked(self, column: Column) -> np.ndarray:
        """A column that is going to be used, or an error that names its first bad cell."""
        name, reader, values = column.name, self.readers[column.name], self.values(column.name)
        if isinstance(reader, Levels):
            if column.kind == "ordinal" and (unknown := values >= len(column.levels)).any():
                row = int(unknown.argmax())
                raise ValueError(
                    f"Column {name!r} has {quoted([reader.levels[int(values[row])]])} at "
                    f"{self.table.locate(row)}, which is not in its order: {quoted(column.levels)}."
                )
            return values
        self.refuse_unread(name)
        if reader.mixes_units:
            raise ValueError(
                f"Column {name!r} has numbers both with and without the unit {reader.unit!r}, so "
                "their scale is ambiguous. Write all of them in one form."
            )
        if cells := reader.signs_of_grouping:
            raise ValueError(
                f"Column {name!r} has {quoted(cells)}, so its points may mark thousands. If they "
                "do, pass `decimal=','` and `thousands='.'`; if not, `thousands=','`."
            )
        if reader.kind not in ("numbers", "categories", "true or false"):
            raise ValueError(f"Column {name!r} holds {reader.kind}, not numbers.")
        if (huge := np.abs(values) > np.float64(MAX_MAGNITUDE)).any():
            row = int(huge.argmax())
            raise ValueError(
                f"Column {name!r} has {values[row]:g} at {self.table.locate(row)}, beyond the "
                f"limit of {MAX_MAGNITUDE:g}. Correct it, or pass `na_values='{values[row]:g}'`."
            )
        return values

    def refuse_unread(self, name: str) -> None:
        reader = self.readers[name]
        if not isinstance(reader, Numbers) or (cell := reader.first_unread) is None:
            return
        advice = "Correct it, mark it as missing with `na_values`, or `exclude` the column."
        is_heading = self.table.has_layout and cell.row < _HEADING_ROWS and reader.n_numbers > 0
        if re.fullmatch(r"\s*[+-]?[0-9.,'\s]+([eE][+-]?[0-9]+)?\s*", cell.text):
            advice = "Say how numbers are written, as in `decimal=','` or `thousands=','`."
        elif unit := split_units(pa.array([cell.text.strip()]), ".")[1][0].as_py():
            if reader.unit not in (None, unit):
                advice = f"The column is in {reader.unit!r}: convert it to one unit."
            elif reader.reads_units:
                advice = "Say how numbers are written, as in `decimal=','` or `thousands=','`."
            else:
                advice = (
                    f"To read values in {unit!r}, name the column in `columns` when clustering."
                )
        elif self.table.form == "text" and len(self.table.names) == 1 and " " in name:
            advice = "If spaces part the columns, pass `separator=' '`."
        elif reader.is_text:
            advice = "Name the column in `nominal` or `ordinal`, or leave it out."
        elif is_heading and name.startswith("Unnamed: "):
            advice = "If it is the header, pass the number of lines above it as `skip_lines`."
        elif is_heading and cell.row < 2 and not re.search(r"[\d#]", cell.text):
            below = self.table.dialect.skip_rows + cell.row + 1
            advice += f" For a row of units, pass `skip_rows={below}`; for a title, `skip_lines`."
        raise ValueError(
            f"Column {name!r} has {quoted([cell.text])} at {self.table.locate(cell.row)}, which "
            f"is not a number. {advice}"
        )
