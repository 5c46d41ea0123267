"""Keeping a spreadsheet that opens a CSV file from running its text as formulas."""

import re

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_START = "[\t\r]|[ \n]*[-+=@\uff0d\uff0b\uff1d\uff20]"  # the last four are full-width
_HARMLESS = (  # a number in any notation, or a lone dash
    r"(?i)^\s*([+-]?\p{Sc}?(\d|[.,'\x{2019}]\d|\pZ\d{3}\b)+\.?(e[+-]?\d+)?\pZ?[%\p{Sc}]?"
    r"|[+-](inf|infinity|nan)|[+-]*)\s*$"
)


def escaped(cells: pa.Array) -> tuple[pa.Array, int]:
    """The text with an apostrophe before each cell that would be run, and how many those are."""
    suspect = pc.match_substring_regex(cells, f"^({_FORMULA_START})").fill_null(False)
    texts = cells.filter(suspect)
    harmless = pc.match_substring_regex(texts, _HARMLESS)
    if harmless.false_count:
        guarded = pc.if_else(harmless, texts, pc.utf8_replace_slice(texts, 0, 0, "'"))
        cells = pc.replace_with_mask(cells, suspect, guarded)
    return cells, harmless.false_count


def unescaped(text: str) -> str:
    """So that names and levels in a file that we wrote still match the clustered ones."""
    return re.sub(f"^'(?={_FORMULA_START})", "", text)
