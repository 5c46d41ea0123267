// Converting a row to the float16 form of filter_layout.cuh.
#ifndef GPUKM_PACK_ROW_CUH
#define GPUKM_PACK_ROW_CUH

#include "bounds.cuh"
#include "row_distance.cuh"

constexpr int PACK_TEAM_SIZE = 8;

// A team packs one row, or nothing where `row` is null. The whole warp must call it. `stats` gets
// half the rounded row's squared length, and a bound on its distance from the exact scaled row: the
// measured loss to float16, the loss to float32 before it, and what the squares of the first may
// have lost to underflow.
template <class Item, class Real>
__device__ __forceinline__ void pack_row(const Item* row, int d, int depth, const Real* origin,
                                         Real scale, half* packed_row, float* stats) {
  constexpr int N = COLUMN_VECTOR;
  const int team_lane = threadIdx.x % PACK_TEAM_SIZE, column_count = row ? depth : 0;
  float squared_length = 0, squared_error = 0;
#pragma unroll 2
  for (int column = N * team_lane; column < column_count; column += N * PACK_TEAM_SIZE) {
    Pack<Item, N> values = {};
    Pack<Real, N> offsets = {};
    if (d % N == 0 && column < d) {
      values = load_pack<N>(row + column);
      offsets = load_pack<N>(origin + column);
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i)
        if (column + i < d) values.at[i] = row[column + i], offsets.at[i] = origin[column + i];
    }
    Pack<half, N> packed;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = fma(convert<Real>(values.at[i]), scale, -offsets.at[i]);
      packed.at[i] = float_to_half(value);
      const float rounded = half_to_float(packed.at[i]);
      squared_length = fma(rounded, rounded, squared_length);
      squared_error = fma(rounded - value, rounded - value, squared_error);
    }
    store_pack<N>(packed_row + column, packed);
  }
  squared_length = warp_sum<PACK_TEAM_SIZE>(squared_length);
  squared_error = warp_sum<PACK_TEAM_SIZE>(squared_error);
  const float error = sqrtf(squared_error) * 1.001f + 0x1p-23f * sqrtf(squared_length) +
                      get_underflow_length<float>(d);
  if (row && team_lane == 0) store_pack<2>(stats, {{squared_length / 2, error}});
}

#endif
