"""`cluster`: from a table to a result."""

import inspect
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from gpukm.analysis import comparison, methods, summaries
from gpukm.analysis.cases import Cases, checksum, share_memory
from gpukm.analysis.comparison import Judge, Scored
from gpukm.analysis.frames import label_like
from gpukm.analysis.gathering import SCALINGS, Selection, gather
from gpukm.analysis.prediction import choose_linkage_rule
from gpukm.analysis.records import DROPPED, Fit, Overview
from gpukm.analysis.result import Result
from gpukm.analysis.samples import Sample, sample_rows, with_every_cluster
from gpukm.analysis.tables.base import READING_OPTIONS, Dialect, as_list, progress_bar
from gpukm.analysis.tables.opening import is_path, open_table
from gpukm.inputs import open_rows

_BIPLOT_ROWS = 5000
_ROWS_PER_CLUSTER = 3  # with fewer, the criteria are mostly noise
_CHECKED_COLUMNS = 4  # enough to tell that rows have moved
_CELLS_OF_A_LONG_FIT = 5e7


def cluster(
    table: Any,
    k: int | Iterable[int] | None = None,
    *,
    method: str = "kmeans",
    columns: Sequence[Any] | None = None,
    exclude: Sequence[Any] = (),
    nominal: Sequence[Any] = (),
    ordinal: Mapping[Any, Sequence[Any]] | None = None,
    scale: str | None = "standard",
    missing: str = "drop",
    weights: Any = None,
    counts: Any = None,
    seed: int = 0,
    backend: str = "auto",
    memory_limit: int | str | None = None,
    verbose: bool = False,
    **options: Any,
) -> Result:
    """Cluster the rows of a table for each k, choose one, and describe its clusters.

    Parameters
    ----------
    table : pandas, Polars or Arrow table, array, or path
        A path is a CSV, TSV, Parquet, .xlsx or .npy file, or a folder of Parquet files.
    k : int or iterable of int
        Such as `range(2, 9)`, which is the default.
    method : str
        "kmeans", "minibatch", "mixture", "bisecting", "som", or a linkage: "ward", "centroid",
        "single", "average" or "complete".
    columns, exclude : lists of names
        By default, the numeric columns that look like measurements.
    nominal : list of names
        Columns of unordered levels, used as well as `columns`.
    ordinal : dict
        For each column of ordered levels, those levels from lowest to highest.
    scale : {"standard", "minmax", "robust", "none"}
    missing : {"drop", "impute"}
    weights : name
        The column of relative weights, such as survey weights or revenue.
    counts : name
        Instead, the column that says how many times each row was observed.
    seed : int
    backend, memory_limit
        As for the estimators.
    verbose : bool
        Show progress bars.
    **options
        How to read a file (`separator`, `encoding`, `decimal`, `thousands`, `na_values`,
        `skip_lines`, `skip_rows`, `header`, `sheet`, `quoting`), and parameters of the method's
        estimator, such as `covariance_type`, `n_init` or `grid`.
    """
    dialect = Dialect(**{name: options.pop(name) for name in READING_OPTIONS & options.keys()})
    scale, ks = scale or "none", _parse_k(k, options.get("grid"))
    _check_choice("method", method, methods.METHODS)
    _check_choice("scale", scale, SCALINGS)
    _check_choice("missing", missing, ("drop", "impute"))
    selection = Selection(
        columns=columns,
        exclude=exclude,
        nominal=nominal,
        ordinal={} if ordinal is None else ordinal,
        weights=weights if counts is None else counts,
        are_counts=counts is not None,
        scale=scale,
        impute=missing == "impute",
    )
    if weights is not None and counts is not None:
        raise ValueError("Pass `weights` or `counts`, not both.")
    if selection.weights is not None and method in methods.LINKAGES:
        raise ValueError(f"The method {method!r} takes no `weights` or `counts`.")
    if method == "mixture" and as_list(nominal):
        raise ValueError("A Gaussian mixture cannot model `nominal` columns. Use another `method`.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"`seed` must be an int of at least 0. Got {seed!r}.")
    budget, limit = share_memory(memory_limit)
    running: dict[str, Any] = {"backend": backend, "memory_limit": limit}
    general_names = {*inspect.signature(cluster).parameters, *READING_OPTIONS} - {"options"}
    template = methods.make_estimator(method, options, general_names, random_state=seed, **running)

    opened = open_table(table, dialect, verbose)
    cases = gather(opened, selection, budget)
    if k is None and "grid" not in options:
        n = int(cases.n_observations) if cases.are_counts else cases.n_rows
        most = min(max(n // _ROWS_PER_CLUSTER, 2), n - 1) if cases.count_distinct(2) > 1 else 1
        ks = [count for count in ks if count <= most]
    ks = _within_distinct_rows(ks or [1], cases, opened.title)
    if verbose and cases.n_rows * cases.n_columns > _CELLS_OF_A_LONG_FIT:
        template.set_params(**dict.fromkeys({"verbose"} & template.get_params().keys(), 1))

    X = cases.matrix(budget)
    is_mixture = method == "mixture"
    # A mixture is always compared with a single Gaussian, to tell whether there are clusters.
    fitted = sorted({1, *ks}) if is_mixture else ks
    rng = np.random.default_rng(seed)
    sample = Sample(cases, ks[-1], rng)
    passes = 4 * len(ks) + len(sample.rows) ** 2 / (cases.n_rows * ks[-1])  # moments, silhouettes
    rows = open_rows(X, ks[-1], passes, sample_weight=cases.weights, **running)
    with closing(rows), progress_bar(verbose, "Clustering", " fits", len(fitted)) as bar:
        judge, best = Judge(cases, rows, X, sample), None
        for partition in methods.partitions(method, template, X, fitted, cases.weights):
            scored = judge.score(partition, is_mixture)
            if partition.k in ks and (best is None or comparison.is_better(scored.line, best.line)):
                best = scored
            bar.update()
    assert best is not None
    if not (is_inlier := best.partition.labels < best.partition.k).all():
        if not is_inlier.any():
            raise ValueError("The `outlier_component` took every row, so there are no clusters.")
        cases = cases.select_rows(is_inlier, budget)
        cases.notes.append(f"Outliers got no cluster: {np.count_nonzero(~is_inlier):,} in all.")
        inlier_labels = best.partition.labels[is_inlier]
        best = best._replace(partition=best.partition._replace(labels=inlier_labels))
    fit, labels, overview = _describe(method, cases, judge, best, rng)
    if method in methods.LINKAGES:
        cases.notes += choose_linkage_rule(fit, cases, X, best.partition.labels, **running)
    single, lines = judge.lines[0] if is_mixture else None, judge.lines[-len(ks) :]
    comparison.mark_picks(lines, judge.axes.squares.sum())
    result = Result(
        method=method,
        k=best.partition.k,
        chosen_by=None if len(ks) == 1 else "bic" if is_mixture else "ccc",
        scale=scale,
        left_out=cases.left_out,
        notes=[
            *comparison.cautions(lines, best.line, single),
            *_notes(fit, cases, judge, overview),
        ],
        variables=cases.variables,
        na_values=list(dialect.na_values),
        lines=lines,
        fit=fit,
        overview=overview,
        row_labels=labels,
        notation={"decimal": opened.dialect.decimal, "thousands": opened.dialect.thousands},
        checksums=[checksum(values) for values in cases.values[:_CHECKED_COLUMNS]],
    )
    label_like(result, table)
    if is_path(table):
        result.input_path = Path(table).expanduser().resolve()
    return result


def _within_distinct_rows(ks: list[int], cases: Cases, title: str) -> list[int]:
    """More clusters than that would be empty, or would part equal rows."""
    most = cases.count_distinct(ks[-1])
    rows = f"{cases.n_rows:,} usable rows" + f", {most:,} of them distinct" * (most < cases.n_rows)
    if most < ks[0]:
        raise ValueError(f"`k` is {ks[0]} or more, but {title} has {rows}. {' '.join(cases.notes)}")
    if len(ks) > 1 and cases.n_observations < max(ks[0], 3) <= cases.n_rows:
        raise ValueError(
            f"The `weights` are so uneven that {title} counts as {cases.n_observations:.1f} rows, "
            "too few to compare k. Cap the largest weights, or pass a single `k`."
        )
    if most < ks[-1]:
        cases.notes.append(f"No k above {most} was tried: there are {rows}.")
    return [k for k in ks if k <= most]


def _describe(
    method: str, cases: Cases, judge: Judge, best: Scored, rng: np.random.Generator
) -> tuple[Fit, np.ndarray, Overview]:
    k, model, own_labels = best.partition
    numbers = summaries.number_by_size(own_labels, k, cases.weights if cases.are_counts else None)
    labels = numbers[own_labels]
    if method in methods.TREES or getattr(model, "metric", None) == "cosine":
        centers = np.nan_to_num(best.means)  # the centers of cosine k-means are only directions
    else:
        centers = model.means_ if method == "mixture" else model.cluster_centers_
    fit = Fit(model, np.array(centers, np.float64, order="C"), numbers)
    sample = np.unique(sample_rows(cases, _BIPLOT_ROWS, rng)[0])
    # Shuffled, so that no cluster is drawn on top of the others.
    shown = rng.permutation(with_every_cluster(sample, labels, k, rng))
    silhouettes, silhouette_labels = judge.add_silhouettes(k)
    overview = Overview(
        summaries.make_profile(cases, labels, k),
        summaries.make_biplot(cases, judge.axes, shown, labels, fit),
        silhouettes[silhouette_labels < k],
        numbers[silhouette_labels[silhouette_labels < k]],
        summaries.make_tree_top(cases, model, k, shown) if method in methods.TREES else None,
    )
    row_labels = np.full(len(cases.kept), DROPPED, np.int32)
    row_labels[cases.kept] = labels
    return fit, row_labels, overview


def _notes(fit: Fit, cases: Cases, judge: Judge, overview: Overview) -> Iterable[str]:
    yield from cases.notes
    if empty := int(np.count_nonzero(overview.profile.sizes == 0)):
        yield f"{empty} of the {len(overview.profile.sizes)} clusters have no rows."
    if judge.sample.is_drawn:
        yield f"Silhouettes are from a sample of {len(judge.sample.rows):,} rows."
    if (metric := getattr(fit.estimator, "metric", "euclidean")) not in ("euclidean", "l2"):
        yield f"The clusters follow metric={metric!r}. The criteria and distances are Euclidean."


def _parse_k(k: Any, grid: Any) -> list[int]:
    if grid is not None:
        if np.shape(grid) != (2,):
            raise ValueError(f"A grid is two ints, its rows and columns. Got {grid!r}.")
        if k is not None and _parse_k(k, None) != [math.prod(grid)]:
            raise ValueError(f"A grid of {grid} has {math.prod(grid)} nodes, but `k` is {k}.")
        k = math.prod(grid)
    given = range(2, 9) if k is None else k if isinstance(k, Iterable) else [k]
    if isinstance(given, range) and len(given) > 10_000:
        raise ValueError(f"`k` has {len(given):,} values to compare. The limit is 10,000.")
    try:
        counts = sorted({operator.index(count) for count in given})
    except TypeError:
        counts = []
    if not counts or counts[0] < 1:
        raise ValueError(f"`k` must be a positive int, or several, such as range(2, 9). Got {k!r}.")
    return counts


def _check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(choices)}. Got {value!r}.")
