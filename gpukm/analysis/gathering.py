"""From a table to `Cases`: which columns, which rows, and how they are scaled."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpukm.analysis import screening
from gpukm.analysis.cases import Cases, stack
from gpukm.analysis.records import Column
from gpukm.analysis.survey import Survey
from gpukm.analysis.tables.base import Table, as_list, quoted
from gpukm.analysis.tables.cells import Levels, Numbers, level_name
from gpukm.analysis.totals import find_summaries
from gpukm.analysis.univariate import moments, observed, quantiles

SCALINGS = ("standard", "minmax", "robust", "none")


@dataclass(kw_only=True)
class Selection:
    """The user's say in which columns and rows are used, and how: parameters of `cluster`."""

    columns: Any
    exclude: Any
    nominal: Any
    ordinal: Mapping[Any, Sequence[Any]]
    weights: Any
    are_counts: bool  # or the weights are relative
    scale: str
    impute: bool

    def __post_init__(self) -> None:
        if not isinstance(self.weights, str | int | np.integer | None):
            kind = type(self.weights).__name__
            raise TypeError(f"`weights` or `counts` must name a column. Got a {kind}.")
        if not isinstance(self.ordinal, Mapping):
            raise TypeError("`ordinal` must map each column to its levels, from lowest to highest.")


def gather(table: Table, selection: Selection, budget: int) -> Cases:
    """Choose columns, drop or impute incomplete rows, and learn the scaling."""
    named, guessed, left_out = _candidates(table, selection)
    weight = [] if selection.weights is None else [Column(table.find(selection.weights))]
    if not named + guessed:
        raise ValueError(screening.explain_no_columns(table, left_out))
    with tempfile.SpooledTemporaryFile(budget) as spool:
        survey = Survey(
            table, named + guessed + weight, spool, named={c.name for c in named + weight}
        )
        if screening.is_distance_matrix(survey, named + guessed):
            message = (
                f"The columns of {table.title} are a matrix of distances between its rows. To "
                "cluster by them, use gpukm.linkage(matrix, 'average', 'precomputed')."
            )
            if selection.columns is None:
                raise ValueError(
                    f"{message} To scale them as measurements, name them in `columns`."
                )
            table.notes.append(message)
        for column in guessed:
            if reason := screening.reason_to_leave_out(survey, column.name):
                left_out[column.name] = reason
        variables = [column for column in guessed if column.name not in left_out] + named
        if not variables:
            raise ValueError(screening.explain_no_columns(table, left_out))
        numeric = [column.name for column in variables if column.kind == "numeric"]
        screening.refuse_missing_header(table, numeric)
        kept, notes = _usable_rows(survey, variables, selection.impute)
        if summaries := find_summaries(map(survey.values, numeric), kept, table.read_texts):
            kept[summaries] = False
            places = " and ".join(map(table.locate, summaries))
            notes.append(f"The totals in {places} got no cluster.")
        weights = _weights(survey, weight[0], kept, notes) if weight else None
        if not kept.any():
            raise ValueError(f"No row of {table.title} can be clustered. {' '.join(notes)}")
        values = _store(survey, variables, kept, budget)
    unit, n = 1.0, float(kept.sum() if weights is None else weights.sum())
    if weights is not None and selection.are_counts and (weights % 1).any():
        raise ValueError(
            f"Column {weight[0].name!r} has fractions: use it as `weights`, not `counts`."
        )
    if weights is not None and not selection.are_counts:
        unit = float(weights.mean())
        weights /= unit
        n = len(weights) / float(np.mean(weights**2))  # Kish's effective sample size
        notes.append(
            f"The weights are relative: the criteria count the {_rows(len(weights))} as {n:,.0f}. "
            "For rows that were observed several times, use counts in place of weights."
        )
    for index, column in enumerate(variables):
        if isinstance(reader := survey.readers[column.name], Levels) and column.kind == "nominal":
            column.levels = _sort_levels(values[index], reader.levels)
        elif isinstance(reader, Numbers):
            column.unit = reader.unit
        input_dtype = np.dtype("f4" if survey.is_float32(column.name) else "f8")
        _learn_scaling(column, values[index], weights, selection, input_dtype)
    left_out = {name: left_out[name] for name in table.names if name in left_out}
    return Cases(
        variables,
        values,
        kept,
        weights,
        unit,
        selection.are_counts,
        n,
        left_out,
        table.notes + notes,
    )


def gather_fitted(table: Table, variables: list[Column], budget: int) -> tuple[Cases, list[str]]:
    """New rows under the stored columns and scaling, and notes on levels beyond `levels`."""
    variables = [replace(column, name=table.find(column.name)) for column in variables]
    with tempfile.SpooledTemporaryFile(budget) as spool:
        survey = Survey(table, variables, spool, fitted=True)
        kept, notes = _usable_rows(survey, variables, variables[0].fill is not None)
        values = _store(survey, variables, kept, budget)
    unseen_level_notes = []
    for column in variables:
        reader = survey.readers[column.name]
        if isinstance(reader, Levels) and (unseen := reader.levels[len(column.levels) :]):
            unseen_level_notes.append(
                f"No cluster has the level {quoted(unseen, 3)} of {column.name!r}."
            )
    return Cases(variables, values, kept, notes=notes), unseen_level_notes


def _candidates(
    table: Table, selection: Selection
) -> tuple[list[Column], list[Column], dict[str, str]]:
    """Columns that the user named, columns to be judged by their content, and the rest."""
    special = [Column(table.find(key), "nominal") for key in as_list(selection.nominal)]
    for key, order in selection.ordinal.items():
        levels = [level_name(level) for level in order]
        if isinstance(order, str | set) or len(set(levels)) < max(len(levels), 1):
            raise ValueError(f"`ordinal` needs a list of distinct levels for {key!r}: {order!r}.")
        special.append(Column(table.find(key), "ordinal", levels))
    left_out = {table.find(key): "excluded" for key in as_list(selection.exclude)}
    if selection.weights is not None:
        left_out[table.find(selection.weights)] = "the weights"
    named = {name: Column(name) for name in map(table.find, as_list(selection.columns))}
    named |= {column.name: column for column in special}
    if len({column.name for column in special}) < len(special):
        raise ValueError("A column is named twice in `nominal` and `ordinal`.")
    if selection.weights is not None and table.find(selection.weights) in named:
        raise ValueError(
            f"Column {selection.weights!r} cannot be both clustered and the `weights`."
        )
    rest = [name for name in table.names if name not in named and name not in left_out]
    used = [column for name, column in named.items() if name not in left_out]
    if selection.columns is None:
        return used, [Column(name) for name in rest], left_out
    for column in used:
        header = table.header_of(column.name)
        if column.name == header and sum(h.strip() == header for h in table.headers) > 1:
            table.notes.append(f"Several columns are named {header!r}. The first is used.")
    return used, [], left_out | dict.fromkeys(rest, "not named")


def _usable_rows(
    survey: Survey, variables: list[Column], impute: bool
) -> tuple[np.ndarray, list[str]]:
    kept = np.full(survey.n_rows, not impute)
    gaps: dict[str, int] = {}
    for column in variables:
        present = ~np.isnan(survey.checked(column))
        kept = kept | present if impute else kept & present
        if not present.all():
            gaps[column.name] = survey.n_rows - int(present.sum())
    notes = []
    where = quoted(sorted(gaps, key=gaps.__getitem__, reverse=True), 2 if len(gaps) > 3 else 3)
    if dropped := survey.n_rows - int(kept.sum()):
        what = "no values" if impute else f"missing values (in {where})"
        notes.append(f"{_rows(dropped)} with {what} got no cluster.")
    if impute and (filled := sum(gaps.values()) - dropped * len(variables)):
        notes.append(f"Missing values were imputed in {where}: {filled:,} in all.")
    return kept, notes


def _weights(survey: Survey, column: Column, kept: np.ndarray, notes: list[str]) -> np.ndarray:
    """Drops weightless rows from `kept`."""
    weights = survey.checked(column).astype(np.float64)
    if (negative := weights < 0).any():
        row = int(negative.argmax())
        raise ValueError(
            f"Weights must not be negative, but {column.name!r} has {weights[row]:g} at "
            f"{survey.table.locate(row)}."
        )
    if weightless := int((kept & ~(weights > 0)).sum()):
        notes.append(f"{_rows(weightless)} with a zero or missing weight got no cluster.")
    kept &= weights > 0
    return weights[kept]


def _store(survey: Survey, variables: list[Column], kept: np.ndarray, budget: int) -> np.ndarray:
    narrow = all(survey.is_float32(column.name) for column in variables)
    shape, dtype = (len(variables), int(kept.sum())), np.dtype("f4" if narrow else "f8")
    parts = (survey.values(column.name)[kept][None] for column in variables)
    return stack(parts, shape, dtype, budget)


def _sort_levels(codes: np.ndarray, levels: list[str]) -> list[str]:
    """Renumber `codes` in place, over the levels that kept rows have, in sorted order."""
    present = ~np.isnan(codes)
    indices = codes[present].astype(np.intp)
    order = sorted(np.flatnonzero(np.bincount(indices)), key=levels.__getitem__)
    renumbered = np.zeros(len(levels))
    renumbered[order] = np.arange(len(order))
    codes[present] = renumbered[indices]
    return [levels[index] for index in order]


def _learn_scaling(
    column: Column,
    values: np.ndarray,
    weights: np.ndarray | None,
    selection: Selection,
    input_dtype: np.dtype,
) -> None:
    values, weights = observed(values, weights)
    if not len(values):
        raise ValueError(f"Column {column.name!r} has no values.")
    if column.kind == "nominal":
        commonest = np.bincount(values.astype(np.intp), weights).argmax()
        column.fill = float(commonest) if selection.impute else None
        return
    _, mean, deviation = moments(values, weights, np.array([len(values)]))[0].tolist()
    column.fill = mean if selection.impute else None
    if selection.scale == "standard":
        column.center, column.scale = mean, deviation
    elif selection.scale == "minmax":
        column.center, column.scale = float(values.min()), float(np.ptp(values))
    elif selection.scale == "robust":
        lower, column.center, upper = quantiles(values, weights, [0.25, 0.5, 0.75]).tolist()
        column.scale = upper - lower or deviation  # a mostly constant column has no quartile range
    if not column.scale or screening.is_rounding_noise(deviation, mean, input_dtype):
        column.scale = 1.0


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
