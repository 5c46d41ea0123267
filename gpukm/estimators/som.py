"""Self-organising maps."""

import math
import numbers
from typing import Any, Self

import numpy as np

from gpukm.algorithms import som
from gpukm.algorithms.lloyd import label_rows
from gpukm.algorithms.sampling import check_scale, make_generator
from gpukm.data.local import ALWAYS_FITS
from gpukm.estimators.base import InvalidParameterError, progress
from gpukm.estimators.centers import CenterModel
from gpukm.inputs import as_source, parse_bytes
from gpukm.room import require_room

_SMALLEST_RADIUS = 0.01
_BYTES_PER_NODE_VALUE = 64  # a pass holds about eight float64 arrays of the nodes' shape


class SelfOrganizingMap(CenterModel):
    """Clusters on a grid, where neighbours are alike, by Kohonen's batch training.

    Parameters
    ----------
    grid : (int, int)
        The rows and columns of nodes. Node `i` is in row `i // columns`, column `i % columns`.
    topology : {"rectangular", "hexagonal"}
    radius : float or "auto"
        The first pass's standard deviation, in grid units, of the Gaussian that ties nodes
        together. "auto" is a quarter of the longer side.
    final_radius : float
        That of the last pass. Smaller fits the rows more closely; larger keeps the map smoother.
    max_iter : int
        The number of passes, over which the radius shrinks geometrically.
    verbose : int
        Show a progress bar.
    random_state : int, RandomState, Generator or None
        Draws the sample that gives the start's principal components, where rows are many.
    backend, memory_limit
        As in `KMeans`.

    Attributes
    ----------
    cluster_centers_ : ndarray of shape (n_nodes, n_features)
    grid_positions_ : ndarray of shape (n_nodes, 2)
        Each node's place down and across the grid; nearest neighbours are 1 apart.
    labels_ : ndarray of shape (n_samples,)
        Each row's best node. A node may have no rows.
    inertia_ : float
    n_iter_ : int
    backend_ : str
    """

    def __init__(
        self,
        grid: tuple[int, int] = (10, 10),
        *,
        topology: str = "rectangular",
        radius: float | str = "auto",
        final_radius: float = 0.3,
        max_iter: int = 30,
        verbose: int = 0,
        random_state: Any = 0,
        backend: str = "auto",
        memory_limit: int | str | None = None,
    ) -> None:
        self.grid = grid
        self.topology = topology
        self.radius = radius
        self.final_radius = final_radius
        self.max_iter = max_iter
        self.verbose = verbose
        self.random_state = random_state
        self.backend = backend
        self.memory_limit = memory_limit

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train the map. A weight of 0 drops a row; a weight of 2 counts it twice."""
        self._check_parameters()
        source, node_count = as_source(X), math.prod(map(int, self.grid))
        require_room(
            node_count * (source.n_columns + 2) * _BYTES_PER_NODE_VALUE,
            f"The {node_count:,} nodes of grid={self.grid}",
            "Use a smaller grid, or raise memory_limit.",
            math.inf
            if self.memory_limit is None
            else max(parse_bytes(self.memory_limit), ALWAYS_FITS),
        )
        lattice = som.make_lattice(*map(int, self.grid), hexagonal=self.topology == "hexagonal")
        positions, n_passes = lattice.positions, int(self.max_iter)
        first = max(max(self.grid) / 4, self.final_radius) if self.radius == "auto" else self.radius
        radii = np.geomspace(self.final_radius, float(first), n_passes)[::-1]
        with (
            self._fitting(source, node_count, n_passes + 1, sample_weight=sample_weight) as rows,
            progress(self.verbose, "map", n_passes) as on_step,
        ):
            start = som.principal_start(rows, positions, make_generator(self.random_state))
            nodes = som.train(rows, start, lattice, radii, on_step)
            check_scale(nodes)
            self.labels_, sums = label_rows(rows, nodes, sums=True)
            self.cluster_centers_, self.grid_positions_ = nodes.astype(rows.dtype), positions
            self.inertia_, self.n_iter_ = float(rows.backend.download(sums.cost)[0]), n_passes
        return self

    def quantization_error(self, X: Any, sample_weight: Any = None) -> float:
        """The mean distance from the rows to their best nodes."""
        nodes = self._centers()
        with self._rows_to_score(X, sample_weight) as rows:
            return som.quantization_error(rows, nodes)

    def topographic_error(self, X: Any, sample_weight: Any = None) -> float:
        """The share of rows whose two best nodes are not neighbours. Diagonal ones are."""
        nodes = self._centers()
        positions = self._validate_array("grid_positions_", (len(nodes), 2))
        with self._rows_to_score(X, sample_weight) as rows:
            return som.topographic_error(rows, nodes, positions)

    def _check_parameters(self) -> None:
        sides = self.grid if isinstance(self.grid, tuple | list | np.ndarray) else ()
        if np.shape(sides) != (2,) or not all(
            isinstance(side, numbers.Integral) and side >= 1 for side in sides
        ):
            raise InvalidParameterError(
                "The 'grid' parameter of SelfOrganizingMap must be two ints of at least 1. "
                f"Got {self.grid!r} instead."
            )
        self._require_choice("topology", ["rectangular", "hexagonal"])
        self._require_real("final_radius", _SMALLEST_RADIUS)
        self._require_real("radius", self.final_radius, also=["auto"])
        self._require_int("max_iter", 1)
        self._require_int("verbose", 0, also=[True, False])
