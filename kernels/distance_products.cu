// Squared distances between wide float32 rows as |x|² + |y|² - 2 x.y, on tensor cores.
//
// Both sides are taken about the mean of a sample of the points, scaled by a power of two for each
// row, and split into float16 parts: x = high + low, to within 2^-22 |x|. The product is
// high.high + (high.low + low.high), which omits at most 2^-22 |x| |y|. Tensor cores truncate, so
// each step of 16 columns starts from zero, and the steps are added with rounding. The result is as
// accurate as a float32 dot product, and its bits do not change when x and y are swapped.
//
// A pair whose result is below MIN_RATIO (|x|² + |y|²) would lose over four bits to cancellation.
// It is measured by direct differences, as is every pair of a row whose length is out of range.
//
// Operands are stored in the order of mma fragments, and need no shared memory. Bound by mma.sync
// and L2 bandwidth from about 128 columns, and by the square roots and stores below that.
#include "distance_pairs.cuh"

static_assert(sizeof(REAL) == sizeof(float), "Two float16 parts hold only float32's precision.");
constexpr int STEP = 16;
constexpr int FRAGMENT_WORDS = 4 * WARP;        // 16 x 16 halves.
constexpr int STEP_WORDS = 4 * FRAGMENT_WORDS;  // High and low parts of 32 rows.
constexpr int WARP_BLOCKS = 4;                  // A warp takes 32 rows and 4 x 16 points.
constexpr float MIN_RATIO = 1.0f / 16;
// With more close pairs than this in a quadrant, measuring all of its pairs at once is faster.
constexpr int MAX_SINGLE_PAIRS = 96;
using Fragment = Pack<unsigned, 4>;

__device__ __forceinline__ int count_steps(int d) { return (d + STEP - 1) / STEP; }

// A thread averages one column over a sample of the points. `origin` is padded to whole steps.
extern "C" __global__ void __launch_bounds__(WARP)
    choose_origin(const float* __restrict__ points, i64 point_count, int d,
                  float* __restrict__ origin) {
  constexpr int SAMPLES = 64;
  const int column = global_thread();
  if (column >= count_steps(d) * STEP) return;
  float mean = 0;
#pragma unroll 16
  for (int sample = 0; sample < SAMPLES; ++sample)
    mean += points[point_count * sample / SAMPLES * d + min(column, d - 1)] / SAMPLES;
  origin[column] = column < d ? mean : 0;
}

__device__ __forceinline__ unsigned join_halves(half low, half high) {
  return low.bits | static_cast<unsigned>(high.bits) << 16;
}

// A block splits one tile, as the left or the right operand of mma. For each 32 rows and step,
// `operand` has two fragments of high parts and two of low parts. Lane 4 g + t holds columns 4 t to
// 4 t + 3, of rows chosen so that a thread's products are 4 x 4 blocks of the matrix.
// `row_summaries` has each row's squared length, or NaN, and the inverse of its scale.
extern "C" __global__ void __launch_bounds__(PAIR_SIDE)
    split_rows(const float* __restrict__ source, i64 source_count, int d,
               const i64* __restrict__ source_tile_starts, const float* __restrict__ origin,
               bool is_left, unsigned* __restrict__ operand, float* __restrict__ row_summaries) {
  const Span span = get_tile_span(source_tile_starts, blockIdx.x, source_count);
  const int lane = threadIdx.x % WARP, g = lane / 4, step_count = count_steps(d);
  unsigned* fragments = operand + global_thread() / WARP * step_count * STEP_WORDS + lane * 4;
  auto get_row = [&](int i) {
    const int right_row = i / 2 * 16 + g / 2 * 4 + i % 2 * 2 + g % 2;
    return static_cast<int>(threadIdx.x) - lane + (is_left ? 4 * g + i : right_row);
  };
  auto load_centered = [&](int i, int step) {
    const i64 row = span.start + min(get_row(i), span.count - 1);
    const int column = step * STEP + lane % 4 * 4;
    Pack<float, 4> values = load_columns<4>(source + row * d, column, d);
    const Pack<float, 4> center = load_pack<4>(origin + column);
#pragma unroll
    for (int v = 0; v < 4; ++v) values.at[v] -= center.at[v];
    return values;
  };

  float squared_lengths[4] = {}, scales[4];
  for (int step = 0; step < step_count; ++step) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pack<float, 4> values = load_centered(i, step);
      float sum = 0;
#pragma unroll
      for (int v = 0; v < 4; ++v) sum = fma(values.at[v], values.at[v], sum);
      squared_lengths[i] += sum;
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float squared_length = warp_sum<4>(squared_lengths[i]);
    const bool is_usable = squared_length > 0x1p-80f && squared_length < 0x1p90f;
    // The scaled length is from 2^13 to 2^14. `exponent` has float32's bias of 127.
    const int exponent = is_usable ? (__float_as_int(squared_length) / (1 << 23) + 127) / 2 : 127;
    scales[i] = __int_as_float((2 * 127 + 13 - exponent) << 23);
    const bool is_valid = is_usable && get_row(i) < span.count;
    const Pack<float, 2> summary = {
        {is_valid ? squared_length : __int_as_float(0x7fc00000), 1 / scales[i]}};
    if (lane % 4 == 0)
      store_pack(row_summaries + 2 * (static_cast<i64>(blockIdx.x) * PAIR_SIDE + get_row(i)),
                 summary);
  }
  for (int step = 0; step < step_count; ++step) {
#pragma unroll
    for (int fragment = 0; fragment < 2; ++fragment) {
      unsigned words[2][4];  // High and low parts, by row and then by pair of columns.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pack<float, 4> values = load_centered(2 * fragment + i, step);
        half parts[2][4];
#pragma unroll
        for (int v = 0; v < 4; ++v) {
          const float scaled = values.at[v] * scales[2 * fragment + i];
          parts[0][v] = float_to_half(scaled);
          parts[1][v] = float_to_half(scaled - half_to_float(parts[0][v]));
        }
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const half* pair = parts[index / 2] + index % 2 * 2;
          words[index / 2][2 * i + index % 2] = join_halves(pair[0], pair[1]);
        }
      }
#pragma unroll
      for (int part = 0; part < 2; ++part) {
        const unsigned (&w)[4] = words[part];
        const Fragment ordered = {{w[0], is_left ? w[2] : w[1], is_left ? w[1] : w[2], w[3]}};
        store_pack(fragments + step * STEP_WORDS + (2 * part + fragment) * FRAGMENT_WORDS, ordered);
      }
    }
  }
}

// A thread's distances in a tile pair: four rows, by four points in each of WARP_BLOCKS blocks.
struct ProductTile {
  float values[4][4 * WARP_BLOCKS];

  static __device__ __forceinline__ int get_row(int i) {
    return threadIdx.x / (2 * WARP) * WARP + threadIdx.x % WARP / 4 * 4 + i;
  }
  static __device__ __forceinline__ int get_point(int j) {
    return threadIdx.x / WARP % 2 * TILE_SIDE + j / 4 * STEP + threadIdx.x % 4 * 4 + j % 4;
  }
  // The inverse: which thread holds a pair, and which bit of its mask stands for it.
  static __device__ __forceinline__ int get_owner(int row, int point) {
    return (row / WARP * 2 + point / TILE_SIDE) * WARP + row % WARP / 4 * 4 + point % STEP / 4;
  }
  static __device__ __forceinline__ int get_bit(int row, int point) {
    return row % 4 * 4 * WARP_BLOCKS + point % TILE_SIDE / STEP * 4 + point % 4;
  }

  // The pointers are those of the tiles' operands.
  __device__ __forceinline__ void multiply(const unsigned* left, const unsigned* right,
                                           int step_count) {
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int group_words = step_count * STEP_WORDS;
    left += warp / 2 * group_words + lane * 4;
    right += warp % 2 * 2 * group_words + lane * 4;
#pragma unroll
    for (int index = 0; index < 16 * WARP_BLOCKS; ++index) values[index % 4][index / 4] = 0;
#pragma unroll 2
    for (int step = 0; step < step_count; ++step, left += STEP_WORDS, right += STEP_WORDS) {
      Fragment rows[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) rows[i] = load_pack<4>(left + i * FRAGMENT_WORDS);
#pragma unroll
      for (int block = 0; block < WARP_BLOCKS; ++block) {
        const unsigned* words = right + block / 2 * group_words + block % 2 * FRAGMENT_WORDS;
        const Fragment high = load_pack<4>(words), low = load_pack<4>(words + 2 * FRAGMENT_WORDS);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const int i = index % 2, j = index / 2 * 2;
          float sums[4] = {}, other_sums[4] = {};
          multiply_16x8x16(sums, rows[i].at, low.at[j], low.at[j + 1]);
          multiply_16x8x16(other_sums, rows[2 + i].at, high.at[j], high.at[j + 1]);
#pragma unroll
          for (int v = 0; v < 4; ++v) sums[v] += other_sums[v];
          multiply_16x8x16(sums, rows[i].at, high.at[j], high.at[j + 1]);
#pragma unroll
          for (int v = 0; v < 4; ++v) values[2 * i + v / 2][4 * block + j + v % 2] += sums[v];
        }
      }
    }
  }

  // Turns the products into distances. Returns the mask of the pairs that need direct differences
  // or do not exist, whose distances are 0 for now.
  __device__ __forceinline__ u64 finish(const float* row_summaries, const float* point_summaries,
                                        int metric) {
    unsigned masks[2] = {};
    const Pack<float, 8> rows = load_pack<8>(row_summaries + 2 * get_row(0));
#pragma unroll
    for (int j = 0; j < 4 * WARP_BLOCKS; ++j) {
      const Pack<float, 2> point = load_pack<2>(point_summaries + 2 * get_point(j));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float lengths = rows.at[2 * i] + point.at[0];
        const float squared = fma(values[i][j] * point.at[1], -2 * rows.at[2 * i + 1], lengths);
        const bool is_accurate = squared >= MIN_RATIO * lengths;
        const float distance = finish_distance(squared, metric);
        values[i][j] = is_accurate ? distance : 0;
        masks[i / 2] |= is_accurate ? 0 : 1u << (i % 2 * 4 * WARP_BLOCKS + j);
      }
    }
    return static_cast<u64>(masks[1]) << 32 | masks[0];
  }

  __device__ __forceinline__ void emit(const TilePair<float>& pair,
                                       const MatrixOutput<float>& output) const {
    const i64 pitch = output.pitch;
    const int row_count = pair.row_count - get_row(0),
              point_count = pair.point_count - get_point(0);
    const bool is_whole =
        pair.row_count == PAIR_SIDE && pair.point_count == PAIR_SIDE && pitch % 4 == 0;
    float* entries = output.entries + get_row(0) * pitch + get_point(0);
    if (is_whole)
      store_values<true, false>(entries, pitch, row_count, point_count);
    else
      store_values<false, false>(entries, pitch, row_count, point_count);
    if (!output.mirrored_entries) return;
    entries = output.mirrored_entries + get_point(0) * pitch + get_row(0);
    if (is_whole)
      store_values<true, true>(entries, pitch, row_count, point_count);
    else
      store_values<false, true>(entries, pitch, row_count, point_count);
  }

  // `entries` is the thread's first entry, and the counts start there. Four adjacent entries go as
  // one store if the tile pair IS_WHOLE and aligned.
  template <bool IS_WHOLE, bool IS_MIRRORED>
  __device__ __forceinline__ void store_values(float* entries, i64 pitch, int row_count,
                                               int point_count) const {
#pragma unroll
    for (int index = 0; index < 4 * WARP_BLOCKS; ++index) {
      const int block = index / 4, line = index % 4;
      float* target =
          entries + (IS_MIRRORED ? (block * STEP + line) * pitch : line * pitch + block * STEP);
      Pack<float, 4> run;
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        const int i = IS_MIRRORED ? v : line, j = IS_MIRRORED ? line : v;
        run.at[v] = values[i][4 * block + j];
        if (!IS_WHOLE && (i < row_count) & (block * STEP + j < point_count)) target[v] = run.at[v];
      }
      if (IS_WHOLE) store_pack(target, run);
    }
  }

  // Each point has 32 partial sums, which pairs of lanes reduce to 16, and each row has 8.
  __device__ __forceinline__ void emit(const TilePair<float>&, SumOutput<float>& output) const {
    constexpr int PITCH = PAIR_SIDE + 4, POINT_PARTS = 16, ROW_PARTS = 8;
    static_assert((POINT_PARTS + ROW_PARTS) * PITCH <= 2 * TILE_LANES * SumOutput<float>::PITCH);
    float* partials = reinterpret_cast<float*>(output.buffer);
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const bool is_upper = lane >= WARP / 2;
    Pack<float, 4> row_sums = {};
#pragma unroll
    for (int index = 0; index < 16 * WARP_BLOCKS; ++index)
      row_sums.at[index % 4] += values[index % 4][index / 4];
    auto sum_rows = [&](int j) {
      return (values[0][j] + values[1][j]) + (values[2][j] + values[3][j]);
    };
    __syncthreads();
    store_pack(partials + (POINT_PARTS + warp % 2 * 4 + lane % 4) * PITCH + get_row(0), row_sums);
#pragma unroll
    for (int j = 0; j < 4 * WARP_BLOCKS; j += 8) {
      Pack<float, 4> point_sums;
#pragma unroll
      for (int v = 0; v < 4; ++v) {
        const float lower = sum_rows(j + v), upper = sum_rows(j + 4 + v);
        point_sums.at[v] = (is_upper ? upper : lower) +
                           __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, WARP / 2);
      }
      const int part = warp / 2 * 4 + lane / 4 % 4;
      store_pack(partials + part * PITCH + get_point(is_upper ? j + 4 : j), point_sums);
    }
    __syncthreads();
    const bool owns_row = threadIdx.x >= PAIR_SIDE;
    const float* terms = partials + (owns_row ? POINT_PARTS * PITCH : 0) + threadIdx.x % PAIR_SIDE;
    float sum = 0;
#pragma unroll
    for (int part = 0; part < POINT_PARTS; ++part)
      if (!owns_row || part < ROW_PARTS) sum += terms[part * PITCH];
    output.total += sum;
  }
};

struct MeasureByProducts {
  const unsigned *row_operand, *point_operand;
  const float *row_summaries, *point_summaries;

  template <class Output>
  __device__ __forceinline__ void operator()(const TilePair<float>& pair, i64 row_tile,
                                             i64 point_tile, Output& output) const {
    __shared__ u64 close_masks[TILE_THREADS];
    const int step_count = count_steps(pair.d);
    const i64 tile_words = PAIR_SIDE / WARP * step_count * STEP_WORDS;
    ProductTile tile;
    tile.multiply(row_operand + row_tile * tile_words, point_operand + point_tile * tile_words,
                  step_count);
    const u64 close_mask = tile.finish(row_summaries + 2 * PAIR_SIDE * row_tile,
                                       point_summaries + 2 * PAIR_SIDE * point_tile, pair.metric);
    tile.emit(pair, output);
    if (block_sum(__popcll(close_mask)) == 0) return;
    close_masks[threadIdx.x] = close_mask;
    __syncthreads();
    visit_quadrants(pair, [&](Quadrant quadrant, unsigned valid_mask) {
      unsigned mask = 0;
#pragma unroll 4
      for (int index = 0; index < THREAD_PAIRS; ++index) {
        const int row = quadrant.get_row(index), point = quadrant.get_point(index);
        const u64 owner_mask = close_masks[ProductTile::get_owner(row, point)];
        mask |= unsigned(owner_mask >> ProductTile::get_bit(row, point) & 1) << index;
      }
      mask &= valid_mask;
      measure_quadrant(pair, quadrant, mask, block_sum(__popc(mask)) > MAX_SINGLE_PAIRS, output);
    });
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 1)
    fill_matrix_by_products(const float* __restrict__ x, i64 row_count,
                            const float* __restrict__ points, i64 point_count, int d, int metric,
                            bool is_symmetric, i64 first_block,
                            const unsigned* __restrict__ left_operand,
                            const unsigned* __restrict__ right_operand,
                            const float* __restrict__ left_summaries,
                            const float* __restrict__ right_summaries, float* __restrict__ matrix) {
  const MeasureByProducts measure = {left_operand, right_operand, left_summaries, right_summaries};
  fill_matrix_block<float>({x, row_count, points, point_count, d, metric, is_symmetric},
                           first_block + blockIdx.x, matrix, measure);
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, 1) sum_pieces_by_products(
    const float* __restrict__ x, i64 row_count, const float* __restrict__ points, i64 point_count,
    int d, int metric, bool is_symmetric, i64 first_block,
    const unsigned* __restrict__ left_operand, const unsigned* __restrict__ right_operand,
    const float* __restrict__ left_summaries, const float* __restrict__ right_summaries,
    const i64* __restrict__ tile_starts, const i64* __restrict__ piece_starts, int piece_count,
    double* __restrict__ piece_sums) {
  const MeasureByProducts measure = {left_operand, right_operand, left_summaries, right_summaries};
  add_piece_block<float>({x, row_count, points, point_count, d, metric, is_symmetric},
                         first_block + blockIdx.x, tile_starts, piece_starts, piece_count,
                         piece_sums, measure);
}
