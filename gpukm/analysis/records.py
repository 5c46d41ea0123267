"""What a result is made of. Saved files hold these by class and field name."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

DROPPED = -1  # the label of a row without a cluster


@dataclass
class Column:
    """How a table's column becomes coordinates. A level's value is its index in `levels`."""

    name: str
    kind: str = "numeric"  # or "ordinal" or "nominal"
    levels: list[str] = field(default_factory=list)
    center: float = 0.0
    scale: float = 1.0
    fill: float | None = None  # the value imputed for a missing one
    unit: str | None = None  # "%", "seconds" or a currency, if the cells stated one

    @property
    def width(self) -> int:
        return len(self.levels) if self.kind == "nominal" else 1


@dataclass
class Fit:
    """A model of one k. Its own clusters are in the order of `centers`."""

    estimator: Any
    centers: np.ndarray  # (k, coordinates)
    numbers: np.ndarray  # (k,), the number by size of each of the model's clusters
    assigns_by_row: bool = False  # whether a linkage uses the nearest training row, not mean
    training_rows: np.ndarray | None = None  # (clustered rows, coordinates), if `assigns_by_row`


@dataclass
class Profile:
    """Clusters in original units: by cluster, then by numeric or ordinal column."""

    names: list[str]
    sizes: np.ndarray  # (k,) rows
    weights: np.ndarray | None  # (k,)
    counts: np.ndarray  # (k, columns), the weight of the values that are present
    means: np.ndarray  # (k, columns)
    deviations: np.ndarray  # (k, columns)
    quantiles: np.ndarray  # (k, columns, 5): 5, 25, 50, 75 and 95%; none for a tree's leaves
    shares: dict[str, np.ndarray]  # nominal column -> (k, levels)

    @property
    def cluster_shares(self) -> np.ndarray:
        amounts = self.sizes if self.weights is None else self.weights
        return amounts / amounts.sum()


@dataclass
class Biplot:
    points: np.ndarray  # (m, 2), a sample of rows on two principal components
    labels: np.ndarray  # (m,)
    centers: np.ndarray  # (k, 2)
    covariances: np.ndarray | None  # (k, 2, 2), for mixtures
    names: list[str]  # of the coordinates
    loadings: np.ndarray  # (coordinates, 2)
    shares: np.ndarray  # (2,) of the total variance


@dataclass
class TreeTop:
    """The last merges of a tree, whose leaves are themselves clusters."""

    merges: np.ndarray  # (leaves - 1, 2), SciPy's numbering
    heights: np.ndarray  # (leaves - 1,)
    profile: Profile  # of the leaves
    numbers: np.ndarray  # (leaves, leaves): row k - 1 has each leaf's cluster when there are k
    point_leaves: np.ndarray  # the leaf of each point of the biplot


@dataclass
class Overview:
    """All that the plots need."""

    profile: Profile
    biplot: Biplot
    silhouettes: np.ndarray  # of a sample of rows; empty where undefined
    silhouette_labels: np.ndarray
    tree: TreeTop | None
