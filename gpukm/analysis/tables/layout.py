"""Finding the header and the decimal mark of a file, where only one reading is possible."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import dropwhile
from statistics import mode

from gpukm.analysis.tables.base import Dialect
from gpukm.analysis.tables.cells import MISSING_NUMBERS

type Row = Sequence[str]

_ANY_NUMBER = re.compile(r"\W*\d[\d.,]*([eE][+-]?\d+)?\W*")
_AFFIX = r"[^\w.,]*"  # a sign, a currency or a percent sign
_WITH_SEPARATORS = re.compile(rf"{_AFFIX}((?:\d*[.,])+\d+)(?:[eE][+-]?\d+)?{_AFFIX}")
_COMMA_NOTATION = re.compile(r"\d*,\d+|[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_POINT_NOTATION = re.compile(r"\d*\.\d+|[1-9]\d{0,2}(,\d{3})+(\.\d+)?")


def is_blank(row: Row) -> bool:
    return not "".join(row).strip()


def is_comment(row: Row) -> bool:
    return bool(row) and row[0].lstrip().startswith("#")


def has_number(row: Row) -> bool:
    return any(_ANY_NUMBER.fullmatch(cell) for cell in row)


def count_preamble_rows(rows: Sequence[Row]) -> int:
    """Return how many of a file's first `rows` are titles and comments above its header."""
    filled = [(index, row) for index, row in enumerate(rows) if not is_blank(row)]
    widths = [len(row) for _, row in filled[len(filled) // 2 :]]
    width = mode(widths) if widths else 0
    comment_end, title_widths = 0, set[int]()
    for position, (index, row) in enumerate(filled):
        is_one_cell = is_blank(row[1:])
        later_rows = [later for _, later in filled[position + 1 :]]
        is_like_header = len(row) == width and not is_one_cell
        if is_comment(row) and not (is_like_header and _is_commented_header(row, later_rows)):
            comment_end = comment_end if title_widths else index + 1
        elif len(row) != width or (is_one_cell and width > 1):
            if not is_one_cell and len(row) in title_widths and has_number(row):
                break  # these may be a header and its data
            title_widths.add(len(row))
        else:
            return index if title_widths and _is_header(row, later_rows) else comment_end
    return 0


def _is_commented_header(row: Row, later_rows: Sequence[Row]) -> bool:
    """Whether a line like `#id,age` or `# of visits,age` is the header, and not a comment."""
    rows = list(dropwhile(is_comment, later_rows))
    return not (row[0].startswith(("# ", "##")) and rows and _is_header(rows[0], rows[1:]))


def _is_header(row: Row, later_rows: Sequence[Row]) -> bool:
    """Whether `row` names every numeric column below it, except an index in the first."""
    if has_number(row) or not any(map(has_number, later_rows)):
        return False
    unnamed = [index for index, cell in enumerate(row) if cell.strip().lower() in MISSING_NUMBERS]
    return len(row) - len(unnamed) >= min(len(row), 2) and not any(
        has_number(later[index : index + 1]) for index in unnamed if index for later in later_rows
    )


def infer_decimal_comma(rows: Iterable[Row], dialect: Dialect) -> Dialect:
    """Return `dialect` with a decimal comma if `rows` can be read with no other decimal mark."""
    matches = (_WITH_SEPARATORS.fullmatch(cell) for row in rows for cell in row)
    numbers = {match[1] for match in matches if match}
    is_comma = {number for number in numbers if _COMMA_NOTATION.fullmatch(number)}
    is_point = {number for number in numbers if _POINT_NOTATION.fullmatch(number)}
    comma_only = {number for number in is_comma - is_point if "," in number}
    if not comma_only or is_point - is_comma or dialect.thousands == ",":
        return dialect
    thousands = dialect.thousands
    if thousands is None and any("." in number for number in comma_only):
        thousands = "."
    return replace(dialect, decimal=",", thousands=thousands)


def describe_preamble(rows: Sequence[Row]) -> list[str]:
    """Return a note on the skipped `rows`, if any has content."""
    count = sum(not is_blank(row) for row in rows)
    return [f"Title or comment lines above the header were skipped: {count}."] if count else []
