"""Deciding which columns of a text file can be output as numbers without changing a value."""

from collections.abc import Iterable
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpukm.analysis.tables.base import Dialect
from gpukm.analysis.tables.cells import MISSING_LEVELS

EXACT_DIGITS = 15  # a float64, and so a spreadsheet, keeps any number of this many digits
_PLAIN_NUMBER = r"^-?(0|[1-9]\d*)(\.\d+)?(e[+-]\d+)?$"


class NumberFormat:
    """Tracks whether one number format reproduces every cell of a text column.

    That holds for prices such as 1.10 and 1.25, and for 1.1 and 1.25, but not for the codes 1.1
    and 1.10, for 007, or for more digits than a float64 has.
    """

    def __init__(self, dialect: Dialect) -> None:
        self._decimal = dialect.decimal_mark
        self._is_plain = True
        self._decimal_counts: set[int] = set()
        self._ends_in_point_zero = self._has_padding = False
        self.max_digit_count = 0

    @property
    def is_lossless(self) -> bool:
        is_mixed = self._has_padding or (self._ends_in_point_zero and 0 in self._decimal_counts)
        is_uniform = len(self._decimal_counts) == 1 or not is_mixed
        return self._is_plain and bool(self._decimal_counts) and is_uniform

    @property
    def decimal_count(self) -> int | None:
        """The number of decimals, if every cell has the same."""
        return min(self._decimal_counts) if len(self._decimal_counts) == 1 else None

    def update(self, cells: pa.Array) -> None:
        if not self._is_plain or not len(texts := self.standardize(cells).drop_null()):
            return
        self._is_plain = not pc.match_substring_regex(texts, _PLAIN_NUMBER).false_count
        if not self._is_plain:
            return
        has_exponent = pc.match_substring(texts, "e").to_numpy(zero_copy_only=False)
        lengths, points = pc.binary_length(texts).to_numpy(), pc.find_substring(texts, ".")
        decimal_counts = np.where(points.to_numpy() < 0, 0, lengths - points.to_numpy() - 1)
        self._decimal_counts.update(np.unique(decimal_counts[~has_exponent]).tolist())
        if has_exponent.any():
            self._decimal_counts.update((-1, -2))  # no fixed number of decimals
        self._ends_in_point_zero |= pc.ends_with(texts, ".0").true_count > 0
        self._has_padding |= pc.match_substring_regex(texts, r"\.\d+0$").true_count > 0
        for text in texts.filter(lengths > EXACT_DIGITS).to_pylist():
            if text.lstrip("-").isdigit():
                self.max_digit_count = max(self.max_digit_count, len(text.lstrip("-")))
                self._is_plain &= abs(int(text)) < 2**63
            else:
                self._is_plain &= _survives_float64(text)
        if self.max_digit_count > EXACT_DIGITS and self.decimal_count != 0:
            self._is_plain = False

    def standardize(self, cells: pa.Array) -> pa.Array:
        """Return the cells with decimal points, and null for the markers of missing values."""
        is_missing = pc.is_in(pc.ascii_lower(cells), pa.array(MISSING_LEVELS))
        texts = pc.if_else(is_missing, None, cells)
        if self._decimal == ".":
            return texts
        return pc.replace_substring(pc.replace_substring(texts, ".", "!"), self._decimal, ".")

    def convert(self, cells: pa.Array) -> pa.Array:
        """Return the numbers of a lossless column."""
        return self.standardize(cells).cast(pa.int64() if self.decimal_count == 0 else pa.float64())


def find_number_format(parts: Iterable[pa.Array], dialect: Dialect) -> NumberFormat | None:
    """Return the format of a column that is given in `parts`, if it is lossless."""
    number_format = NumberFormat(dialect)
    for cells in parts:
        number_format.update(cells)
    return number_format if number_format.is_lossless else None


def _survives_float64(text: str) -> bool:
    """Whether the nearest float64, printed with as many digits as `text`, is the same number."""
    number, exact = float(text), Decimal(text)
    digit_count = len(exact.as_tuple().digits)
    return repr(number) == text or Decimal(f"{number:.{digit_count}g}") == exact
