"""Putting new rows into a result's clusters, and writing labelled tables."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpukm.analysis.atomic import FilePath, refuse_overwriting
from gpukm.analysis.cases import MISMATCH, Cases, checksum, share_memory
from gpukm.analysis.frames import extend
from gpukm.analysis.gathering import gather_fitted
from gpukm.analysis.options import validate_option_names
from gpukm.analysis.prediction import predict_labels, predict_probabilities, validate_can_assign
from gpukm.analysis.records import DROPPED
from gpukm.analysis.result import Result
from gpukm.analysis.survey import make_reader
from gpukm.analysis.tables.base import READING_OPTIONS, Batch, Dialect, Table
from gpukm.analysis.tables.opening import is_path, open_table, with_index_as_columns
from gpukm.analysis.tables.writing import check_suffix, output_names, write_table

_BLOCK_CELLS = 1 << 18


def assign(
    result: Result,
    data: Any,
    out: FilePath | None,
    *,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    escape: bool = True,
    **reading: Any,
) -> Any:
    known_names = {*READING_OPTIONS, "out", "backend", "memory_limit", "escape", "verbose"}
    validate_option_names(reading, known_names, "assign")
    validate_can_assign(result.fit)
    table = _open(result, data, out, **reading)
    budget, limit = share_memory(memory_limit)
    cases, unseen_level_notes = gather_fitted(table, result.variables, budget)
    scores = _score(result, cases, backend=backend, memory_limit=limit)
    added = {suffix: _spread_over(cases.kept, values) for suffix, values in scores.items()}
    measurements = _find_measurements(result, table)
    if out is None:
        for message in unseen_level_notes:
            warnings.warn(message, stacklevel=3)
        names = output_names(added, table.names)
        return extend(data, table, dict(zip(names, added.values(), strict=True)), measurements)
    name = write_table(out, table, added, table.batches(table.names), escape, measurements)[0]
    notes = table.notes + cases.notes + unseen_level_notes
    return {"column": name, "rows": len(cases.kept), "notes": notes}


def write_labels(
    result: Result, data: Any, out: FilePath, escape: bool = True, **reading: Any
) -> str:
    validate_option_names(reading, {*READING_OPTIONS, "escape", "verbose"}, "write")
    table = _open(result, data, out, **reading)
    labels = {"": np.ma.masked_equal(result.row_labels, DROPPED)}
    batches = _unchanged_batches(result, table)
    return write_table(out, table, labels, batches, escape, _find_measurements(result, table))[0]


def _find_measurements(result: Result, table: Table) -> set[str]:
    """Return the names in `table` of the clustered columns that hold plain numbers."""
    columns = [column for column in result.variables if column.kind == "numeric"]
    names = {column.name for column in columns if column.unit is None}
    return names.intersection(table.names)


def _unchanged_batches(result: Result, table: Table) -> Iterator[Batch]:
    """All columns, and at the end an error unless these were the clustered rows, in order."""
    checked = result.variables[: len(result.checksums)]
    places = [table.names.index(table.find(column.name)) for column in checked]
    readers = [make_reader(table, column, fitted=True) for column in checked]
    sums, start = [0] * len(checked), 0
    for batch in table.batches(table.names):
        kept = np.flatnonzero(result.row_labels[start : start + len(batch[0])] != DROPPED)
        sums = [
            checksum(reader.read(batch[place])[kept], earlier)
            for reader, place, earlier in zip(readers, places, sums, strict=True)
        ]
        start += len(batch[0])
        yield batch
    if start == len(result.row_labels) and sums != result.checksums:
        raise ValueError(
            f"The rows of {table.title} are not those that were clustered, in the same order and "
            "read with the same options. Use assign for other rows."
        )


def _open(
    result: Result, data: Any, out: FilePath | None, verbose: bool = False, **reading: Any
) -> Table:
    if out is not None:
        check_suffix(out)
        refuse_overwriting(result.input_path, out)
        if is_path(data):
            refuse_overwriting(data, out)
        data = with_index_as_columns(data)
    if result.notation.keys().isdisjoint(reading):  # or 1.234 would silently shrink a thousandfold
        reading |= result.notation
    dialect = Dialect(**reading)
    dialect = replace(dialect, na_values=[*dialect.na_values, *result.na_values])
    table = open_table(data, dialect, verbose)
    _refuse_ambiguous_columns(result, table)
    return table


def _refuse_ambiguous_columns(result: Result, table: Table) -> None:
    """Where names do not tell columns apart, only the fit's own layout does."""
    known = {*result.columns, *result.left_out}
    numbered = {name for name in known if re.fullmatch(r"x\d+", name)}
    if not table.is_named and numbered and numbered != set(table.names):
        raise ValueError(
            f"There are {len(table.names)} unnamed columns in {table.title}, but the clustered "
            f"table had {len(numbered)}."
        )
    for name, header in zip(table.names, table.headers, strict=True):
        if name not in known and header.strip() in result.columns:
            raise ValueError(f"Several columns of {table.title} are named {header.strip()!r}.")


def _score(result: Result, cases: Cases, **running: Any) -> dict[str, np.ndarray]:
    """New columns by the suffix of their name, for the kept rows."""
    fit, labels = result.fit, predict_labels(result, cases, **running)
    scores: dict[str, np.ndarray] = {
        "": np.ma.masked_array(fit.numbers[labels], labels < 0),
        "_distance": np.ma.masked_array(_distances(cases, fit.centers, labels), labels < 0),
    }
    if result.method == "mixture":
        probabilities = predict_probabilities(result, cases, **running)
        for number, component in enumerate(fit.numbers.argsort()):
            scores[f"_probability_{number}"] = probabilities[:, component]
        if fit.estimator.outlier_component:
            scores["_probability_outlier"] = probabilities[:, -1]
    return scores


def _distances(cases: Cases, centers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    squares, step = np.empty(cases.n_rows), max(1, _BLOCK_CELLS // cases.n_columns)
    for start in range(0, cases.n_rows, step):
        rows = slice(start, start + step)
        gaps = cases.encode(rows) - centers[labels[rows]]
        squares[rows] = np.einsum("ij,ij->i", gaps, gaps)
    for column, values in zip(cases.variables, cases.values, strict=True):
        if column.kind == "nominal":  # a level that the fit never saw has an axis of its own
            squares += MISMATCH**2 * (values >= column.width)
    return np.sqrt(squares)


def _spread_over(kept: np.ndarray, values: np.ndarray) -> np.ma.MaskedArray:
    spread = np.ma.masked_array(np.zeros(len(kept), values.dtype), True)
    spread[kept] = values
    return spread
