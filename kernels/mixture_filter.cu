// Rules out (row, component) pairs whose density is below the cutoff, by float16 products on tensor
// cores. A product is never an answer: mixture.cu scores the pairs that remain.
//
// Rows and means are taken about one origin and scaled by column: z = S (x - o), m = S (mean - o).
// With W the whitener for z, each model gives a row vector a and a component operand B:
//
//   full      a = z         B = W, a triangle       score = log_scale - |B a - W m|² / 2
//   diagonal  a = [z, z²]   B = [W² m, -W² / 2]     score = B a + log_scale - |W m|² / 2
//
// Let â and B̂ be the float16 operands, and let the tensor cores err by at most g |B̂| |â| in each
// sum, in absolute values, where g = depth 2^-22. With N >= ‖|B|‖ and D >= ‖|B - B̂|‖,
//
//   ‖B a - computed‖ <= N ‖a - â‖ + E ‖â‖,  where E = D + g (N + D),
//                    <= hypot(‖a - â‖, K ‖â‖) hypot(N, E / K) = row_error * component_error
//
// by Cauchy-Schwarz, for any K > 0. K = 2^-12 is the usual relative rounding error, so little is
// lost. The norms are measured, which covers subnormal values. A matrix's spectral norm is at most
// the lesser of its Frobenius norm and sqrt(‖.‖_1 ‖.‖_inf). The code uses over 2 g, and the surplus
// covers the float32 arithmetic on the products, at most (depth + 16) 2^-24 of their size.
//
// That gives each score an interval. A pair is ruled out if its upper bound, less its cutoff, is
// below another component's lower bound. An overflow makes an error infinite, and so a bound
// infinite or NaN: such a pair is never ruled out, and rules nothing out.
//
// Operands are stored in the order of mma fragments, so a warp loads them from global memory with
// coalesced 16-byte loads and needs no shared memory. Bound by L1 bandwidth and mma.sync alike.
#include "block_reductions.cuh"
#include "row_lists.cuh"
#include "row_vectors.cuh"

using Real = REAL;
constexpr int THREADS = 128, PREPARE_THREADS = 256;
constexpr int STEP = 16;  // The depth of one product, and the outputs in one block of an operand.
constexpr int TILE_BLOCKS = 4, TILE_OUTPUTS = TILE_BLOCKS * STEP;
constexpr int BLOCK_HALVES = STEP * STEP;
constexpr float BALANCE = 0x1p-12f;      // K above.
constexpr float ROUND_UP = 1 + 0x1p-8f;  // Covers float32 sums of up to 2^16 squares.
constexpr double MAX_OPERAND = 0x1p14;

// What the filter needs of a component besides its operand, which was divided by `scale`. The
// constants are the score's constant term plus and minus its error, the upper one less the cutoff.
struct alignas(16) Summary {
  float scale, error, upper_constant, lower_constant;
};

__device__ __forceinline__ int count_steps(int d) { return (d + STEP - 1) / STEP; }

// Sets the origin to the mean of a sample of rows, and each column's scale to the inverse of its
// mean absolute deviation, or of the narrowest component's width if that is larger. Any choice
// gives valid bounds. A block takes 32 columns; both outputs are padded to whole steps.
extern "C" __global__ void __launch_bounds__(PREPARE_THREADS)
    choose_frame(const Real* __restrict__ x, i64 row_count, int d, int k, int parameter_pitch,
                 bool is_full, bool is_tied, const Real* __restrict__ whiteners,
                 Real* __restrict__ origin, Real* __restrict__ column_scales) {
  constexpr int WARPS = PREPARE_THREADS / WARP, SAMPLES = 16, MAX_COMPONENTS = 64;
  __shared__ double partials[3][WARPS][WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int output = blockIdx.x * WARP + lane, column = min(output, d - 1);
  const double pivot = x[column];
  double values[SAMPLES], sum = 0, max_whitener = 0;
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) {
    const i64 row = row_count * (warp * SAMPLES + i) / (WARPS * SAMPLES);
    values[i] = x[row * d + column] - pivot;
    sum += values[i];
  }
  const i64 pitch = parameter_pitch;
  for (int c = warp; c < (is_tied ? 1 : min(k, MAX_COMPONENTS)); c += WARPS) {
    const i64 line = c * pitch + column;
    max_whitener = max(max_whitener, double(whiteners[is_full ? line * pitch + column : line]));
  }
  partials[0][warp][lane] = sum;
  partials[1][warp][lane] = max_whitener;
  __syncthreads();
  double mean = 0, deviation = 0;
  for (int other = 0; other < WARPS; ++other) {
    mean += partials[0][other][lane] / (WARPS * SAMPLES);
    max_whitener = max(max_whitener, partials[1][other][lane]);
  }
#pragma unroll
  for (int i = 0; i < SAMPLES; ++i) deviation += fabs(values[i] - mean) / (WARPS * SAMPLES);
  partials[2][warp][lane] = deviation;
  __syncthreads();
  if (warp > 0 || output >= count_steps(d) * STEP) return;
  for (int other = 1; other < WARPS; ++other) deviation += partials[2][other][lane];
  const double max_scale = sizeof(Real) == sizeof(float) ? 0x1p100 : 0x1p900;
  const double scale = min(1 / deviation, max_whitener);
  origin[output] = output < d ? pivot + mean : 0;
  column_scales[output] = min(max(scale, 1 / max_scale), max_scale);
}

// A warp rounds 32 rows. `row_operands` is (tiles, steps, 2, 32) fragments of 16 bytes, in which
// lane 4 g + t holds columns 4 t to 4 t + 3 of a step, for rows 4 g to 4 g + 3.
extern "C" __global__ void __launch_bounds__(THREADS)
    round_rows(const Real* __restrict__ x, int row_count, int d, bool is_full,
               const Real* __restrict__ origin, const Real* __restrict__ column_scales,
               half* __restrict__ row_operands, float* __restrict__ row_errors) {
  const int lane = threadIdx.x % WARP, first_row = global_thread() - lane % 4;
  if (global_thread() - lane >= row_count) return;
  const int step_count = count_steps(d), power_count = is_full ? 1 : 2;
  half* tile = row_operands + (global_thread() - lane) * power_count * step_count * STEP;
  int rows[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) rows[i] = min(first_row + i, row_count - 1);
  float squared_lengths[4] = {}, squared_errors[4] = {};
  for (int step = 0; step < step_count; ++step) {
    const int column = step * STEP + lane % 4 * 4;
    const auto center = load_pack<4>(origin + column), scale = load_pack<4>(column_scales + column);
    float features[4][4];
    Pack<Real, 4> values[4];
    gather_columns(x, rows, column, d, values);
#pragma unroll
    for (int index = 0; index < 16; ++index) {
      const int i = index / 4, v = index % 4;
      features[i][v] = (values[i].at[v] - center.at[v]) * scale.at[v];
    }
    for (int power = 0; power < power_count; ++power) {
      Pack<half, 8> fragments[2];
#pragma unroll
      for (int index = 0; index < 16; ++index) {
        const int i = index / 4, v = index % 4;
        const half bits = float_to_half(features[i][v]);
        const float rounded = half_to_float(bits), error = features[i][v] - rounded;
        fragments[i / 2].at[v / 2 * 4 + i % 2 * 2 + v % 2] = bits;
        squared_lengths[i] = fma(rounded, rounded, squared_lengths[i]);
        squared_errors[i] = fma(error, error, squared_errors[i]);
        features[i][v] *= features[i][v];
      }
      half* target = tile + (power * step_count + step) * 2 * BLOCK_HALVES + lane * 8;
      store_pack(target, fragments[0]);
      store_pack(target + BLOCK_HALVES, fragments[1]);
    }
  }
  float row_error = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float length = sqrtf(warp_sum<4>(squared_lengths[i]));
    // A feature is within 7 float32 roundoffs of its value, or it or its error's square
    // underflowed. A flushed subnormal x - o, times a scale of at most 2^100, is below 2^-26 in
    // each column.
    const float error = sqrtf(warp_sum<4>(squared_errors[i])) + 0x1p-21f * length + 0x1p-18f;
    const float balanced = BALANCE * length;
    if (lane % 4 == i) row_error = ROUND_UP * sqrtf(fma(error, error, balanced * balanced));
  }
  row_errors[global_thread()] = row_error;
}

// An operand's entry, divided by the operand's scale, with its float16 form.
struct RoundedEntry {
  half bits;
  double magnitude, error;

  __device__ __forceinline__ explicit RoundedEntry(double value) {
    bits = convert<half>(value);
    magnitude = fabs(value);
    error = fabs(value - convert<double>(bits));
  }
};

// Where a block of an operand keeps the entry of an output and a column, both modulo STEP.
__device__ __forceinline__ int locate_in_block(int output, int column) {
  const int lane = output % 8 * 4 + column % STEP / 4;
  return lane * 8 + output % STEP / 8 * 4 + column % 4;
}

// Returns the index of block (line, step) in a triangle's operand, which has the order of
// `filter_triangles`: tiles of TILE_BLOCKS lines from the bottom up, each by step and then by line.
__device__ __forceinline__ int locate_triangle_block(int line, int step, int step_count) {
  auto count_blocks = [](int line_count) { return line_count * (line_count + 1) / 2; };
  const int last_line = line + (step_count - 1 - line) % TILE_BLOCKS,
            later_steps = last_line - step;
  const int tile_end = count_blocks(step_count) - count_blocks(max(last_line + 1 - TILE_BLOCKS, 0));
  const int later_blocks =
      count_blocks(later_steps) - count_blocks(max(later_steps - TILE_BLOCKS, 0));
  return tile_end - later_blocks - 1 - (last_line - line);
}

__device__ __forceinline__ double get_accumulation_factor(int depth) {
  return (depth + 16) * 0x1p-21;
}

// The relative error of a float64 sum of `depth` products, with a few more operations on each.
__device__ __forceinline__ double get_float64_factor(int depth) { return (depth + 16) * 0x1p-51; }

// `norm` and `rounding_norm` are N and D for the operand divided by `scale`. `is_in_range` promises
// that no other term overflows float32.
__device__ __forceinline__ Summary summarize_component(double scale, double norm,
                                                       double rounding_norm, int depth,
                                                       double constant, double constant_error,
                                                       double log_cutoff, bool is_in_range) {
  const double loss = rounding_norm + get_accumulation_factor(depth) * (norm + rounding_norm);
  const double balanced = loss / BALANCE;
  double error = ROUND_UP * scale * sqrt(norm * norm + balanced * balanced);
  if (!(is_in_range && scale < 0x1p60 && fabs(constant) < 0x1p100))
    error = Limits<double>::infinity();
  // The absolute term covers a scale, an error or a product that underflows float32.
  const double margin = constant_error + 0x1p-20 * (fabs(constant) - log_cutoff) + 0x1p-10;
  return {float(scale), max(float(error), Limits<float>::tiny),
          float(constant + margin - log_cutoff), float(constant - margin)};
}

// A block rounds one whitener.
// `biases` is (k, padded d) and holds -W m; `bias_errors` bounds the error in a whitened length
// that does not depend on the row.
extern "C" __global__ void __launch_bounds__(PREPARE_THREADS, 2)
    round_triangles(int d, int parameter_pitch, bool is_tied, const Real* __restrict__ log_scales,
                    const Real* __restrict__ log_cutoffs, const Real* __restrict__ means,
                    const Real* __restrict__ whiteners, const Real* __restrict__ origin,
                    const Real* __restrict__ column_scales, half* __restrict__ component_operands,
                    float* __restrict__ biases, float* __restrict__ bias_errors,
                    float* __restrict__ summaries) {
  constexpr int WARPS = PREPARE_THREADS / WARP;
  const i64 component = blockIdx.x, pitch = parameter_pitch;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int step_count = count_steps(d), depth = step_count * STEP;
  const Real* whitener = whiteners + (is_tied ? 0 : component * pitch * pitch);
  half* operand = component_operands + component * step_count * (step_count + 1) / 2 * BLOCK_HALVES;

  double max_entry = 0;
  for (int column = lane; column < d; column += WARP) {
    Real column_max = 0;
#pragma unroll 4
    for (int line = column - lane + warp; line < d; line += WARPS)
      column_max = max(column_max, fabs(whitener[line * pitch + column]));
    max_entry = max(max_entry, column_max / double(column_scales[column]));
  }
  const double scale =
      max(block_maximum<PREPARE_THREADS>(max_entry) / MAX_OPERAND, Limits<double>::tiny);
  const double inverse_scale = 1 / scale;

  // Index 0 is for the entries' magnitudes, and 1 for their rounding errors.
  double squares[2] = {}, max_line_sums[2] = {}, max_column_sums[2] = {};
  for (int column = threadIdx.x; column < d; column += PREPARE_THREADS) {
    const double factor = inverse_scale / column_scales[column];
    double sums[2] = {};
#pragma unroll 4
    for (int line = column - lane; line < d; ++line) {
      const RoundedEntry entry(whitener[line * pitch + column] * factor);
      sums[0] += entry.magnitude;
      sums[1] += entry.error;
    }
    for (int i = 0; i < 2; ++i) max_column_sums[i] = max(max_column_sums[i], sums[i]);
  }
  double squared_bias = 0, squared_bias_magnitude = 0;
  for (int line = warp; line < depth; line += WARPS) {
    const int block_line = line / STEP;
    double sums[2] = {}, bias = 0, bias_magnitude = 0;
    for (int column = lane; column < (block_line + 1) * STEP; column += WARP) {
      const bool is_stored = line < d && column <= line;
      const double value = is_stored ? whitener[line * pitch + column] : 0;
      const RoundedEntry entry(value * (inverse_scale / column_scales[column]));
      const i64 block = locate_triangle_block(block_line, column / STEP, step_count);
      operand[block * BLOCK_HALVES + locate_in_block(line, column)] = entry.bits;
      if (!is_stored) continue;
      const double term = value * (double(means[component * pitch + column]) - origin[column]);
      bias -= term * inverse_scale;
      bias_magnitude += fabs(term) * inverse_scale;
      sums[0] += entry.magnitude;
      sums[1] += entry.error;
      squares[0] += entry.magnitude * entry.magnitude;
      squares[1] += entry.error * entry.error;
    }
    for (int i = 0; i < 2; ++i) max_line_sums[i] = max(max_line_sums[i], warp_sum(sums[i]));
    bias = warp_sum(bias);
    bias_magnitude = warp_sum(bias_magnitude);
    if (lane > 0) continue;
    biases[component * depth + line] = bias;
    squared_bias += bias * bias;
    squared_bias_magnitude += bias_magnitude * bias_magnitude;
  }
  double norms[2];
  for (int i = 0; i < 2; ++i) {
    const double line_norm = block_maximum<PREPARE_THREADS>(max_line_sums[i]);
    const double column_norm = block_maximum<PREPARE_THREADS>(max_column_sums[i]);
    norms[i] = sqrt(min(block_sum(squares[i]), line_norm * column_norm));
  }
  const double bias_length = sqrt(block_sum(squared_bias));
  const double bias_magnitude = sqrt(block_sum(squared_bias_magnitude));
  if (threadIdx.x > 0) return;
  bias_errors[component] = scale * (get_accumulation_factor(depth) * bias_length +
                                    get_float64_factor(depth) * bias_magnitude);
  reinterpret_cast<Summary*>(summaries)[component] =
      summarize_component(scale, norms[0], norms[1], depth, log_scales[component], 0,
                          log_cutoffs[component], bias_magnitude < 0x1p50);
}

// A block rounds the vector of one diagonal component; blocks from k on write padding. The
// operands are (tiles, steps, TILE_BLOCKS) blocks.
extern "C" __global__ void __launch_bounds__(PREPARE_THREADS, 2)
    round_vectors(int d, int k, int parameter_pitch, const Real* __restrict__ log_scales,
                  const Real* __restrict__ log_cutoffs, const Real* __restrict__ means,
                  const Real* __restrict__ whiteners, const Real* __restrict__ origin,
                  const Real* __restrict__ column_scales, half* __restrict__ component_operands,
                  float* __restrict__ summaries) {
  const i64 component = blockIdx.x, pitch = parameter_pitch;
  const int padded_d = count_steps(d) * STEP, depth = 2 * padded_d;
  half* operand = component_operands + component / TILE_OUTPUTS * TILE_OUTPUTS * depth +
                  component % TILE_OUTPUTS / STEP * BLOCK_HALVES;
  auto store_entry = [&](int index, half bits) {
    operand[index / STEP * TILE_BLOCKS * BLOCK_HALVES + locate_in_block(component, index)] = bits;
  };
  if (component >= k) {
    for (int index = threadIdx.x; index < depth; index += PREPARE_THREADS) store_entry(index, {0});
    const float lowest = -Limits<float>::infinity();
    if (threadIdx.x == 0) reinterpret_cast<Summary*>(summaries)[component] = {0, 0, lowest, lowest};
    return;
  }
  auto center_mean = [&](int column) {
    return double(means[component * pitch + column]) - origin[column];
  };

  double squared_length = 0;  // Of W m.
  for (int column = threadIdx.x; column < d; column += PREPARE_THREADS) {
    const double whitened = whiteners[component * pitch + column] * center_mean(column);
    squared_length += whitened * whitened;
  }
  auto compute_entry = [&](int index) -> double {
    const int column = index % padded_d;
    if (column >= d) return 0;
    const double whitener = whiteners[component * pitch + column];
    const double scaled = whitener / column_scales[column];
    return index < padded_d ? scaled * (whitener * center_mean(column)) : -0.5 * scaled * scaled;
  };

  double max_entry = 0;
  for (int index = threadIdx.x; index < depth; index += PREPARE_THREADS)
    max_entry = max(max_entry, fabs(compute_entry(index)));
  const double scale =
      max(block_maximum<PREPARE_THREADS>(max_entry) / MAX_OPERAND, Limits<double>::tiny);
  double squared_norm = 0, squared_error = 0;
  for (int index = threadIdx.x; index < depth; index += PREPARE_THREADS) {
    const RoundedEntry entry(compute_entry(index) / scale);
    store_entry(index, entry.bits);
    squared_norm += entry.magnitude * entry.magnitude;
    squared_error += entry.error * entry.error;
  }
  const double norm = sqrt(block_sum(squared_norm)), rounding_norm = sqrt(block_sum(squared_error));
  squared_length = block_sum(squared_length);
  const double constant = log_scales[component] - 0.5 * squared_length;
  const double constant_error = get_float64_factor(depth) * squared_length;
  if (threadIdx.x > 0) return;
  reinterpret_cast<Summary*>(summaries)[component] = summarize_component(
      scale, norm, rounding_norm, depth, constant, constant_error, log_cutoffs[component], true);
}

// A warp's products for 32 rows and TILE_OUTPUTS outputs. Lane 4 g + t holds rows 4 g to 4 g + 3,
// and in each group of eight outputs, outputs 2 t and 2 t + 1.
struct ProductTile {
  float sums[2][2 * TILE_BLOCKS][4];

  __device__ __forceinline__ float& at(int row, int output_group, int parity) {
    return sums[row / 2][output_group][row % 2 * 2 + parity];
  }
  // One step, for blocks FIRST_BLOCK onward. Advances the pointers, which include the lane's
  // offset.
  template <int FIRST_BLOCK>
  __device__ __forceinline__ void multiply(const half*& rows, const half*& operand) {
    Pack<unsigned, 4> left[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) left[i] = load_fragment(rows, i);
#pragma unroll
    for (int block = FIRST_BLOCK; block < TILE_BLOCKS; ++block) {
      const Pack<unsigned, 4> right = load_fragment(operand, block - FIRST_BLOCK);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multiply_16x8x16(sums[i][2 * block], left[i].at, right.at[0], right.at[1]);
        multiply_16x8x16(sums[i][2 * block + 1], left[i].at, right.at[2], right.at[3]);
      }
    }
    rows += 2 * BLOCK_HALVES;
    operand += (TILE_BLOCKS - FIRST_BLOCK) * BLOCK_HALVES;
  }
  static __device__ __forceinline__ Pack<unsigned, 4> load_fragment(const half* first, int index) {
    return load_pack<4>(reinterpret_cast<const unsigned*>(first + index * BLOCK_HALVES));
  }
};

// The four lanes of a quad each hold a value for its four rows. Lane t gets row t's, combined.
template <class T, class Combine>
__device__ __forceinline__ T reduce_quad_rows(const T (&values)[4], Combine combine) {
  const bool is_upper = threadIdx.x & 2, is_odd = threadIdx.x & 1;
  T pair[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const T received = __shfl_xor_sync(ALL_LANES, is_upper ? values[i] : values[2 + i], 2);
    pair[i] = combine(is_upper ? values[2 + i] : values[i], received);
  }
  const T received = __shfl_xor_sync(ALL_LANES, is_odd ? pair[0] : pair[1], 1);
  return combine(is_odd ? pair[1] : pair[0], received);
}

// Both filters keep a pair unless the lower bounds so far rule it out. They write its upper bound
// to `scores`, its bit to `row_masks`, and each row's largest lower bound to `thresholds`.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    filter_triangles(int row_count, int d, int k, int batch_pitch,
                     const half* __restrict__ row_operands, const float* __restrict__ row_errors,
                     const half* __restrict__ component_operands, const float* __restrict__ biases,
                     const float* __restrict__ bias_errors, const float* __restrict__ summaries,
                     Real* __restrict__ scores, unsigned* __restrict__ row_masks,
                     float* __restrict__ thresholds) {
  const int row = global_thread(), lane = threadIdx.x % WARP, step_count = count_steps(d);
  if (row - lane >= row_count) return;
  const half* first_rows =
      row_operands + static_cast<i64>(row - lane) * step_count * STEP + lane * 8;
  const half* operand = component_operands + lane * 8;
  const float* bias = biases + lane % 4 * 2;
  const float row_error = row_errors[row];
  const i64 pitch = batch_pitch;
  float threshold = -Limits<float>::infinity();
  unsigned mask = 0;
  for (int component = 0; component < k; ++component) {
    float squares[4] = {};
    // A tile ends with block line `last`. In the topmost tile, the lines above line 0 are absent.
#pragma unroll 1
    for (int last = step_count - 1; last >= 0; last -= TILE_BLOCKS) {
      ProductTile tile;
      const half* rows = first_rows;
#pragma unroll
      for (int block = 0; block < TILE_BLOCKS; ++block) {
        const int line = last - (TILE_BLOCKS - 1) + block;
#pragma unroll
        for (int part = 0; part < 2; ++part) {
          Pack<float, 2> start = {};
          if (line >= 0) start = load_pack<2>(bias + line * STEP + part * 8);
#pragma unroll
          for (int index = 0; index < 8; ++index)
            tile.at(index / 2, 2 * block + part, index % 2) = start.at[index % 2];
        }
      }
#pragma unroll 2
      for (int step = 0; step <= last - 3; ++step) tile.multiply<0>(rows, operand);
      if (last >= 2) tile.multiply<1>(rows, operand);
      if (last >= 1) tile.multiply<2>(rows, operand);
      tile.multiply<3>(rows, operand);
#pragma unroll
      for (int index = 0; index < 16 * TILE_BLOCKS; ++index) {
        const float value = tile.at(index % 4, index / 8, index / 4 % 2);
        squares[index % 4] = fma(value, value, squares[index % 4]);
      }
    }
    bias += step_count * STEP;

    const Summary summary = reinterpret_cast<const Summary*>(summaries)[component];
    const float squared_length = reduce_quad_rows(squares, [](float a, float b) { return a + b; });
    const float length = summary.scale * sqrtf(squared_length);
    const float error = fma(row_error, summary.error, bias_errors[component]);
    const float min_length = fmaxf(length - error, 0.0f), max_length = length + error;
    const float upper = fma(-0.5f * min_length, min_length, summary.upper_constant);
    threshold = fmaxf(threshold, fma(-0.5f * max_length, max_length, summary.lower_constant));
    if (!(upper < threshold)) {
      scores[component * pitch + row] = upper;
      mask |= 1u << component % WARP;
    }
    if (component % WARP < WARP - 1 && component < k - 1) continue;
    row_masks[component / WARP * pitch + row] = mask;
    mask = 0;
  }
  thresholds[row] = threshold;
}

extern "C" __global__ void __launch_bounds__(THREADS, 3)
    filter_vectors(int row_count, int d, int k, int batch_pitch,
                   const half* __restrict__ row_operands, const float* __restrict__ row_errors,
                   const half* __restrict__ component_operands, const float* __restrict__ summaries,
                   Real* __restrict__ scores, unsigned* __restrict__ row_masks,
                   float* __restrict__ thresholds) {
  const int row = global_thread(), lane = threadIdx.x % WARP, quad_row = row - lane % 4;
  if (row - lane >= row_count) return;
  const int step_count = 2 * count_steps(d);
  const half* first_rows =
      row_operands + static_cast<i64>(row - lane) * step_count * STEP + lane * 8;
  const i64 pitch = batch_pitch;
  const half* operand = component_operands + lane * 8;
  const Pack<float, 4> quad_errors = load_pack<4>(row_errors + quad_row);
  float quad_thresholds[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) quad_thresholds[i] = -Limits<float>::infinity();
  for (int first = 0; first < k; first += TILE_OUTPUTS) {
    ProductTile tile = {};
    const half* rows = first_rows;
#pragma unroll 2
    for (int step = 0; step < step_count; ++step) tile.multiply<0>(rows, operand);

    const int lane_first = first + lane % 4 * 2;
#pragma unroll
    for (int index = 0; index < 4 * TILE_BLOCKS; ++index) {
      const int group = index / 2, parity = index % 2;
      const Summary summary =
          reinterpret_cast<const Summary*>(summaries)[lane_first + group * 8 + parity];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& value = tile.at(i, group, parity);
        const float lower = fma(-quad_errors.at[i], summary.error, summary.lower_constant);
        const float upper = fma(quad_errors.at[i], summary.error, summary.upper_constant);
        quad_thresholds[i] = fmaxf(quad_thresholds[i], fma(value, summary.scale, lower));
        value = fma(value, summary.scale, upper);
      }
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      float& threshold = quad_thresholds[index % 4];
      threshold = fmaxf(threshold, __shfl_xor_sync(ALL_LANES, threshold, 1 + index / 4));
    }
#pragma unroll
    for (int word = 0; word < TILE_OUTPUTS / WARP; ++word) {
      const int word_first = first + word * WARP;
      if (word_first >= k) break;
      unsigned masks[4] = {};
#pragma unroll
      for (int index = 0; index < 8; ++index) {
        const int bit = index / 2 * 8 + index % 2, component = lane_first + word * WARP + bit;
        Pack<Real, 4> uppers;
        bool has_candidate = false;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float upper = tile.at(i, 4 * word + index / 2, index % 2);
          uppers.at[i] = upper;
          if (upper < quad_thresholds[i]) continue;
          masks[i] |= 1u << bit;
          has_candidate = true;
        }
        if (has_candidate && component < k)
          store_pack(scores + component * pitch + quad_row, uppers);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) masks[i] <<= lane % 4 * 2;
      unsigned mask = reduce_quad_rows(masks, [](unsigned a, unsigned b) { return a | b; });
      if (k - word_first < WARP) mask &= (1u << (k - word_first)) - 1;
      row_masks[word_first / WARP * pitch + row] = mask;
    }
  }
  thresholds[row] = reduce_quad_rows(quad_thresholds, [](float a, float) { return a; });
}

// Drops the pairs that the final thresholds rule out, and writes the others in both forms.
extern "C" __global__ void __launch_bounds__(THREADS)
    select_candidates(int row_count, int k, int batch_pitch, const Real* __restrict__ scores,
                      const float* __restrict__ thresholds, unsigned* __restrict__ row_masks,
                      unsigned* __restrict__ component_masks) {
  const int row = global_thread();
  if (row / WARP * WARP >= row_count) return;
  const i64 pitch = batch_pitch;
  const Real threshold = thresholds[row];
  for (int group = 0; group * WARP < k; ++group) {
    unsigned kept_mask = 0;
    for (unsigned mask = row < row_count ? row_masks[group * pitch + row] : 0; mask;
         mask &= mask - 1) {
      const int bit = __ffs(mask) - 1;
      if (!(scores[(group * WARP + bit) * pitch + row] < threshold)) kept_mask |= 1u << bit;
    }
    row_masks[group * pitch + row] = kept_mask;
    store_component_masks(kept_mask, group, row, k, batch_pitch, component_masks);
  }
}
