"""Intervals that hold a component's exact score, given its float32 squared distance.

Let y = W (x - mean), and let z be its float32 value. Rounding W, the differences, the d products
and the sum of squares moves its length by at most g | |W| |x - mean| |, with g = (d + 8) 2^-23 at
twice the usual bound, which covers the errors in these formulas. Since x - mean = W⁻¹ y, that is at
most e |y|, where e = g times the bound of `bound_condition_numbers`. A tied model that is whitened
about an origin o errs by at most a = 2 g | |W| |mean - o| | more. So

    (|z| - a) / (1 + e) <= |y| <= (|z| + a) / (1 - e),

and 2 a |z| <= t |z|² + a² / t, for any t > 0, turns both sides into lines in |z|².
"""

import numpy as np

from gpukm.linalg import bound_condition_numbers
from gpukm.protocols.mixture import Gaussians

_MAX_RELATIVE_ERROR = 0.5  # Beyond this, a component's interval is unbounded.
_CONSTANT_ERROR = 2.0**-20  # Rounding of a log scale and of a bound, and underflow in each column.


def compute_score_bounds(gaussians: Gaussians, *, is_whitened: bool) -> np.ndarray:
    """Return (k + 1, 4) float32 lines in |z|²: the upper bound's constant and slope, and then the
    lower bound's. The last row is the background's. `is_whitened` means about the means' average.
    """
    (k, d), whiteners = gaussians.means.shape, gaussians.whiteners
    rounding = (d + 8) * 2.0**-23
    relative_errors = np.broadcast_to(rounding * bound_condition_numbers(whiteners), k)
    origin_errors = np.zeros(k)
    if is_whitened:
        origin = gaussians.means.mean(axis=0)
        distances = abs(gaussians.means - origin) + 2.0**-23 * abs(origin)  # It is rounded.
        origin_errors = 2 * rounding * np.linalg.norm(distances @ abs(whiteners[0]).T, axis=1)
    tradeoffs = np.clip(origin_errors / d**0.5, 2.0**-40, 0.5)  # Tight at the usual |z|² of d.
    is_bounded = relative_errors < _MAX_RELATIVE_ERROR
    relative_errors = np.where(is_bounded, relative_errors, 0)
    margins = 0.5 * (1 + 1 / tradeoffs) * (origin_errors / (1 - relative_errors)) ** 2

    bounds = np.zeros((k + 1, 4))
    constants = np.append(gaussians.log_scales, gaussians.log_background)
    margins = np.append(np.where(is_bounded, margins, np.inf), 0)
    margins = np.where(constants > -np.inf, margins + _CONSTANT_ERROR * (abs(constants) + d), 0)
    bounds[:, 0] = constants + margins
    bounds[:k, 1] = -0.5 * (1 - tradeoffs) / (1 + relative_errors) ** 2
    bounds[:, 2] = constants - margins
    bounds[:k, 3] = -0.5 * (1 + tradeoffs) / (1 - relative_errors) ** 2
    with np.errstate(over="ignore"):
        return bounds.astype(np.float32)
