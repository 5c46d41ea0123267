"""Excel workbooks."""

import warnings
import zlib
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from gpukm.analysis.tables.base import (
    Batch,
    Dialect,
    Table,
    batches_of,
    from_objects,
    numbered,
    quoted,
)
from gpukm.analysis.tables.layout import count_preamble_rows, describe_preamble

_SAMPLE_ROWS = 200


class _Uncalculated(NamedTuple):
    """A formula that was saved without its value, as libraries save them."""

    address: str


def open_workbook(path: Path, dialect: Dialect) -> Table:
    rows, sheet_names = _read_values(path, dialect.sheet)
    title, notes = path.name, []
    if dialect.sheet is None and len(sheet_names) > 1:
        title = f"the first sheet of {path.name} (`sheet` picks another)"
        notes.append(f"Read the first of {len(sheet_names)} sheets, {sheet_names[0]!r}.")
    skip_lines = dialect.skip_lines
    if skip_lines is None:
        sample = _format_rows(rows[:_SAMPLE_ROWS])
        skip_lines = count_preamble_rows(sample)
        notes += describe_preamble(sample[:skip_lines])
    rows = rows[skip_lines:]
    filled = [index for index, row in enumerate(rows) if _has_values(row)]
    if not filled:
        raise ValueError(f"There are no rows in {title}.")
    columns = list(filter(_has_values, zip_longest(*rows[filled[0] : filled[-1] + 1])))
    is_named = dialect.header is not False
    if is_named:
        _refuse_uncalculated((column[0] for column in columns), path)
    headers = ["" if column[0] is None else str(column[0]) for column in columns]
    skipped = filled[: is_named + dialect.skip_rows]
    start_row = skipped[-1] + 1 - filled[0] if skipped else 0
    columns = [column[start_row:] for column in columns]

    def read(positions: list[int]) -> Iterable[Batch]:
        wanted = [columns[position] for position in positions]
        _refuse_uncalculated(chain(*wanted), path)
        return batches_of(list(map(from_objects, wanted)))

    headers = headers if is_named else numbered(len(columns))
    return Table(
        headers,
        read,
        dialect,
        title,
        "sheet",
        notes,
        cells=dict(enumerate(columns)),
        is_named=is_named,
    )


def _format_rows(rows: list[list[Any]]) -> list[Sequence[str]]:
    """Return the rows as text, all of one width and without the columns that are empty."""
    columns = filter(_has_values, zip_longest(*rows))
    return [
        ["" if cell is None else str(cell) for cell in row] for row in zip(*columns, strict=True)
    ]


def _read_values(path: Path, name: str | None) -> tuple[list[list[Any]], list[str]]:
    """A formula gives the value that was saved with it."""
    written, sheet_names = _read_sheet(path, name, data_only=False)
    rows = [[cell.value for cell in row] for row in written]
    formulas = [cell for row in written for cell in row if cell.data_type == "f"]
    saved = _read_sheet(path, name, data_only=True)[0] if formulas else []
    results = [saved[cell.row - 1][cell.column - 1] for cell in formulas]
    # XlsxWriter saves 0 for every formula, and asks the next program to calculate them.
    with ZipFile(path) as archive:
        are_stubs = not any(cell.value for cell in results) and any(
            b'fullCalcOnLoad="1"' in archive.read(member)
            for member in archive.namelist()
            if member.endswith("workbook.xml")
        )
    for cell in results:
        is_known = cell.data_type == "str" or not (cell.value is None or are_stubs)  # "str" is ""
        value = cell.value if is_known else _Uncalculated(cell.coordinate)
        rows[cell.row - 1][cell.column - 1] = value
    return rows, sheet_names


def _read_sheet(path: Path, name: str | None, data_only: bool) -> tuple[list[Any], list[str]]:
    from openpyxl import load_workbook

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about styles
            book = load_workbook(file, read_only=True, data_only=data_only)
            sheets = {sheet.title: sheet for sheet in book.worksheets}
            if (sheet := sheets.get(name or book.worksheets[0].title)) is not None:
                sheet.reset_dimensions()  # some programs state them wrongly
                return list(sheet.rows), list(sheets)
    except (BadZipFile, KeyError, IndexError, SyntaxError, zlib.error) as error:
        raise ValueError(f"Cannot read {path.name} as an .xlsx workbook: {error}") from error
    raise ValueError(f"{path.name} has no sheet {name!r}. It has {quoted(list(sheets))}.")


def _refuse_uncalculated(cells: Iterable[Any], path: Path) -> None:
    for cell in cells:
        if isinstance(cell, _Uncalculated):
            raise ValueError(
                f"The formula in cell {cell.address} of {path.name} has no saved value. Open the "
                "file in a spreadsheet, let it calculate, and save it."
            )


def _has_values(cells: Iterable[Any]) -> bool:
    return any(cell is not None for cell in cells)
