"""CSV and TSV files. Every cell is read as text, so that it can be written back unchanged."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched, islice, takewhile
from pathlib import Path
from typing import Any, TextIO

import pyarrow as pa
import pyarrow.csv

from gpukm.analysis.tables.base import Batch, Dialect, Table, numbered, quoted
from gpukm.analysis.tables.layout import (
    count_preamble_rows,
    describe_preamble,
    has_number,
    infer_decimal_comma,
    is_blank,
    is_comment,
)

_BLOCK_BYTES = 4 << 20  # also the longest row
_SAMPLE_LINES, _SCAN_CHARACTERS = 200, 1 << 18
_BATCH_CELLS = 1 << 18
_BLANKS = " \t"  # as a separator: any run of them
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\s*')  # Excel's
_SPACE_GROUPED = re.compile(r"\s*[+-]?\d{1,3}( \d{3})*([.,]\d+)?\s*")


def open_delimited(path: Path, dialect: Dialect) -> Table:
    with _explaining(path, dialect):
        csv.field_size_limit(max(csv.field_size_limit(), _BLOCK_BYTES))
        dialect, separator, notes = _infer_layout(path, dialect)
        with _text(path, dialect) as text:
            reader = _split(text, separator, dialect)
            rows = (row for row in reader if not is_blank(row))
            if (first := next(rows, None)) is None:
                raise ValueError(f"{path.name} is empty.")
            skipped_row_count = dialect.skip_rows + (dialect.header is not False)
            for _ in islice(rows, max(skipped_row_count - 1, 0)):
                pass
            n_lines = reader.line_num - (skipped_row_count == 0)
    if "\0" in "".join(first):
        raise ValueError(_not_text(path, dialect))
    if dialect.quoting:
        _refuse_stray_quotes(path, separator, dialect)
    keys = numbered(len(first))
    skipped = (dialect.skip_lines or 0) + n_lines

    def read(positions: list[int]) -> Iterator[Batch]:
        if separator == _BLANKS:
            yield from _read_aligned(
                path, replace(dialect, skip_lines=skipped), len(keys), positions
            )
            return
        wanted = [keys[position] for position in positions]
        options = {
            "read_options": pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=_BLOCK_BYTES,
                skip_rows=skipped,
                column_names=keys,
                encoding=dialect.encoding,
            ),
            "parse_options": pyarrow.csv.ParseOptions(
                delimiter=separator,
                quote_char=dialect.quoting and '"',
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            "convert_options": pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(keys, pa.string()),
                include_columns=wanted,
                null_values=[""],
                strings_can_be_null=True,
            ),
        }
        with (
            _explaining(path, dialect),
            _open_bytes(path) as stream,
            pyarrow.csv.open_csv(stream, **options) as batches,
        ):
            for batch in batches:
                yield batch.columns

    is_named = dialect.header is not False
    return Table(
        first if is_named else keys,
        read,
        dialect,
        path.name,
        "text",
        notes,
        is_named=is_named,
        files=[path],
    )


def _read_aligned(
    path: Path, dialect: Dialect, width: int, positions: list[int]
) -> Iterator[Batch]:
    """Read columns that runs of blanks separate, which Arrow cannot."""
    with _explaining(path, dialect), _text(path, dialect) as text:
        rows = filter(None, _split(text, _BLANKS, dialect))
        for batch in batched(rows, max(1, _BATCH_CELLS // width)):
            if ragged := next((row for row in batch if len(row) != width), None):
                raise ValueError(_describe_ragged_line(path, width, len(ragged), " ".join(ragged)))
            yield [
                pa.array([row[position] or None for row in batch], pa.string())
                for position in positions
            ]


def _split(lines: Iterable[str], separator: str, dialect: Dialect) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE
    if separator == _BLANKS:
        lines = (line.replace("\t", " ").strip(" \r\n") for line in lines)
        return csv.reader(lines, delimiter=" ", skipinitialspace=True, quoting=quoting)
    return csv.reader(lines, delimiter=separator, quoting=quoting)


def _refuse_stray_quotes(path: Path, separator: str, dialect: Dialect) -> None:
    """Arrow drops quotes that enclose only a cell's start, and with them may join many rows."""
    inner = rf"[^{re.escape(separator)}\r\n]"
    enclosed = rf'(?<!{inner})"(?>[^"]*(?:""[^"]*)*)" *(?!{inner})'
    well_formed = re.compile(rf'[^"]*(?>(?:{enclosed}|(?<={inner})")[^"]*)*')
    line, rest = (dialect.skip_lines or 0) + 1, ""
    with _explaining(path, dialect), _text(path, dialect, errors="replace") as text:
        while len(rest) <= _BLOCK_BYTES and (more := text.read(_SCAN_CHARACTERS) + text.readline()):
            block = rest + more  # `rest` is a quoted cell that may go on
            end = (
                match.end() if '"' in block and (match := well_formed.match(block)) else len(block)
            )
            line, rest = line + block.count("\n", 0, end), block[end:]
    if rest:
        raise ValueError(
            f"{path.name} has a stray or unclosed quote in line {line}: "
            f"{quoted(rest.splitlines()[:1])}. Correct it, or pass `quoting=False` if quotes are "
            "ordinary characters."
        )


@contextmanager
def _text(path: Path, dialect: Dialect, errors: str = "strict") -> Iterator[TextIO]:
    """The file from its header on."""
    is_utf8 = codecs.lookup(dialect.encoding).name == "utf-8"
    encoding = "utf-8-sig" if is_utf8 else dialect.encoding
    with io.TextIOWrapper(_open_bytes(path), encoding, errors, newline="") as text:
        for _ in islice(text, dialect.skip_lines or 0):
            pass
        yield text


def _open_bytes(path: Path) -> Any:
    return pa.input_stream(path, _COMPRESSIONS.get(path.suffix.lower()))


def _infer_layout(path: Path, dialect: Dialect) -> tuple[Dialect, str, list[str]]:
    """Return `dialect` completed from the first lines, the separator to split at, and notes."""
    with _text(path, dialect) as text:
        lines = list(islice(text, _SAMPLE_LINES))
    offset, separator = dialect.skip_lines or 0, dialect.separator
    if lines and (declared := _SEPARATOR_LINE.fullmatch(lines[0])):
        offset, separator, lines = offset + 1, separator or declared[1], lines[1:]
    # Commas come last, so that in a lone column they are decimal marks.
    content = "".join(lines)
    candidates = [separator] if separator else ["\t", *(mark for mark in ";|," if mark in content)]
    samples = [_Sample(lines, candidate, dialect) for candidate in candidates]
    sample = max(samples, key=_Sample.compute_score)
    if separator == " " or (separator is None and sample.width <= 1):
        aligned = _Sample(lines, _BLANKS, dialect)
        if separator == " ":
            is_aligned = not (sample.is_table and all(sample.rows[0]))
        else:
            data_lines = lines[aligned.preamble_line_count + 1 :]
            is_aligned = any(map(has_number, aligned.rows[1:])) and not all(
                _SPACE_GROUPED.fullmatch(line) for line in data_lines if line.strip()
            )
        sample = aligned if is_aligned and aligned.is_table else sample
    dialect = replace(
        dialect, separator=sample.separator[0], skip_lines=offset + sample.preamble_line_count
    )
    if dialect.decimal is None and sample.separator != ",":
        dialect = infer_decimal_comma(sample.rows[dialect.header is not False :], dialect)
    return dialect, sample.separator, describe_preamble(sample.preamble)


class _Sample:
    """A file's first lines, split at one candidate separator."""

    def __init__(self, lines: list[str], separator: str, dialect: Dialect) -> None:
        # A quote in a leading comment does not open a cell.
        comments = [
            line.replace('"', "") if line.count('"') % 2 else line
            for line in takewhile(lambda line: is_comment([line]), lines)
        ]
        reader = _split(comments + lines[len(comments) :], separator, dialect)
        records = [(row, reader.line_num) for row in reader]
        rows = [row for row, _ in records]
        row_count = count_preamble_rows(rows) if dialect.skip_lines is None else 0
        self.separator, self.preamble = separator, rows[:row_count]
        self.preamble_line_count = records[row_count - 1][1] if row_count else 0
        self.rows = [row for row in rows[row_count:] if not is_blank(row)]
        self.width = len(self.rows[0]) if self.rows else 0

    @property
    def is_table(self) -> bool:
        # The last row may be cut off inside a quoted cell.
        return self.width > 1 and all(len(row) == self.width for row in self.rows[:-1])

    def compute_score(self) -> tuple[bool, bool, int, int]:
        """Prefer rows that are split like the header, then few skipped lines, then many fields."""
        return self.width > 1, self.is_table, -self.preamble_line_count, self.width


def _describe_ragged_line(path: Path, width: int, field_count: int, line: str) -> str:
    return (
        f"The header of {path.name} has {width} fields, but a line has {field_count}: "
        f"{quoted([line])}. Correct that line, or pass `skip_lines` if there are lines above the "
        "header."
    )


def _not_text(path: Path, dialect: Dialect) -> str:
    return (
        f"{path.name} is not {dialect.encoding} text. Pass its encoding, such as "
        "`encoding='cp1252'` (Excel's CSV) or `encoding='utf-16'` (Excel's Unicode text)."
    )


@contextmanager
def _explaining(path: Path, dialect: Dialect) -> Iterator[Any]:
    try:
        yield
    except LookupError as error:
        raise ValueError(f"`encoding` is not known: {dialect.encoding!r}.") from error
    except UnicodeError as error:
        raise ValueError(_not_text(path, dialect)) from error
    except csv.Error as error:
        raise ValueError(
            f"Cannot find the columns of {path.name} ({error}). Pass `separator`, or `skip_lines` "
            "if there are lines above the header."
        ) from error
    except pa.ArrowInvalid as error:
        if "UTF8" in str(error):
            raise ValueError(_not_text(path, dialect)) from error
        if ragged := re.search(r"Expected (\d+) columns, got (\d+): (.*)", str(error)):
            message = _describe_ragged_line(path, int(ragged[1]), int(ragged[2]), ragged[3])
            raise ValueError(message) from error
        if "Empty CSV" not in str(error) and "Could not skip" not in str(error):
            raise ValueError(f"Cannot read {path.name}: {error}") from error
