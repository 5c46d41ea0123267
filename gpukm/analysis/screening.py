"""Telling measurements from the identifiers and headings around them."""

import re
from collections.abc import Mapping

import numpy as np

from gpukm.analysis.records import Column
from gpukm.analysis.survey import Survey
from gpukm.analysis.tables.base import Table, quoted
from gpukm.analysis.tables.cells import Numbers

_OUR_OUTPUT = re.compile(r"cluster(_\d+)?(_distance|_probability_(\d+|outlier))?", re.IGNORECASE)
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_IDENTIFIER_ENDINGS = {"key", "code", "zip", "phone", "sku", "ssn", "isbn", "upc", "ean", "fips"}
# One word that joins a noun and a marker of identifiers, such as userid, custkey or idcustomer.
_JOINED_IDENTIFIER = re.compile(r".*id|id(?!le|ea|en|io|eo).+|.{3,}(key|code)|.{4,}(number|phone)")
_ORDINARY_WORD = re.compile(
    r".*(paid|acid|lipid|fluid|liquid|solid|valid|humid|rapid|hybrid|covid|grid|[rn]oid|opioid"
    r"|pyramid|monkey|turkey|hockey|whiskey|wavenumber)|(max|min|avg|high|low|last|best)?bid"
    r"|(aid|arid|kid|laid|lid|mid|raid|said|squid|void)|(en|de)code"
)
_COUNTER_WORDS = {"unnamed", "index", "row", "no", "number", "level"}
_WRITTEN_INDEX = re.compile(  # by pandas, Dask or R
    r"Unnamed: 0(\.\d+)?|__index_level_\d+__|__null_dask_index__|level_0|index|\.\.\.1"
)
_MAX_NON_DISTANCE_COLUMNS = 3  # numeric ones beside a matrix, such as an index
_FEWEST_TO_JUDGE = 5  # rows; in fewer, consecutive numbers happen by chance


def reason_to_leave_out(survey: Survey, name: str) -> str | None:
    """Why a column that nobody named is not a measurement, if it is not."""
    reader = survey.readers[name]
    assert isinstance(reader, Numbers)
    words = [word.lower() for word in _WORDS.findall(name)] or [""]
    if _OUR_OUTPUT.fullmatch(name):
        return "an earlier clustering's output"
    if name in survey.table.index or name.startswith("__index_level_"):
        return "the table's index"
    if reader.kind != "numbers":
        return reader.kind
    if reader.is_text:
        return "text"
    values = survey.values(name)
    values = values[~np.isnan(values)]
    whole = bool((values == np.floor(values)).all())
    if whole and _is_identifier_name(words):
        return "identifiers, by its name"
    if whole and words[-1] in ("date", "datetime", "timestamp"):
        return "dates or times, by its name"
    if reader.has_leading_zeros and whole:
        return "codes with leading zeros"
    survey.refuse_unread(name)
    if not len(values):
        return "empty"
    low, high = float(values.min()), float(values.max())
    if low == high or (not whole and is_rounding_noise(high - low, high, values.dtype)):
        return "constant"
    if 2 * len(values) < survey.n_rows:
        return f"missing in {1 - len(values) / survey.n_rows:.0%} of rows"
    if whole and {"year", "yr"} & set(words) and 1000 <= low <= high <= 2200:
        return "years"
    if whole and _is_written_index(name, survey.table.names):
        return "row numbers"
    if whole and len(values) >= _FEWEST_TO_JUDGE and _counts_rows(values, words):
        return "row numbers"
    return None


def is_rounding_noise(variation: float, value: float, dtype: np.dtype) -> bool:
    """Whether `variation` is within the rounding error that a short sum leaves in `value`."""
    ulp_count = 4 if dtype == np.float32 else 32
    return variation < abs(value) * float(np.finfo(dtype).eps) * ulp_count


def is_distance_matrix(survey: Survey, columns: list[Column]) -> bool:
    """Whether adjacent numeric columns form a square or triangular matrix of distances."""
    size = survey.n_rows
    if not 3 <= size <= len(columns):
        return False
    readers = {column.name: survey.readers[column.name] for column in columns}
    names = [
        name
        for name, reader in readers.items()
        if isinstance(reader, Numbers) and not reader.is_text
    ]
    if not size <= len(names) <= size + _MAX_NON_DISTANCE_COLUMNS:
        return False
    values = np.array([survey.values(name) for name in names])
    for start in range(len(names) - size + 1):
        matrix = np.nan_to_num(values[start : start + size])
        tolerance = 1e-6 * matrix.max()
        upper, lower = np.triu(matrix, 1), np.triu(matrix.T, 1)
        is_symmetric = not (upper.any() and lower.any()) or np.allclose(
            upper, lower, 1e-3, tolerance
        )
        # An adjacency matrix of zeros and ones is symmetric too, but holds no distances.
        is_dense = np.count_nonzero(upper + lower) > 0.9 * size * (size - 1) / 2
        if is_symmetric and is_dense and max(-matrix.min(), matrix.diagonal().max()) <= tolerance:
            return True
    return False


def _is_written_index(name: str, names: list[str]) -> bool:
    """Whether the name is one that a stored index, or a later level of one, is given."""
    levels = names[: names.index(name) + 1] if name.startswith(("Unnamed: ", "level_")) else []
    is_level = [f"{name.rstrip('0123456789')}{index}" for index in range(len(levels))] == levels
    return bool(_WRITTEN_INDEX.fullmatch(name)) or (bool(levels) and is_level)


def _is_identifier_name(words: list[str]) -> bool:
    last_word = words[-1]
    if "id" in words:
        return True
    if "of" in words:  # as in lines_of_code
        return False
    is_serial = len(words) > 1 and last_word in ("number", "no", "nr")
    is_joined = _JOINED_IDENTIFIER.fullmatch(last_word) and not _ORDINARY_WORD.fullmatch(last_word)
    return is_serial or last_word in _IDENTIFIER_ENDINGS or bool(is_joined)


def refuse_missing_header(table: Table, names: list[str]) -> None:
    """Numbers for names are a first row of data, unless they count the columns."""
    if not table.has_layout or table.dialect.header is not None:
        return
    written = [header for header in map(table.header_of, names) if header not in ("", "NA")]
    if not written or not all(re.fullmatch(r"[+-]?[\d.,]+([eE][+-]?\d+)?", h) for h in written):
        return
    if len(written) == 1 or written != [str(position) for position in range(len(written))]:
        split = ", split at `separator=' '`," if table.dialect.separator == " " else ""
        raise ValueError(
            f"The first row of {table.title}{split} holds numbers ({quoted(written, 3)}). Pass "
            "`header=False` if they are data, or `header=True` if they name the columns."
        )


def explain_no_columns(table: Table, left_out: Mapping[str, str]) -> str:
    if not left_out:
        return f"There are no columns in {table.title}."
    reasons = ", ".join(f"{quoted([name])} ({why})" for name, why in list(left_out.items())[:8])
    advice = "Name some in `columns` or `nominal`."
    if table.form == "text" and len(table.names) == 1:
        advice = "If that line is a title, pass `skip_lines`; if it has columns, `separator`."
    return f"There are no numeric columns to cluster in {table.title}: {reasons}. {advice}"


def _counts_rows(values: np.ndarray, words: list[str]) -> bool:
    if set(words) <= _COUNTER_WORDS and any(words) and (np.diff(values) > 0).all():
        return True
    is_likely = words in (["index"], ["row"]) or np.ptp(values) == len(values) - 1
    return bool(is_likely) and len(np.unique(values)) == len(values)
