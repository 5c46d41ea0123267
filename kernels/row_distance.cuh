// Squared distances from one row to one point, by direct differences.
#ifndef GPUKM_ROW_DISTANCE_CUH
#define GPUKM_ROW_DISTANCE_CUH

#include "common.cuh"

// Columns that a lane loads at once where d is a multiple of this.
constexpr int COLUMN_VECTOR = 4;

template <int N>
struct Width {
  static constexpr int value = N;
};

// Calls visit(width, column) for this lane's share of d columns, where `width.value` consecutive
// columns start at `column`. A team of `team_size` lanes, a power of two, shares them.
template <int UNROLL, class Visit>
__device__ __forceinline__ void for_team_columns(int d, int team_size, Visit visit) {
  const int team_lane = threadIdx.x & (team_size - 1);
  if (d % COLUMN_VECTOR == 0) {
#pragma unroll UNROLL
    for (int j = team_lane * COLUMN_VECTOR; j < d; j += team_size * COLUMN_VECTOR)
      visit(Width<COLUMN_VECTOR>(), j);
  } else {
#pragma unroll UNROLL
    for (int j = team_lane; j < d; j += team_size) visit(Width<1>(), j);
  }
}

// The most additions that a term of compute_team_distance passes through.
__device__ __forceinline__ int get_chain_length(int d, int team_size) {
  return d / team_size + COLUMN_VECTOR + 5;
}

// Every lane of the team gets the result. The whole warp must call it.
template <class Real, class Item, class Point>
__device__ __forceinline__ Real compute_team_distance(const Item* row, const Point* point, int d,
                                                      int team_size) {
  Real squared = 0;
  for_team_columns<16 / sizeof(Real)>(d, team_size, [&](auto width, int column) {
    constexpr int N = decltype(width)::value;
    const Pack<Item, N> values = load_pack<N>(row + column);
    const Pack<Point, N> point_values = load_pack<N>(point + column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Real difference = convert<Real>(values.at[i]) - convert<Real>(point_values.at[i]);
      squared = fma(difference, difference, squared);
    }
  });
  for (int step = team_size / 2; step > 0; step /= 2)
    squared += __shfl_xor_sync(ALL_LANES, squared, step);
  return squared;
}

// False where a float32 sum of squares may have overflowed or lost bits to underflow.
__device__ __forceinline__ bool is_in_safe_range(float squared) {
  return squared > 0x1p-80f && squared < 0x1p120f;
}
__device__ __forceinline__ bool is_in_safe_range(double) { return true; }

// compute_team_distance in Real, unless that would round the center or leave Real's range.
template <class Item, class Real>
__device__ __forceinline__ double compute_accurate_distance(const Item* row, const double* center,
                                                            const Real* rounded_center,
                                                            bool is_center_exact, int d,
                                                            int team_size) {
  const Real approximate = compute_team_distance<Real>(row, rounded_center, d, team_size);
  const bool is_accurate = is_center_exact && is_in_safe_range(approximate);
  if (sizeof(Real) == 8 || !__any_sync(ALL_LANES, !is_accurate)) return approximate;
  const double precise = compute_team_distance<double>(row, center, d, team_size);
  return is_accurate ? approximate : precise;
}

// The distance that defines a label: float64, in column order, with no fused multiply-add.
template <class Row, class Point>
__device__ __forceinline__ double compute_reference_distance(Row row, const Point* point, int d) {
  double squared = 0;
#pragma unroll 4
  for (int j = 0; j < d; ++j) {
    const double difference = convert<double>(row[j]) - convert<double>(point[j]);
    squared = __dadd_rn(squared, __dmul_rn(difference, difference));
  }
  return squared;
}

// The smallest value in a warp, and the lowest index among the lanes that hold it.
template <class T>
__device__ __forceinline__ T find_warp_argmin(double value, T index, T past_last_index) {
  const double smallest = -warp_max(-value);
  return -warp_max(value == smallest ? -index : -past_last_index);
}

#endif
