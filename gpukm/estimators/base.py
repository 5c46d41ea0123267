"""What all estimators share: checking parameters, opening input, seeds and progress."""

import numbers
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from tqdm import tqdm

from gpukm.estimators.columns import check_columns, record_columns
from gpukm.inputs import as_source, open_rows, to_host
from gpukm.protocols import Rows


class InvalidParameterError(ValueError, TypeError):
    """Both kinds, like scikit-learn's, so that existing handlers catch it."""


class Estimator(BaseEstimator):
    backend: str
    memory_limit: int | str | None
    n_features_in_: int

    @contextmanager
    def _fitting(
        self, X: Any, n_points: int, passes: float, *, continued: bool = False, **options: Any
    ) -> Iterator[Rows]:
        """Open rows to fit, with the `options` of `open_rows`. A `continued` fit keeps its columns.

        Their columns and backend are recorded when the block succeeds, so a fit that fails or is
        interrupted leaves the estimator as it was.
        """
        source = as_source(X)
        if continued:
            check_columns(self, source)
        with self._open(source, n_points, passes, **options) as rows:
            yield rows
        if not continued:
            record_columns(self, source)
        self.backend_ = rows.backend.name

    def _scoring(self, X: Any, n_points: int, passes: float = 1, **options: Any) -> closing[Rows]:
        """Open rows that must have the fitted columns. Call `_check_fitted` first."""
        source = as_source(X)
        check_columns(self, source)
        return self._open(source, n_points, passes, **options)

    def _open(self, X: Any, n_points: int, passes: float, **options: Any) -> closing[Rows]:
        options |= {"backend": self.backend, "memory_limit": self.memory_limit}
        return closing(open_rows(X, n_points, passes, **options))

    def _check_fitted(self) -> None:
        if not hasattr(self, "n_features_in_"):  # spares a tiny prediction the slower check
            check_is_fitted(self)

    def validate_fitted_state(self) -> None:
        """Raise ValueError if fitted attributes, loaded or assigned, do not fit together."""

    def _validate_array(self, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
        """Return a fitted attribute that must be finite and real. None in `shape` is any length."""
        value = np.asarray(to_host(getattr(self, name, None)))
        has_shape = value.ndim == len(shape) and all(
            length == expected or (expected is None and length > 0)
            for length, expected in zip(value.shape, shape, strict=True)
        )
        attribute = f"{type(self).__name__}.{name}"
        if not has_shape or value.dtype.kind not in "iuf":
            expected_shape = tuple("any" if length is None else length for length in shape)
            raise ValueError(
                f"{attribute} must be an array of real numbers with shape {expected_shape}, but "
                f"has dtype {value.dtype} and shape {value.shape}."
            )
        if value.size and not max(-float(value.min()), float(value.max())) < np.inf:
            raise ValueError(f"{attribute} contains NaN or infinity.")
        return value

    def _validate_linkage_matrix(self, leaf_count: int) -> None:
        """Require that `linkage_matrix_` merges each earlier node exactly once."""
        children = self._validate_array("linkage_matrix_", (leaf_count - 1, 4))[:, :2]
        is_ordered = (np.arange(leaf_count, 2 * leaf_count - 1) > children.T).all()
        if not (is_ordered and np.array_equal(np.sort(children, None), np.arange(children.size))):
            raise ValueError(
                f"{type(self).__name__}.linkage_matrix_ is not a tree of {leaf_count} leaves."
            )

    def __getstate__(self) -> dict[str, Any]:
        """Lazy labels are computed, because their task graph holds the input rows."""
        state = super().__getstate__()
        if hasattr(state.get("labels_"), "__dask_graph__"):
            state = state | {"labels_": np.asarray(state["labels_"])}
        return state

    def _require_int(self, name: str, low: int, *, also: Collection[Any] = ()) -> None:
        value = getattr(self, name)
        if not (isinstance(value, numbers.Integral) and int(value) >= low):
            self._require_choice(name, also, f"an int of at least {low}")

    def _require_real(self, name: str, low: float = 0, *, also: Collection[Any] = ()) -> None:
        value = getattr(self, name)
        if not (isinstance(value, numbers.Real) and low <= float(value) < np.inf):
            self._require_choice(name, also, f"a finite float of at least {low}")

    def _require_choice(self, name: str, choices: Collection[Any], otherwise: str = "") -> None:
        value = getattr(self, name)
        if not (isinstance(value, str | bool | np.bool_ | None) and value in choices):
            allowed = " or ".join(filter(None, [otherwise, *map(repr, choices)]))
            raise InvalidParameterError(
                f"The {name!r} parameter of {type(self).__name__} must be {allowed}. "
                f"Got {value!r} instead."
            )


def is_empty_batch(X: Any, sample_weight: Any) -> bool:
    """Return whether a batch in memory has no rows, or no weight."""
    if hasattr(X, "__dask_graph__") or hasattr(sample_weight, "__dask_graph__"):
        return False
    if getattr(X, "shape", (None,))[:1] == (0,):
        return True
    return sample_weight is not None and not np.any(to_host(sample_weight))


def require_rows(rows: Rows, name: str, count: int) -> None:
    if rows.n_weighted < count:
        dropped = " (rows of weight 0 do not count)" if rows.n_weighted < rows.n_rows else ""
        raise ValueError(f"n_samples={rows.n_weighted} should be >= {name}={count}{dropped}.")


@contextmanager
def progress(verbose: int, label: str, total: int | None = None) -> Iterator[Callable[[], Any]]:
    """A function to call once per iteration, which moves a progress bar if `verbose`."""
    if not verbose:
        yield lambda: None
        return
    with tqdm(desc=label, total=total, unit=" iterations") as bar:
        yield bar.update
