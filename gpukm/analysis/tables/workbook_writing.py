"""Writing a table as an Excel workbook, without changing a value."""

import datetime
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from gpukm.analysis.tables.base import Batch, Table
from gpukm.analysis.tables.cells import Numbers, format_cells, plain
from gpukm.analysis.tables.retyping import EXACT_DIGITS, find_number_format

_MAX_ROWS, _MAX_COLUMNS, _MAX_CHARACTERS = 1_048_576, 16_384, 32_767
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FIRST_YEAR = 1900  # of a spreadsheet's calendar


def write_workbook(
    file: BinaryIO,
    table: Table,
    headers: list[str],
    batches: Iterable[Batch],
    measurements: Collection[str],
) -> None:
    """Text never becomes a formula. A value that no cell type can hold exactly becomes text."""
    from openpyxl import Workbook

    all_batches = _collect_batches(batches, len(headers))
    book = Workbook(write_only=True)
    sheet = book.create_sheet("clusters")
    try:
        sheet.append([_make_cell(sheet, header) for header in headers])
        for columns in _iter_values(table, all_batches, measurements):
            for row in zip(*columns, strict=True):
                sheet.append([_make_cell(sheet, value) for value in row])
        book.save(file)
    except BaseException:
        # Left open, openpyxl's generators print their own errors when they are collected.
        for close in (
            (sheet._rows.close, sheet._writer.close, sheet._writer.cleanup) if sheet._rows else ()
        ):
            with suppress(Exception):
                close()
        raise


def _collect_batches(batches: Iterable[Batch], column_count: int) -> list[Batch]:
    collected, row_count = [], 0
    for batch in batches:
        collected.append(batch)
        row_count += len(batch[0])
        if row_count >= _MAX_ROWS or column_count > _MAX_COLUMNS:
            raise ValueError(
                f"A sheet holds {_MAX_ROWS:,} rows of {_MAX_COLUMNS:,} columns. "
                "Write .csv or .parquet."
            )
    return collected


def _iter_values(
    table: Table, batches: list[Batch], measurements: Collection[str]
) -> Iterator[list[Sequence[Any]]]:
    """Yield the columns of each batch as Python values."""
    text_count = len(table.names) if table.form == "text" else 0
    formats = {
        index: number_format
        for index in range(text_count)
        if (number_format := find_number_format((batch[index] for batch in batches), table.dialect))
    }
    start_row = 0
    for batch in batches:
        columns: list[Sequence[Any]] = []
        for index, cells in enumerate(batch):
            values: Sequence[Any]
            if index in table.cells:
                values = table.cells[index][start_row : start_row + len(cells)]
                values = _fill_nulls(list(values), [None] * len(cells), cells.is_valid())
            elif index in formats and formats[index].max_digit_count <= EXACT_DIGITS:
                texts = formats[index].standardize(cells)
                parse = Decimal if formats[index].decimal_count else float
                numbers = [text and parse(text) for text in texts.to_pylist()]
                values = _fill_nulls(numbers, cells.to_pylist(), texts.is_valid())
            elif index < text_count and index not in formats and table.names[index] in measurements:
                parsed = Numbers(table.dialect).read(cells)
                values = _fill_nulls(
                    parsed.tolist(), cells.to_pylist(), pa.array(~np.isnan(parsed))
                )
            else:
                values = _to_values(plain(cells))
            columns.append(values)
        start_row += len(batch[0])
        yield columns


def _fill_nulls(values: list[Any], substitutes: list[Any], is_valid: pa.Array) -> list[Any]:
    triples = zip(values, substitutes, is_valid.to_pylist(), strict=True)
    return [value if valid else substitute for value, substitute, valid in triples]


def _to_values(cells: pa.Array) -> list[Any]:
    if pa.types.is_float32(cells.type):  # 0.1, not 0.10000000149
        cells = cells.cast(pa.string()).cast(pa.float64())
    elif isinstance(cells.type, pa.BaseExtensionType):
        with suppress(pa.ArrowException):
            cells = format_cells(cells)
    return cells.to_pylist()


def _make_cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, float) and math.isfinite(value):
        # openpyxl prints 16 digits, and a float64 can need 17.
        return (
            value if float(f"{value:.16g}") == value else _make_typed_cell(sheet, repr(value), "n")
        )
    if isinstance(value, Decimal) and value.is_finite() and _fits_float64(value):
        cell = _make_typed_cell(sheet, f"{value:f}", "n")
        if decimal_count := len(cell.value.partition(".")[2]):
            cell.number_format = "0." + "0" * min(decimal_count, 30)  # Excel's limit
        return cell
    if _has_cell_type(value):
        return value
    text = str(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            text = value.decode()
    if len(text) > _MAX_CHARACTERS or _NOT_IN_XML.search(text):
        raise ValueError(f"A sheet cannot hold the text {text[:40]!r}. Write .csv or .parquet.")
    return _make_typed_cell(sheet, text, "s")


def _make_typed_cell(sheet: Any, text: str, data_type: str) -> Any:
    from openpyxl.cell import WriteOnlyCell

    cell = WriteOnlyCell(sheet, text)
    cell.data_type = data_type
    return cell


def _fits_float64(value: Decimal) -> bool:
    return abs(value) < 10**EXACT_DIGITS and Decimal(repr(float(value))) == value


def _has_cell_type(value: Any) -> bool:
    """Spreadsheets keep times to the millisecond, and have no time zones."""
    if isinstance(value, int):
        return abs(value) < 10**EXACT_DIGITS
    if isinstance(value, datetime.timedelta):
        return not value.microseconds % 1000 and not getattr(value, "nanoseconds", 0)
    if isinstance(value, datetime.date | datetime.time):
        return (
            getattr(value, "tzinfo", None) is None
            and getattr(value, "year", _FIRST_YEAR) >= _FIRST_YEAR
            and not getattr(value, "microsecond", 0) % 1000
            and not getattr(value, "nanosecond", 0)
        )
    return value is None
