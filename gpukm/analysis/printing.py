"""A result in words and small tables, shared by the terminal, notebooks and the report."""

import math
import shutil
import textwrap
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpukm.analysis.result import Result

CRITERIA = {
    "within_ss": "Within SS",
    "r_squared": "R\N{SUPERSCRIPT TWO}",
    "pseudo_f": "Pseudo-F",
    "ccc": "CCC",
    "log_likelihood": "Log-likelihood",
    "aicc": "AICc",
    "bic": "BIC",
    "silhouette": "Silhouette",
}
_METHODS = {
    "kmeans": "k-means",
    "ward": "Ward linkage",
    "minibatch": "mini-batch k-means",
    "mixture": "a Gaussian mixture",
    "bisecting": "bisecting k-means",
    "som": "a self-organising map",
}
_SCALINGS = {
    "standard": "standardised",
    "minmax": "scaled from 0 to 1",
    "robust": "scaled by quartiles",
    "none": "unscaled",
}
_MOST_NAMES = 20


class Grid(NamedTuple):
    heads: list[str]
    rows: list[list[str]]


def headline(result: Result) -> str:
    method = _METHODS.get(result.method, f"{result.method} linkage")
    found = f"{result.k} cluster{'s' * (result.k > 1)} in {sum(result.sizes):,} rows, by {method}"
    return found + (f" (k chosen by {CRITERIA[result.chosen_by]})" if result.chosen_by else "")


def facts(result: Result) -> list[str]:
    """Which columns were used and which were not, then the notes."""
    used = [c.name if c.kind == "numeric" else f"{c.name} ({c.kind})" for c in result.variables]
    lines = [f"Columns, {_SCALINGS[result.scale]}: {_listed(used)}"]
    by_reason = defaultdict(list)
    for name, reason in result.left_out.items():
        by_reason[reason].append(name)
    if by_reason:
        groups = (f"{_listed(names)} ({reason})" for reason, names in by_reason.items())
        lines.append(f"Left out: {'; '.join(groups)}")
    return lines + result.notes


def comparison_grid(result: Result) -> Grid:
    """A criterion's pick is starred."""
    keys = [key for key in CRITERIA if key in result.lines[0]]
    heads = [CRITERIA[key] for key in keys]
    if result.lines[0]["silhouette_sampled"]:
        heads[-1] += " (sample)"
    columns = [figures([line[key] for line in result.lines]) for key in keys]
    rows = []
    for line, cells in zip(result.lines, zip(*columns, strict=True), strict=True):
        picks = line["picked_by"].replace("elbow", "within_ss").split(", ")
        starred = [
            cell + ("*" if key in picks else " ") for key, cell in zip(keys, cells, strict=True)
        ]
        rows.append([str(line["k"]), *starred])
    return Grid(["k", *heads], rows)


def profile_grid(result: Result, most: int, *, spreads: bool) -> Grid:
    """A row per cluster, for at most `most` columns: those that separate the clusters best."""
    profile = result.overview.profile
    heads = ["Cluster", "Rows", "Share"]
    columns = [
        [str(number) for number in range(result.k)],
        [f"{size:,}" for size in result.sizes],
        [f"{share:.1%}" for share in profile.cluster_shares],
    ]
    for place in telling_columns(result, most):
        means, deviations = profile.means[:, place], profile.deviations[:, place]
        cells = figures(means, beside=deviations)
        if spreads:
            pairs = zip(cells, figures(deviations, 3), strict=True)
            cells = [f"{mean} \N{PLUS-MINUS SIGN} {deviation}" for mean, deviation in pairs]
        heads.append(profile.names[place])
        columns.append(cells)
    for column in [column for column in result.variables if column.kind == "nominal"][:most]:
        heads.append(column.name)
        columns.append([commonest(column.levels, row) for row in profile.shares[column.name]])
    return Grid(heads, [list(row) for row in zip(*columns, strict=True)])


def commonest(levels: list[str], shares: np.ndarray) -> str:
    return "-" if np.isnan(shares).any() else f"{levels[shares.argmax()]} ({shares.max():.0%})"


def telling_columns(result: Result, most: int) -> list[int]:
    """Places in the profile of the columns whose variance the clusters explain best, in order."""
    profile = result.overview.profile
    counts, means = profile.counts, np.nan_to_num(profile.means)
    between = (counts * (means - (counts * means).sum(0) / counts.sum(0)) ** 2).sum(0)
    total = between + (counts * np.nan_to_num(profile.deviations) ** 2).sum(0)
    explained = between / np.where(total > 0, total, 1)
    return sorted(np.argsort(-explained, kind="stable")[:most].tolist())


def figures(
    values: list[float] | np.ndarray, digits: int = 4, beside: np.ndarray | None = None
) -> list[str]:
    """One number of decimals for a column: enough to show its smaller values and their spread."""
    finite = np.array([value for value in values if math.isfinite(value)])
    sizes = np.abs(finite[finite != 0])
    largest = sizes.max(initial=0)
    typical = float(np.median(sizes)) if len(sizes) else 1.0
    if beside is not None and (beside > 0).any():
        typical = min(typical, 100 * float(np.median(beside[beside > 0])))
    decimals = max(0, digits - 1 - math.floor(math.log10(typical)))
    form = f",.{decimals}f" if decimals <= 8 and largest < 1e15 else f".{digits - 1}e"
    return ["-" if math.isnan(value) else format(value, form) for value in values]


def as_text(result: Result) -> str:
    width = max(shutil.get_terminal_size((100, 0)).columns, 40)
    lines = [headline(result)]
    for fact in facts(result):
        lines += textwrap.wrap(visible(fact), width, subsequent_indent="  ")
    lines += ["", *_aligned(comparison_grid(result), width)]
    if len(result.lines) > 1:
        lines.append("* each criterion's pick; for Within SS, the elbow")
    shown = len(telling_columns(result, _MOST_NAMES))
    some = f" of the {shown} most telling columns" * (shown < len(result.overview.profile.names))
    means = _aligned(profile_grid(result, _MOST_NAMES, spreads=False), width)
    return "\n".join([*lines, "", f"Sizes and means{some}", *means])


def visible(text: str) -> str:
    """Line breaks and terminal controls in users' text are shown, not obeyed."""
    return "".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in text)


def _aligned(grid: Grid, width: int) -> list[str]:
    """Columns that do not fit go on in another block, which repeats the first."""
    columns = []
    for cells in zip(grid.heads, *grid.rows, strict=True):
        texts = [visible(cell) for cell in cells]
        columns.append([text.rjust(max(map(len, texts))) for text in texts])
    blocks = [columns[0]]
    for column in columns[1:]:
        if len(blocks[-1][0]) + 2 + len(column[0]) > width and blocks[-1] is not columns[0]:
            blocks.append(columns[0])
        blocks[-1] = [f"{left}  {right}" for left, right in zip(blocks[-1], column, strict=True)]
    return [line.rstrip() for block in blocks for line in ["", *block]][1:]


def _listed(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
