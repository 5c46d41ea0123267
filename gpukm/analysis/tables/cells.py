"""Reading a column's cells as numbers or as levels, a batch at a time."""

import datetime
import re
from collections import defaultdict
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpukm.analysis.tables.base import Dialect, Table, canonical, quoted
from gpukm.analysis.tables.formulas import unescaped
from gpukm.analysis.tables.units import (
    CURRENCY_CODES,
    CURRENCY_SIGNS,
    PERCENT,
    SECONDS,
    split_units,
)

MAX_LEVELS = 200

# A nominal column's "None" or "-" is a level. Among numbers it can only mean that there is none.
MISSING_LEVELS = ["", "na", "n/a", "#n/a", "<na>", "nan", "null"]
_EXCEL_ERRORS = ["#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!", "#calc!"]
_NO_LEVEL = [*MISSING_LEVELS, *_EXCEL_ERRORS]
MISSING_NUMBERS = [*_NO_LEVEL, "n.a.", "-nan", "none", "nil", "missing", "\\n", ".", "?", "-", "--"]
_NUMBER = r"(?i)^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_SIGNS = r"""[-+"'(\[<=>~\s\xb1\u200b-\u2015\u202a-\u202e\u2212\u2248\u2264\u2265\ufeff]{0,4}"""
# Such as 1,5 or $1,200 or (3.5) or 12KG or EUR 5. Other letters in front make a name: "shop 5".
_DRESSED_NUMBER = re.compile(
    rf"""(?! \d+\.\d\d?\.\d+$ | (\d+\.){{3}}\d+$ )  # dates, versions and addresses
    (?! \d+(?i:st|nd|rd|th)\b | \d{{4}}\s?[QHMW]\d )  # ranks and periods
    {_SIGNS}
    ( [A-Za-z]{{0,3}}[{CURRENCY_SIGNS}] | [A-Z]{{3}}\s | (?i:{CURRENCY_CODES}|ca|approx)\.? )?
    {_SIGNS} [.,]? \d+ ([.,'\u2019\uff0e\s]\d+)* ([dDeE][+-]?\d+)? (\s*\xb1\s*[\d.,]+)?
    ( \s* ([^\W\d_]|/100|[%/.\xb0\u2030\u2103\u2109{CURRENCY_SIGNS}]){{1,12}}
      [23]? (\ [a-z]{{1,6}})? )?
    ["')\]*+.\u200b-\u200f\u202c-]?""",
    re.VERBOSE,
)
_POINT_GROUPED = r"^\s*(-?(\d{1,3}|[1-9]\d{0,2}\.\d{3})|\D*)\s*$"  # also marks for missing values
_BOUND = re.compile(r"^[<>\u2264\u2265]|\+$")
_MAX_CATEGORIES = 20
_SECONDS_PER_TICK = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_PROBE = 256  # Arrow's cast is slow to fail, so it is tried on a few cells first
_TALLIED = 512  # cells of a batch, to tell a column of text from one of faulty numbers


class Cell(NamedTuple):
    row: int
    text: str


def plain(cells: pa.Array) -> pa.Array:
    """The column without dictionary encoding, and with one type for text."""
    if pa.types.is_dictionary(cells.type):
        cells = plain(cells.dictionary).take(cells.indices)
    is_text = pa.types.is_large_string(cells.type) or pa.types.is_string_view(cells.type)
    return cells.cast(pa.string()) if is_text else cells


def format_cells(cells: pa.Array) -> pa.Array:
    """Return the cells as text, including the types whose Arrow cast fails or omits the unit."""
    cells = plain(cells)
    is_extension = isinstance(cells.type, pa.BaseExtensionType)
    if pa.types.is_duration(cells.type) or (is_extension and _is_pandas_type(cells.type)):
        series = cells.to_pandas()
        return pa.array(series.astype(str).where(series.notna()), pa.string(), from_pandas=True)
    if is_extension and not pa.types.is_nested(cells.type.storage_type):
        texts = [None if value is None else str(value) for value in cells.to_pylist()]
        return pa.array(texts, pa.string())
    if pa.types.is_float64(cells.type):  # Arrow writes the code 36061000100.0 with an exponent
        values = _to_numpy(cells)
        is_code = (np.abs(values) >= 1e10) & (np.abs(values) < 2**53) & (values == np.floor(values))
        if is_code.any():
            codes = pa.array(np.where(is_code, values, 0).astype(np.int64)).cast(pa.string())
            return pc.if_else(is_code, codes, cells.cast(pa.string()))
    return cells.cast(pa.string())


def _is_pandas_type(extension_type: pa.BaseExtensionType) -> bool:
    return extension_type.extension_name.startswith("pandas.")


class Numbers:
    """Turns batches into floats, NaN where missing or unreadable, and counts what it met.

    With `reads_units`, percentages become fractions, durations become seconds, and a currency is
    removed. `unit` is then the first one met, and a cell with another is unreadable.
    """

    def __init__(
        self, dialect: Dialect, *, reads_units: bool = False, unit: str | None = None
    ) -> None:
        self.dialect, self.reads_units, self.unit = dialect, reads_units, unit
        self._has_bare_numbers = self._has_units = False
        self._categories: set[str] = set()  # unread texts, until there are too many
        self.kind = "numbers"  # or "categories", "true or false", "dates or times", or a type
        self.n_rows = self.n_numbers = 0
        self._words_over_numbers = 0.0
        self.first_unread: Cell | None = None
        self.has_leading_zeros = False
        self.signs_of_grouping: list[str] = []
        self._is_python_notation = (dialect.decimal_mark, dialect.thousands) == (".", None)
        self._missing = pa.array([*MISSING_NUMBERS, *map(str.lower, dialect.na_values)])
        self._missing_codes = []  # such as -999.9, in the file's notation or else in Python's
        if dialect.na_values:
            marks = pa.array(dialect.na_values)
            marks = pc.coalesce(_readable(self._standardise(marks)), _readable(marks))
            self._missing_codes = marks.drop_null().cast(pa.float64()).to_pylist()

    @property
    def is_text(self) -> bool:
        """Whether most cells are words, rather than numbers in any dress."""
        return self._words_over_numbers > 0 or self._is_categorical

    @property
    def _is_categorical(self) -> bool:
        """Whether a few repeated texts, such as <40 and 60+, are not amounts in one unit."""
        categories = self._categories
        if self.n_numbers or not 0 < len(categories) <= min(_MAX_CATEGORIES, self.n_rows / 2):
            return False
        affixes = {re.sub(r"[-+()\d.,'\s]", "", text) for text in categories}
        return len(affixes - {""}) > 1 or any(map(_BOUND.search, categories))

    @property
    def mixes_units(self) -> bool:
        """Whether some cells lack a unit that changes their scale, as in 5% beside 5."""
        return self._has_units and self._has_bare_numbers and self.unit in (PERCENT, SECONDS)

    def read(self, cells: pa.Array) -> np.ndarray:
        is_category = pa.types.is_dictionary(cells.type)
        values = self._convert(plain(cells))
        if is_category:
            self.kind = "categories"
        self.n_rows += len(values)
        self.n_numbers += len(values) - int(np.count_nonzero(np.isnan(values)))
        return values

    def _convert(self, cells: pa.Array) -> np.ndarray:
        if pa.types.is_string(cells.type):
            values = self._parse(cells)
        elif pa.types.is_float32(cells.type) or pa.types.is_float16(cells.type):
            values = _to_numpy(cells.cast(pa.float32()))
        elif self.reads_units and (
            pa.types.is_duration(cells.type) or pa.types.is_time(cells.type)
        ):
            ticks = cells.view(pa.int32() if pa.types.is_time32(cells.type) else pa.int64())
            values = _to_numpy(ticks.cast(pa.float64(), safe=False))
            values = values * _SECONDS_PER_TICK[cells.type.unit]
            if self.unit not in (None, SECONDS):
                self.kind = "durations"
            self.unit = self.unit or SECONDS
        elif pa.types.is_temporal(cells.type):
            self.kind = "dates or times"
            return np.full(len(cells), np.nan)
        elif pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type):
            if pa.types.is_boolean(cells.type):
                self.kind = "true or false"
            values = _to_numpy(cells.cast(pa.float64(), safe=False))
        else:
            if not pa.types.is_null(cells.type):
                self.kind = f"values of type {cells.type}"
            return np.full(len(cells), np.nan)
        for code in self._missing_codes:
            values = np.where(values == code, np.nan, values)
        return values

    def _parse(self, cells: pa.Array) -> np.ndarray:
        if self.first_unread is not None:  # the column cannot be used, so a sample will do
            filled = cells.drop_null()
            sample = _sample(filled)
            self._tally(sample, *self._parse_any(sample), len(filled) / max(len(sample), 1))
            return np.full(len(cells), np.nan)
        values, unread = self._parse_clean(cells) or self._parse_any(cells)
        if unread.any():
            row = int(unread.argmax())
            self.first_unread = Cell(self.n_rows + row, cells[row].as_py())
        self._tally(cells, values, unread, 1)
        if self.n_rows == 0 and self._is_python_notation and self.first_unread is None:
            if self.unit not in (None, PERCENT, SECONDS):
                cells = pc.replace_substring(cells, self.unit, "")
            self.signs_of_grouping = _signs_of_grouping(cells)
        return values

    def _tally(self, cells: pa.Array, values: np.ndarray, unread: np.ndarray, each: float) -> None:
        """Count words against numbers. A cell stands for `each` of the batch."""
        excess = -float(np.count_nonzero(~np.isnan(values)))
        if unread.any():
            texts = _sample(cells.filter(unread)).to_pylist()
            if len(self._categories) <= _MAX_CATEGORIES:
                self._categories.update(text.strip() for text in texts)
            votes = [-1 if _DRESSED_NUMBER.fullmatch(text.strip()) else 1 for text in texts]
            excess += sum(votes) / len(votes) * np.count_nonzero(unread)
        self._words_over_numbers += each * excess

    def _parse_any(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """The values, and which cells are neither numbers nor marks for missing ones."""
        encoded = cells.dictionary_encode(null_encoding="encode")
        texts = pc.utf8_trim_whitespace(encoded.dictionary.fill_null(""))
        readable, indices = _readable(self._standardise(texts)), encoded.indices.to_numpy()
        self._note_leading_zeros(readable)
        unread = pc.and_not(readable.is_null(), pc.is_in(pc.utf8_lower(texts), self._missing))
        values = _to_numpy(readable.cast(pa.float64()))
        self._has_bare_numbers |= bool(np.nan_to_num(values).any())  # 0 is 0 in any unit
        if self.reads_units and unread.true_count:
            quantities = self._parse_quantities(texts)
            values = np.where(_to_numpy(unread), quantities, values)
            unread = pc.and_(unread, pa.array(np.isnan(quantities)))
        return values[indices], _to_numpy(unread)[indices]

    def _parse_quantities(self, texts: pa.Array) -> np.ndarray:
        """Return the values of the texts that state the column's unit, and NaN for the others."""
        numbers, units = split_units(texts, self.dialect.decimal_mark)
        if units.null_count == len(units):
            return np.full(len(texts), np.nan)
        self.unit, self._has_units = self.unit or units.drop_null()[0].as_py(), True
        numbers = pc.if_else(pc.equal(units, self.unit), numbers, None)
        values = _to_numpy(_readable(self._standardise(numbers)).cast(pa.float64()))
        return values / 100 if self.unit == PERCENT else values

    def _parse_clean(self, cells: pa.Array) -> tuple[np.ndarray, np.ndarray] | None:
        """As `_parse_any`, several times faster, or None unless Arrow can read every cell."""
        if self._is_python_notation:
            with suppress(pa.ArrowInvalid):
                for part in (cells[:_PROBE], cells):
                    values = pc.if_else(pc.equal(part, "NA"), None, part).cast(pa.float64())
                self._note_leading_zeros(cells.filter(pc.starts_with(cells, "0")))
                self._has_bare_numbers |= self.reads_units and values.null_count < len(values)
                return _to_numpy(values), np.zeros(len(cells), bool)
        return None

    def _standardise(self, texts: pa.Array) -> pa.Array:
        """Numbers in the file's notation, rewritten in Python's. Others stay unreadable."""
        decimal, thousands = self.dialect.decimal_mark, self.dialect.thousands
        texts = pc.replace_substring(texts, "\N{MINUS SIGN}", "-")
        if thousands is not None:
            mark = r"\pZ" if thousands == " " else re.escape(thousands)
            pattern = rf"^[+-]?\d{{1,3}}({mark}\d{{3}})+({re.escape(decimal)}\d*)?$"
            grouped = pc.match_substring_regex(texts, pattern)
            texts = pc.if_else(grouped, pc.replace_substring_regex(texts, mark, ""), texts)
        if decimal != ".":
            texts = pc.replace_substring(pc.replace_substring(texts, ".", "!"), decimal, ".")
        return texts

    def _note_leading_zeros(self, texts: pa.Array) -> None:
        self.has_leading_zeros |= bool(pc.any(pc.match_substring_regex(texts, r"^0\d+$")).as_py())


class Levels:
    """Turns batches into indices of `levels`, NaN where missing. New levels are appended."""

    def __init__(self, table: Table, name: str, known: list[str], limit: int | None) -> None:
        self.name, self.limit, self.levels = name, limit, list(known)
        self._indices = {level_name(level): index for index, level in enumerate(known)}
        # Our own text output may have put an apostrophe before a known level.
        self._bare = {unescaped(level): index for level, index in self._indices.items()}
        self._equivalents: dict[object, list[int]] = defaultdict(list)
        for index, level in enumerate(known):
            self._equivalents[_parse_level(level)].append(index)
        # A table with types has nulls of its own, so there "NA" may well be North America.
        usual = _NO_LEVEL if table.has_layout else ["", "nan"]
        self._missing = {*usual, *map(str.lower, table.dialect.na_values)}

    def read(self, cells: pa.Array) -> np.ndarray:
        try:
            encoded = format_cells(cells).dictionary_encode(null_encoding="encode")
        except pa.ArrowException as error:
            raise ValueError(f"Column {self.name!r} holds {cells.type}, not levels.") from error
        codes = [self._index(level_name(text or "")) for text in encoded.dictionary.to_pylist()]
        if self.limit is not None and len(self.levels) > self.limit:
            raise ValueError(
                f"Column {self.name!r} has more than {self.limit} levels: {quoted(self.levels, 3)}."
            )
        return np.array(codes, np.float64)[encoded.indices.to_numpy()]

    def _index(self, level: str) -> float:
        if level not in self._indices and unescaped(level) in self._bare:
            return self._bare[unescaped(level)]
        if level not in self._indices and level.lower() not in self._missing:
            if indices := self._equivalents.get(_parse_level(level)):
                if len(indices) > 1:
                    candidates = quoted([self.levels[index] for index in indices])
                    raise ValueError(
                        f"Column {self.name!r} has {level!r}, which could be any of the levels "
                        f"{candidates}. Give the column as text."
                    )
                return indices[0]
            self._indices[level] = len(self.levels)
            self.levels.append(level)
        return self._indices.get(level, np.nan)


def level_name(value: object) -> str:
    """One spelling for a level, whether it came from text, an int, a float or a bool."""
    text = canonical(str(value))
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _parse_level(level: str) -> object:
    """Return the value that a level keeps when its column's type changes, as from "007" to 7."""
    text = {"true": "1", "false": "0"}.get(level.lower(), level)
    if re.match(_NUMBER, text):
        with suppress(InvalidOperation):
            return Decimal(text)
    for time_type in (datetime.datetime, datetime.time):
        with suppress(ValueError):
            return time_type.fromisoformat(text)
    return text


def _signs_of_grouping(cells: pa.Array) -> list[str]:
    """Cells like 950 and 2.010, if all are of those forms: no program writes fractions so."""
    if pc.match_substring_regex(cells[:_PROBE], _POINT_GROUPED).false_count:
        return []
    dotted = cells.filter(pc.match_substring(cells, "."))
    padded = dotted.filter(pc.match_substring_regex(dotted, r"\.\d\d0"))
    if not len(padded) or pc.match_substring_regex(cells, _POINT_GROUPED).false_count:
        return []
    whole = cells.filter(pc.match_substring_regex(cells, r"^\s*-?[1-9]\d{1,2}\s*$"))
    return [whole[0].as_py(), padded[0].as_py()] if len(whole) else []


def _sample(cells: pa.Array) -> pa.Array:
    if len(cells) <= _TALLIED:
        return cells
    return cells.take(np.random.default_rng(0).choice(len(cells), _TALLIED, replace=False))


def _readable(texts: pa.Array) -> pa.Array:
    """Null in place of what is not a number."""
    return pc.if_else(pc.match_substring_regex(texts, _NUMBER), texts, None)


def _to_numpy(values: pa.Array) -> np.ndarray:
    return values.to_numpy(zero_copy_only=False)
