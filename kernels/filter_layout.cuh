// How rows and centers are stored for the tensor-core filter.
//
// Both are shifted to a common origin, scaled by a power of two so that every row fits float16,
// rounded, and padded with zeros to `depth` columns. What rounding lost is measured, not assumed.
#ifndef GPUKM_FILTER_LAYOUT_CUH
#define GPUKM_FILTER_LAYOUT_CUH

#include "candidates.cuh"

// A slice is 64 columns: 128 bytes, the width of a line in shared memory.
constexpr int SLICE_COLUMNS = 64, LINE_BYTES = SLICE_COLUMNS * sizeof(half);
constexpr float MAX_HALF = 65504, PADDING_NORM = 1e37f;
// The values of packed rows are at most 2^9, which leaves room for centers far outside them.
constexpr float MIN_CLAMPED_DISTANCE = MAX_HALF - 0x1p10f;

// An upper bound on what rounding to subnormal float16 values, 2^-25 each, loses of a point.
__device__ __forceinline__ float get_subnormal_length(int depth) { return 0x1p-24f * sqrtf(depth); }

// Centers have shape (tiles, slices, tile_size, SLICE_COLUMNS), so that a pipeline stage is one
// contiguous copy. Within a line the columns are permuted so that the operand fragments of a thread
// are 16 contiguous bytes of an unpermuted row, and the 16-byte pieces have the 128-byte swizzle.
__device__ __forceinline__ i64 get_packed_center_offset(int center, int column, int depth,
                                                        int tile_size) {
  const int c = column % SLICE_COLUMNS;
  const int permuted = c / 32 * 32 + c / 4 % 2 * 16 + c / 2 % 2 * 8 + c / 8 % 4 * 2 + c % 2;
  const i64 slice =
      static_cast<i64>(center / tile_size) * (depth / SLICE_COLUMNS) + column / SLICE_COLUMNS;
  return (slice * tile_size + center % tile_size) * SLICE_COLUMNS + (permuted ^ (center % 8 * 8));
}

// Norms are ordered so that the 8 slots of a thread are contiguous.
__device__ __forceinline__ int get_norm_offset(int center) {
  return center / SUBTILE_SIZE * SUBTILE_SIZE + get_quad_lane(center) * SLOT_COUNT +
         get_slot(center);
}

#endif
