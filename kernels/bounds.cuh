// Intervals that contain a row's distance to a center, and the slack derived from them.
//
// A row's slack is a lower bound on how much nearer its center is than any other. After the centers
// move it shrinks by at most the shift of the row's center plus the largest shift (the triangle
// inequality), and a row whose slack is still positive keeps its label without being read.
// Slacks and shifts are float32 in scaled units: distances times a power of two that brings the
// rows into float32's range.
#ifndef GPUKM_BOUNDS_CUH
#define GPUKM_BOUNDS_CUH

#include "common.cuh"

// Each covers a few float32 operations, or a float64 sum over any row.
constexpr float ROUND_UP_FACTOR = 1 + 0x1p-20f, ROUND_DOWN_FACTOR = 1 - 0x1p-20f;

// The length that underflow can hide from a sum of d squares in Real.
template <class Real>
__device__ __forceinline__ Real get_underflow_length(int d) {
  return 2 * sqrt(d * Limits<Real>::tiny);
}

// An upper bound on the length of a vector whose d float64 squares add to `squared_length`.
__device__ __forceinline__ double bound_length(double squared_length, int d) {
  return (sqrt(squared_length) + get_underflow_length<double>(d)) * ROUND_UP_FACTOR;
}

__device__ __forceinline__ float shrink_slack(float slack, float own_shift, float max_shift) {
  return (slack - (own_shift + max_shift)) * ROUND_DOWN_FACTOR;
}

// Bounds from a sum of d squared differences in Real, in which no term passes through more than
// `chain_length` additions, between points that rounding moved by at most `rounding_error` in all.
// The root of that sum errs by (chain_length + 2) / 2 roundoffs, and the root of the reference
// distance by (d + 2) / 2 float64 roundoffs.
template <class Real>
struct DirectBounds {
  Real relative, absolute;

  __device__ __forceinline__ DirectBounds(int d, int chain_length, Real rounding_error)
      : relative((chain_length / 2 + 16) * Limits<Real>::roundoff + d * Real(0x1p-53)),
        absolute((rounding_error + get_underflow_length<Real>(d)) * (1 + relative)) {}

  __device__ __forceinline__ Real get_upper(Real squared) const {
    return sqrt(squared) * (1 + relative) + absolute;
  }
  // A sum that overflowed was at least the largest number.
  __device__ __forceinline__ Real get_lower(Real squared) const {
    const Real largest = Limits<Real>::largest;
    return max(sqrt(min(squared, largest)) * (1 - relative) - absolute, Real(0));
  }
  // Positive only if the center at `best` is certainly nearer than the one at `second`.
  __device__ __forceinline__ Real get_slack(Real best, Real second) const {
    return (get_lower(second) - get_upper(best)) * ROUND_DOWN_FACTOR;
  }
};

// The two smallest values inserted, and the index of the first smallest.
template <class Real>
struct TopTwo {
  Real best, second;
  int index;

  __device__ __forceinline__ TopTwo()
      : best(Limits<Real>::infinity()), second(Limits<Real>::infinity()), index(0) {}

  __device__ __forceinline__ void insert(Real value, int value_index) {
    second = min(second, max(best, value));
    index = value < best ? value_index : index;
    best = min(best, value);
  }
};

#endif
