// The tensor-core filter: for each stale row, the centers that may be its nearest, and its slack.
// Scores are float16 products and only rule centers out, under the bound of FilterBounds.
//
// Rows go from global memory straight to registers. Up to 128 columns they stay there while the
// centers stream through a ring of stages in shared memory; wider rows are read again from the L2
// cache for each tile of centers. Bound by the tensor cores from about 128 columns, and by 2.75
// operations per score below that.
//
// Macros: RESIDENT_SLICES (depth / 64, or 0 for wider rows), TILE_SIZE (centers per product),
// WARPS, ROW_TILES (16-row tiles per warp), STAGES and BLOCKS_PER_SM.
#include "bounds.cuh"
#include "filter_layout.cuh"
#include "status.cuh"

constexpr int THREADS = WARPS * WARP;
constexpr bool ARE_ROWS_RESIDENT = RESIDENT_SLICES > 0;
constexpr int STAGE_SLICES = ARE_ROWS_RESIDENT ? RESIDENT_SLICES : 1;
constexpr int SLICE_BYTES = TILE_SIZE * LINE_BYTES, STAGE_BYTES = STAGE_SLICES * SLICE_BYTES;
constexpr int ROWS_PER_THREAD = 2 * ROW_TILES, WARP_ROWS = 16 * ROW_TILES;
constexpr int BLOCK_ROWS = WARPS * WARP_ROWS;
constexpr int SWIZZLE_BYTES = 1024;  // The period of the swizzle, to which the ring is aligned.
constexpr int EMPTY_KEY = 0x7f000000;

// Tensor cores align a block of products and the accumulator to the largest exponent, truncate
// each, add them, and truncate the sum. With b products per block and e bits beyond float32's, a
// column costs ((b + 1) / 2^e + 1) / b units of 2^-23 of the largest term: 0.33 on sm_90 (b = 16,
// e = 2). The bound takes the worst case of b = 4 and e = 0, where the largest term is exact.
constexpr float TRUNCATION_PER_COLUMN = 1.25f;

// From a score to the true scaled distance D.
//
// Let the rounded row z have length X and lie R from a rounded center c, so |c| <= X + R. The score
// starts at (X^2 + |c|^2) / 2, has the products z_j c_j subtracted, and stands for R^2 / 2. After
// any subset of the columns it is half the sum of (z_j - c_j)^2 over those and of z_j^2 + c_j^2
// over the rest, so neither it nor any product exceeds
//   (R^2 + X^2 + |c|^2) / 2 <= X^2 + X R + R^2 <= 1.125 X^2 + 3 R^2.
// The cores align a subnormal as if it were 2^-14, which adding 2^-13 to X covers. The score errs
// by at most a times that quantity, where a counts the truncations above, and depth / 16 + 16 units
// for the float32 norms and their sum. So
//   |score - R^2 / 2| <= absolute + relative R^2 / 2,  absolute = 1.125 a X^2,  relative = 6 a.
// By the triangle inequality D differs from R by at most the row's measured rounding error plus the
// center's, which is at most center_error |c| plus the subnormal length. So
//   R (1 - center_error) - margin <= D <= R (1 + center_error) + margin,
//   margin = row error + center_error X + subnormal length.
// A center outside float16's range is clamped into a box that holds all rows, which brings it
// nearer to each, so its lower bound stays true. Its upper bound does not, but it is then at least
// MIN_CLAMPED_DISTANCE, and counts as infinite.
struct FilterBounds {
  float absolute, relative, center_error, margin;

  // `row_stats` holds X^2 / 2 and the row's rounding error.
  __device__ __forceinline__ FilterBounds(Pack<float, 2> row_stats, int depth, float center_error,
                                          float underflow_error)
      : center_error(center_error) {
    const float a = (TRUNCATION_PER_COLUMN * depth + depth / 16 + 16) * 0x1p-23f;
    const float length = sqrtf(2 * row_stats.at[0] * (1 + a)) + 0x1p-13f;
    absolute = 1.125f * a * length * length * ROUND_UP_FACTOR;
    relative = 6 * a;
    margin = row_stats.at[1] + center_error * length + get_subnormal_length(depth);
    margin = (margin + underflow_error) * ROUND_UP_FACTOR;
  }

  // Keys are the bits of scores. They order as the scores do, except for negative ones, which come
  // first and are all rounding noise about 0. 1 / (1 - relative) <= 1 + 2 relative.
  __device__ __forceinline__ float get_upper(int key) const {
    const float squared = 2 * (__int_as_float(max(key, 0)) + absolute) * (1 + 2 * relative);
    const float upper = (sqrtf(squared) * (1 + center_error) + margin) * ROUND_UP_FACTOR;
    return upper < MIN_CLAMPED_DISTANCE ? upper : Limits<float>::infinity();
  }
  __device__ __forceinline__ float get_lower(int key) const {
    const float squared = 2 * max(__int_as_float(max(key, 0)) - absolute, 0.0f) * (1 - relative);
    return sqrtf(squared) * (ROUND_DOWN_FACTOR - center_error) - margin;
  }
  // The largest key that a center within `distance` can have.
  __device__ __forceinline__ int get_key_limit(float distance) const {
    const float radius = (distance + margin) / (1 - center_error) * ROUND_UP_FACTOR;
    return __float_as_int((radius * radius / 2 * (1 + relative) + absolute) * ROUND_UP_FACTOR);
  }
};

// A thread's scores for one row form a matrix of subtiles by slots. Every near-minimal score lies
// in a near-minimal subtile and a near-minimal slot, so minima along both axes locate the
// candidates with 1.75 integer operations per score, and no index per score.
struct MinimaTracker {
  int slot_minima[SLOT_COUNT];
  int subtile_minima[3];  // The three smallest, ascending, with the subtile's index in the low
                          // bits.

  __device__ __forceinline__ MinimaTracker() {
#pragma unroll
    for (int slot = 0; slot < SLOT_COUNT; ++slot) slot_minima[slot] = EMPTY_KEY;
    subtile_minima[0] = subtile_minima[1] = subtile_minima[2] = EMPTY_KEY;
  }

  // Two subtiles of one row: slot s of subtile u is products[4 u + s / 2][2 row_parity + s % 2].
  __device__ __forceinline__ void insert_subtiles(const float (*products)[4], int row_parity,
                                                  const int (&indices)[2], int index_mask) {
    int keys[2][SLOT_COUNT];
#pragma unroll
    for (int u = 0; u < 2; ++u) {
      int* const key = keys[u];
#pragma unroll
      for (int s = 0; s < SLOT_COUNT; ++s)
        key[s] = __float_as_int(products[4 * u + s / 2][2 * row_parity + s % 2]);
      int minimum = find_min(find_min(key[0], key[1], key[2]), key[3], key[4]);
      minimum = min(find_min(minimum, key[5], key[6]), key[7]);
      minimum = (minimum & ~index_mask) | indices[u];
      subtile_minima[2] = min(subtile_minima[2], max(subtile_minima[1], minimum));
      subtile_minima[1] = min(subtile_minima[1], max(subtile_minima[0], minimum));
      subtile_minima[0] = min(subtile_minima[0], minimum);
    }
#pragma unroll
    for (int s = 0; s < SLOT_COUNT; ++s)
      slot_minima[s] = find_min(slot_minima[s], keys[0][s], keys[1][s]);
  }

  // The quad's smallest key, and a lower bound on its second smallest, which differs from the
  // smallest in lane, slot or subtile.
  __device__ __forceinline__ void find_top_two(int index_mask, int& best, int& second) const {
    best = slot_minima[0];
    second = subtile_minima[1] & ~index_mask;
#pragma unroll
    for (int slot = 1; slot < SLOT_COUNT; ++slot) {
      second = min(second, max(best, slot_minima[slot]));
      best = min(best, slot_minima[slot]);
    }
#pragma unroll
    for (int step = 1; step < QUAD; step *= 2) {
      const int other_best = __shfl_xor_sync(ALL_LANES, best, step);
      second = find_min(second, __shfl_xor_sync(ALL_LANES, second, step), max(best, other_best));
      best = min(best, other_best);
    }
  }

  __device__ __forceinline__ unsigned select_candidates(int key_limit, int index_mask) const {
    unsigned slots = 0, index_count = 0;
#pragma unroll
    for (int slot = 0; slot < SLOT_COUNT; ++slot)
      if (slot_minima[slot] <= key_limit) slots |= 1 << slot;
#pragma unroll
    for (int i = 0; i < 3; ++i)
      if ((subtile_minima[i] & ~index_mask) <= key_limit) index_count = i + 1;
    const int first_index = subtile_minima[0] & index_mask;
    const int second_index = subtile_minima[1] & index_mask;
    if (index_count == 2 && first_index == second_index) index_count = 1;
    return slots ? encode_candidates(slots, index_count, first_index, second_index) : 0;
  }
};

typedef unsigned Fragments[ROW_TILES][SLICE_COLUMNS / 16][4];
typedef float Scores[ROW_TILES][TILE_SIZE / 8][4];

// An operand's four registers must be adjacent, and they come from two loads. Copying rearranges
// them once; otherwise ptxas does so before every product. Streamed rows have no registers to spare
// for that.
__device__ __forceinline__ void load_fragments(Fragments& fragments,
                                               const half* const (&rows)[ROWS_PER_THREAD],
                                               int slice, unsigned zero) {
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; ++i)
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      const half* const address = rows[i] + slice * SLICE_COLUMNS + piece * 32;
      const Pack<unsigned, 4> words = load_pack<4>(reinterpret_cast<const unsigned*>(address));
#pragma unroll
      for (int w = 0; w < 4; ++w)
        fragments[i / 2][2 * piece + w / 2][w % 2 * 2 + i % 2] =
            ARE_ROWS_RESIDENT ? copy_register(words.at[w], zero) : words.at[w];
    }
}

__device__ __forceinline__ void multiply_slice(Scores& scores, const Fragments& fragments,
                                               const u8* centers) {
  const unsigned lane = threadIdx.x % WARP;
#pragma unroll
  for (int piece = 0; piece < 2; ++piece) {
    const unsigned swizzled = (4 * piece + lane / 8) ^ (lane % 8);
    const u8* const line = centers + (lane % 8 * LINE_BYTES + swizzled * 16);
#pragma unroll
    for (int j = 0; j < TILE_SIZE / 8; ++j) {
      unsigned operands[4];
      load_matrices(operands, line + 8 * j * LINE_BYTES);
#pragma unroll
      for (int step = 0; step < 2; ++step)
#pragma unroll
        for (int m = 0; m < ROW_TILES; ++m)
          multiply_16x8x16(scores[m][j], fragments[m][2 * piece + step], operands[2 * step],
                           operands[2 * step + 1]);
    }
  }
}

// Cycles through the packed centers, STAGES - 1 stages ahead of the products.
struct CenterPipeline {
  u8* ring;
  const u8* centers;
  int stage_count, next_stage, write_slot, read_slot;

  __device__ __forceinline__ CenterPipeline(const half* packed_centers, int stage_count)
      : ring(get_aligned_shared(SWIZZLE_BYTES)),
        centers(reinterpret_cast<const u8*>(packed_centers)),
        stage_count(stage_count),
        next_stage(0),
        write_slot(0),
        read_slot(0) {
#pragma unroll
    for (int stage = 1; stage < STAGES; ++stage) fetch_stage();
  }

  __device__ __forceinline__ void fetch_stage() {
    const int offset = 16 * threadIdx.x;
    const u8* const source = centers + static_cast<i64>(next_stage) * STAGE_BYTES + offset;
    u8* const target = ring + (write_slot * STAGE_BYTES + offset);
#pragma unroll
    for (int start = 0; start < STAGE_BYTES; start += 16 * THREADS)
      if (start + 16 * THREADS <= STAGE_BYTES || start + offset < STAGE_BYTES)
        copy_async_16(target + start, source + start);
    copy_async_commit();
    next_stage = next_stage + 1 == stage_count ? 0 : next_stage + 1;
    write_slot = write_slot + 1 == STAGES ? 0 : write_slot + 1;
  }

  __device__ __forceinline__ void multiply_stage(Scores& scores, const Fragments* fragments) {
    copy_async_wait<STAGES - 2>();
    __syncthreads();
    fetch_stage();
#pragma unroll
    for (int slice = 0; slice < STAGE_SLICES; ++slice)
      multiply_slice(scores, fragments[slice],
                     ring + read_slot * STAGE_BYTES + slice * SLICE_BYTES);
    read_slot = read_slot + 1 == STAGES ? 0 : read_slot + 1;
  }
};

// Persistent blocks. `candidates` is indexed by position in the list of stale rows, and has QUAD
// words for each. `slacks` is null where no later pass would read them.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    filter_candidates(const void* __restrict__ status, const half* __restrict__ packed_rows,
                      const float* __restrict__ row_stats, int n, int depth,
                      const half* __restrict__ packed_centers, const float* __restrict__ norms,
                      int k, int index_shift, int index_mask, float underflow_error,
                      const int* __restrict__ stale_rows, u64* counters,
                      unsigned* __restrict__ candidates, float* __restrict__ slacks) {
  if (get_status(status).stop_reason != RUNNING) return;
  const StaleRows stale(get_status(status), stale_rows, counters, n);
  if (blockIdx.x * BLOCK_ROWS >= stale.count) return;
  if (ARE_ROWS_RESIDENT) depth = RESIDENT_SLICES * SLICE_COLUMNS;
  const int lane = threadIdx.x % WARP, quad_lane = lane % QUAD;
  const int tile_count = (k + TILE_SIZE - 1) / TILE_SIZE, slice_count = depth / SLICE_COLUMNS;
  const int stride = gridDim.x * BLOCK_ROWS;
  const unsigned zero = n >> 31;
  CenterPipeline pipeline(packed_centers, tile_count * (slice_count / STAGE_SLICES));
  i64 recheck_count = 0;  // Candidates beyond one per row.

  for (int start = blockIdx.x * BLOCK_ROWS; start < stale.count; start += stride) {
    // This thread's rows are at every eighth position from here.
    const int first_position = start + threadIdx.x / WARP * WARP_ROWS + lane / QUAD;
    const half* rows[ROWS_PER_THREAD];
    float row_norms[ROWS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      const i64 row = stale.get_row(first_position + 8 * i);
      rows[i] = packed_rows + row * depth + 8 * quad_lane;
      row_norms[i] = row_stats[2 * row];
    }
    Fragments fragments[ARE_ROWS_RESIDENT ? RESIDENT_SLICES : 2];
#pragma unroll
    for (int slice = 0; slice < STAGE_SLICES; ++slice)
      load_fragments(fragments[slice], rows, slice, zero);
    // Lane i of a quad prefetches for its row i, and later computes that row's bounds.
    const int own_position = first_position + 8 * (quad_lane % ROWS_PER_THREAD);
    if (ARE_ROWS_RESIDENT && quad_lane < ROWS_PER_THREAD) {
      const i64 next_row = stale.get_row(own_position + stride);
#pragma unroll
      for (int slice = 0; slice < RESIDENT_SLICES; ++slice)
        prefetch_line(packed_rows + next_row * depth + slice * SLICE_COLUMNS);
    }

    MinimaTracker trackers[ROWS_PER_THREAD];
    for (int tile = 0; tile < tile_count; ++tile) {
      Scores scores;
#pragma unroll
      for (int j = 0; j < TILE_SIZE / 16; ++j) {
        const int offset = j / 2 * SUBTILE_SIZE + quad_lane * SLOT_COUNT + j % 2 * 4;
        const Pack<float, 4> center_norms = load_pack<4>(norms + tile * TILE_SIZE + offset);
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; ++i)
#pragma unroll
          for (int s = 0; s < 4; ++s)
            scores[i / 2][2 * j + s / 2][i % 2 * 2 + s % 2] = center_norms.at[s] + row_norms[i];
      }
      if constexpr (ARE_ROWS_RESIDENT) {
        pipeline.multiply_stage(scores, fragments);
      } else {  // depth is a multiple of two slices, which alternate between two sets of registers.
#pragma unroll 1
        for (int slice = 0; slice < slice_count; slice += 2) {
          load_fragments(fragments[ARE_ROWS_RESIDENT ? 0 : 1], rows, slice + 1, zero);
          pipeline.multiply_stage(scores, fragments);
          load_fragments(fragments[0], rows, slice + 2 < slice_count ? slice + 2 : 0, zero);
          pipeline.multiply_stage(scores, fragments + 1);
        }
      }
#pragma unroll
      for (int pair = 0; pair < TILE_SIZE / 64; ++pair) {
        const int subtile = tile * (TILE_SIZE / SUBTILE_SIZE) + 2 * pair;
        const int indices[2] = {subtile >> index_shift, (subtile + 1) >> index_shift};
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; ++i)
          trackers[i].insert_subtiles(scores[i / 2] + 8 * pair, i % 2, indices, index_mask);
      }
    }

    int best = 0, second = 0;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      int row_best, row_second;
      trackers[i].find_top_two(index_mask, row_best, row_second);
      if (quad_lane % ROWS_PER_THREAD == i) best = row_best, second = row_second;
    }
    const i64 row = stale.get_row(own_position);
    const FilterBounds bounds(load_pack<2>(row_stats + 2 * row), depth,
                              get_status(status).scaled_error, underflow_error);
    const float upper = bounds.get_upper(best);
    if (slacks && quad_lane < ROWS_PER_THREAD && own_position < stale.count)
      slacks[row] = (bounds.get_lower(second) - upper) * ROUND_DOWN_FACTOR;
    const int key_limit = bounds.get_key_limit(upper);
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      const int row_key_limit = __shfl_sync(ALL_LANES, key_limit, i, QUAD);
      const CandidateWord word{trackers[i].select_candidates(row_key_limit, index_mask),
                               index_shift};
      const int position = first_position + 8 * i;
      if (position >= stale.count) continue;
      candidates[static_cast<i64>(position) * QUAD + quad_lane] = word.bits;
      recheck_count += word.get_candidate_count(k) - (quad_lane == 0 ? 1 : 0);
    }
  }
  copy_async_wait<0>();
  recheck_count = warp_sum(recheck_count);
  if (lane == 0 && recheck_count) atomicAdd(counters + RECHECK_COUNT, u64(recheck_count));
}
