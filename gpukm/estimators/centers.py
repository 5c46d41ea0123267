"""What the estimators that are defined by centres share."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import repeat
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, ClusterMixin, TransformerMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array

from gpukm.algorithms import seeding
from gpukm.algorithms.sampling import check_scale
from gpukm.data.sources import Source
from gpukm.estimators.base import Estimator
from gpukm.estimators.columns import align_columns
from gpukm.inputs import as_source, to_host
from gpukm.protocols import MAX_MAGNITUDE, Rows
from gpukm.room import require_output_room

_UNIT_LENGTH_TOLERANCE = 4 * float(np.finfo(np.float32).eps)


class CenterModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, ClusterMixin, Estimator):
    """Scores rows against `cluster_centers_`."""

    cluster_centers_: np.ndarray
    labels_: Any

    def predict(self, X: Any) -> Any:
        """The index of each row's nearest centre."""
        centers = self._centers()
        with self._rows_to_score(X) as rows:
            return rows.map(
                lambda backend, part: backend.nearest(part, centers, labels=True).labels
            )

    def transform(self, X: Any) -> Any:
        """The (n_samples, n_clusters) distances from each row to each centre."""
        centers, metric = self._centers(), "cosine" if self._is_spherical else "euclidean"
        source = as_source(X)
        require_output_room(source, len(centers), "distances")
        with self._rows_to_score(source, assigns_only=False) as rows:
            return rows.map(lambda backend, chunk: backend.distances(chunk, centers, metric))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The negative of X's inertia."""
        centers = self._centers()
        with self._rows_to_score(X, sample_weight) as rows:
            found = rows.reduce(lambda backend, chunk: backend.nearest(chunk, centers, cost=True))
            return -self._inertia(rows.backend.download(found.cost)[0])

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and give `labels_`."""
        return self.fit(X, sample_weight=sample_weight).labels_

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, and give `transform(X)`."""
        return self.fit(X, sample_weight=sample_weight).transform(X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cluster_centers_)

    @property
    def _is_spherical(self) -> bool:
        return getattr(self, "metric", None) == "cosine"

    def _inertia(self, cost: float) -> float:
        """Between unit vectors, the cosine distance is half the squared distance."""
        return float(cost / 2 if self._is_spherical else cost)

    def validate_fitted_state(self) -> None:
        if hasattr(self, "cluster_centers_") or hasattr(self, "n_features_in_"):
            shape = None, getattr(self, "n_features_in_", None)
            self._validate_array("cluster_centers_", shape)

    def _centers(self) -> np.ndarray:
        """Return the validated centers as float64, at unit length under the cosine metric."""
        self._check_fitted()
        self.validate_fitted_state()
        centers = np.array(to_host(self.cluster_centers_), np.float64, order="C")
        if self._is_spherical:
            lengths = np.linalg.norm(centers, axis=1, keepdims=True)
            if not lengths.all():
                raise ValueError(f"cluster_centers_ is all zeros at row {lengths.argmin()}.")
            # Fitted centers are left as they are, so that `predict` repeats `labels_`.
            centers /= np.where(np.abs(lengths - 1) > _UNIT_LENGTH_TOLERANCE, lengths, 1)
        return centers

    def _validate_column_count(self, source: Source) -> None:
        """Assigned centers have no `n_features_in_` to hold the rows to."""
        width = np.shape(self.cluster_centers_)[1]
        if not hasattr(self, "n_features_in_") and source.n_columns != width:
            raise ValueError(
                f"X has {source.n_columns} features, but cluster_centers_ has {width}."
            )

    def _rows_to_score(
        self, X: Any, sample_weight: Any = None, *, assigns_only: bool = True
    ) -> closing[Rows]:
        source = as_source(X)
        self._validate_column_count(source)
        return self._scoring(
            source,
            len(self.cluster_centers_),
            sample_weight=sample_weight,
            unit_rows=self._is_spherical,
            assigns_only=assigns_only,
        )


class SeededModel(CenterModel):
    """The parameters and starts that the kinds of k-means share."""

    n_clusters: int
    init: Any
    n_init: int | str

    def _check_shared_parameters(self) -> None:
        self._require_int("n_clusters", 1)
        self._require_int("n_init", 1, also=["auto"])
        self._require_int("max_iter", 1)
        self._require_int("verbose", 0, also=[True, False])
        self._require_real("tol")
        if hasattr(self, "metric"):
            self._require_choice("metric", ["euclidean", "cosine"])
        if not callable(self.init) and not self._start_is_given:
            self._require_choice("init", seeding.METHODS, "an array or a callable")

    @property
    def _start_is_given(self) -> bool:
        is_array = hasattr(self.init, "__len__") or hasattr(self.init, "__dlpack__")
        return is_array and not isinstance(self.init, str)

    def _count_starts(self, if_careful: int, if_random: int) -> int:
        if self._start_is_given:
            if self.n_init not in ("auto", 1):
                warnings.warn(
                    "Explicit initial center position passed: performing only one init in "
                    f"{type(self).__name__} instead of n_init={self.n_init}.",
                    RuntimeWarning,
                    stacklevel=3,
                )
            return 1
        if self.n_init != "auto":
            return int(self.n_init)
        random = callable(self.init) or self.init == "random"
        return max(if_random, if_careful) if random else if_careful

    def _starts(
        self, X: Any, rows: Rows, k: int, rng: np.random.Generator, sample_size: int | None = None
    ) -> Iterator[np.ndarray]:
        if self._start_is_given:
            return repeat(self._checked_start(align_columns(self.init, X, "init"), rows, k))
        if not callable(self.init):
            return seeding.starts(rows, k, self.init, rng, sample_size)
        data = np.asarray(X, rows.dtype) if hasattr(X, "to_numpy") or isinstance(X, list) else X
        state = np.random.RandomState(rng.integers(2**32))
        given = (self.init(data, k, random_state=state) for _ in repeat(None))
        return (self._checked_start(align_columns(start, X, "init"), rows, k) for start in given)

    def _checked_start(self, given: Any, rows: Rows, k: int) -> np.ndarray:
        start = check_array(
            to_host(given), dtype=np.float64, order="C", copy=True, input_name="init"
        )
        mismatch = f"The shape of the initial centers {start.shape} does not match the number of"
        if len(start) != k:
            raise ValueError(f"{mismatch} clusters {k}.")
        if start.shape[1] != rows.n_columns:
            raise ValueError(f"{mismatch} features of the data {rows.n_columns}.")
        if np.abs(start).max() > min(MAX_MAGNITUDE, float(np.finfo(rows.dtype).max)):
            raise ValueError(
                f"init holds {np.abs(start).max():g}, too large for {rows.dtype} data."
            )
        if self._is_spherical:
            lengths = np.linalg.norm(start, axis=1, keepdims=True)
            if not lengths.all():
                raise ValueError(
                    f"init is all zeros at row {lengths.argmin()}: it has no direction."
                )
            start /= lengths
        return start.astype(rows.dtype).astype(np.float64)


def check_distinct(centers: np.ndarray, weights: np.ndarray) -> None:
    """Say why a fit ended with empty clusters, if it did."""
    check_scale(centers)
    if not weights.all():
        warnings.warn(
            f"Number of distinct clusters ({np.count_nonzero(weights)}) found smaller than "
            f"n_clusters ({len(weights)}). Possibly due to duplicate points in X.",
            ConvergenceWarning,
            stacklevel=3,
        )
