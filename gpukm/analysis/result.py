"""What `cluster` returns. It loads without the `tables` extra; its tables and plots need it."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gpukm.analysis import import_part
from gpukm.analysis.atomic import FilePath
from gpukm.analysis.records import DROPPED, Column, Fit, Overview


@dataclass(eq=False, repr=False)
class Result:
    """A clustering of a table, with the evidence for its k. Clusters are numbered by size, from 0.

    Attributes
    ----------
    k : int
    chosen_by : "ccc", "bic" or None
        The criterion that chose `k`; None if only one was tried.
    left_out : dict
        The reason for each column that was not used.
    notes : list of str
        What a reader should know, such as dropped rows or a best k at the edge of the range.
    """

    method: str
    k: int
    chosen_by: str | None
    scale: str
    left_out: dict[str, str]
    notes: list[str]
    variables: list[Column]
    na_values: list[str]
    lines: list[dict[str, Any]]
    fit: Fit
    overview: Overview
    row_labels: np.ndarray
    label_kind: str = "pandas"  # or "indexed pandas", "polars" or "pyarrow"
    notation: dict[str, Any] = field(default_factory=dict)  # `decimal` and `thousands`
    checksums: list[int] = field(default_factory=list)  # of the first variables' clustered rows
    index: Any = field(default=None, init=False)  # of an "indexed pandas" table; it is not saved
    input_path: Path | None = field(default=None, init=False)  # the clustered file; not saved

    @property
    def columns(self) -> list[str]:
        """The columns that were used."""
        return [column.name for column in self.variables]

    @property
    def sizes(self) -> list[int]:
        """The number of rows in each cluster."""
        return self.overview.profile.sizes.tolist()

    @property
    def labels(self) -> Any:
        """Each input row's cluster, null where it was dropped: a column of the input's kind."""
        labels = np.ma.masked_equal(self.row_labels, DROPPED)
        return import_part("frames").make_column(labels, self.label_kind, self.index)

    @property
    def comparison(self) -> Any:
        """A pandas table with a row of criteria for each k."""
        return import_part("frames").comparison_frame(self)

    def profile(self) -> Any:
        """A pandas table of each cluster's size, means and spreads, in original units."""
        return import_part("frames").profile_frame(self)

    def assign(self, new: Any, out: FilePath | None = None, **options: Any) -> Any:
        """Every row and column of `new`, with its cluster, distance and a mixture's probabilities.

        Columns are matched by name and scaled as in the fit. The table is returned or, with `out`,
        streamed to that file. `options` are `backend`, `memory_limit`, `verbose`, `escape` as in
        `write`, and those of `cluster` that say how to read a file.
        """
        return import_part("assigning").assign(self, new, out, **options)

    def write(self, table: Any, out: FilePath, **options: Any) -> str:
        """Write the table that was clustered, plus its labels. Returns their column's name.

        Labels go by position, so a table whose rows have changed or moved is refused. In a .csv
        or .tsv, text such as =1+1 gets an apostrophe before it, unless `escape=False`.
        """
        return import_part("assigning").write_labels(self, table, out, **options)

    def plot(self, kind: str = "biplot") -> Any:
        """A matplotlib figure: biplot, criteria, silhouette, boxes, dendrogram or umatrix."""
        return import_part("plots").draw(self, kind)

    def report(self, path: FilePath) -> None:
        """Write one self-contained HTML page with the comparison, profiles and plots."""
        import_part("report").write_report(self, path)

    def to_dict(self) -> dict[str, Any]:
        """The findings as plain JSON values; an undefined or infinite number is None."""
        profile = self.overview.profile
        return _plain(
            {
                "method": self.method,
                "k": self.k,
                "chosen_by": self.chosen_by,
                "columns": self.columns,
                "left_out": self.left_out,
                "scale": self.scale,
                "rows": len(self.row_labels),
                "sizes": self.sizes,
                "comparison": self.lines,
                "means": dict(zip(profile.names, profile.means.T.tolist(), strict=True)),
                "notes": self.notes,
            }
        )

    def __repr__(self) -> str:
        from gpukm.analysis.printing import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        return import_part("report").as_fragment(self)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    return value
