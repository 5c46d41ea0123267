// The work on centers between two assignments: moving them, and writing the forms in which the
// assignment kernels read them. A block takes one center at a time. Bound by latency.
#include "bounds.cuh"
#include "exact_sums.cuh"
#include "filter_layout.cuh"
#include "grid_sum.cuh"
#include "status.cuh"

using Real = REAL;
constexpr int THREADS = 128;

// What update_centers accumulates across blocks. Its last block resets them.
enum Accumulator { MAX_SHIFT, SCALED_ERROR, ROUNDING_ERROR, EMPTY_COUNT };
// A mini-batch step's record ends with the weights behind its k centers.
enum RecordColumn { BATCH_COST, BATCH_GAIN, WEIGHTS_START };

// Non-negative floats order as their bits do.
__device__ __forceinline__ void accumulate_max(unsigned* accumulator, float value) {
  if (threadIdx.x == 0 && value > 0) atomicMax(accumulator, __float_as_uint(value));
}

// At least `length`, as a normal float32 unless it is 0.
__device__ __forceinline__ float round_length_up(double length) {
  return length > 0 ? static_cast<float>(length) * ROUND_UP_FACTOR + Limits<float>::tiny : 0;
}

// Moves `center` by get_offset(column) / total_weight, and rounds it to Real. Returns this thread's
// part of the squared length of the step.
template <class GetOffset>
__device__ __forceinline__ double move_center(const double* center, GetOffset get_offset,
                                              double total_weight, bool unit_length, int d,
                                              double* moved) {
  double squared_length = 0;
  for (int j = threadIdx.x; j < d; j += THREADS) {
    const double mean = center[j] + get_offset(j) / (total_weight > 0 ? total_weight : 1);
    squared_length = fma(mean, mean, squared_length);
    moved[j] = mean;
  }
  const double length = unit_length && total_weight > 0 ? sqrt(block_sum(squared_length)) : 0;
  double squared_step = 0;
  for (int j = threadIdx.x; j < d; j += THREADS) {
    double value = moved[j];
    if (unit_length) value = length > 0 ? value / length : center[j];
    moved[j] = value = convert<double>(convert<Real>(value));
    squared_step = fma(value - center[j], value - center[j], squared_step);
  }
  return squared_step;
}

// The weight behind a center after a batch, rounded as the host backends round it.
__device__ __forceinline__ double add_batch_weight(double keep, double seen, double weight) {
  return __dadd_rn(__dmul_rn(keep, seen), weight);
}

struct CenterForms {
  int d, depth, tile_size;
  const Real* origin;  // In scaled units; null for none.
  double scale;
  float* shifts;
  float *rounded, *scaled;  // Each form is null where no kernel reads it.
  half* packed;
  float* norms;
};

// Status::scaled_error depends on the form that is written:
//   scaled (float32): the length of the center's rounding. With an origin it is 0, because the
//     fused pass then bounds that by each row's length.
//   packed (float16, negated): the center_error of FilterBounds in filter.cu, measured after a
//     center outside float16's range has been clamped into it.
__device__ __forceinline__ void write_center_forms(const CenterForms& forms, int index,
                                                   const double* center, const double* previous,
                                                   unsigned* accumulators) {
  const int d = forms.d;
  const i64 start = static_cast<i64>(index) * d;
  double squared_shift = 0, squared_rounding = 0, squared_length = 0, squared_error = 0;
  for (int j = threadIdx.x; j < max(d, forms.depth); j += THREADS) {
    double value = 0;
    if (j < d) {
      const double shift = previous ? center[j] - previous[j] : 0;
      squared_shift = fma(shift, shift, squared_shift);
      if (forms.rounded) {
        const float rounded = forms.rounded[start + j] = convert<float>(center[j]);
        const double loss = center[j] - convert<double>(rounded);
        squared_rounding = fma(loss, loss, squared_rounding);
      }
      value = fma(center[j], forms.scale, forms.origin ? -convert<double>(forms.origin[j]) : 0.0);
    }
    double stored = value;
    if (forms.packed) {
      value = min(max(value, -1.0 * MAX_HALF), 1.0 * MAX_HALF);
      const half bits = convert<half>(-value);
      forms.packed[get_packed_center_offset(index, j, forms.depth, forms.tile_size)] = bits;
      stored = -convert<double>(bits);
    } else if (forms.scaled) {
      stored = forms.scaled[start + j] = value;
    }
    squared_length = fma(stored, stored, squared_length);
    squared_error = fma(value - stored, value - stored, squared_error);
  }
  if (previous) {
    const float shift = round_length_up(bound_length(block_sum(squared_shift), d) * forms.scale);
    if (threadIdx.x == 0) forms.shifts[index] = shift;
    accumulate_max(accumulators + MAX_SHIFT, shift);
  }
  if (forms.rounded)
    accumulate_max(accumulators + ROUNDING_ERROR,
                   round_length_up(sqrt(block_sum(squared_rounding))));
  if (!forms.packed && (!forms.scaled || forms.origin)) return;
  squared_length = block_sum(squared_length);
  squared_error = block_sum(squared_error);
  if (threadIdx.x > 0) return;
  double error = bound_length(squared_error, d);
  if (forms.packed) {
    forms.norms[get_norm_offset(index)] = squared_length / 2;
    // The last term is for the shift to the origin, which rounds in float64.
    const double excess = error - get_subnormal_length(forms.depth);
    error = (excess > 0 ? excess / sqrt(squared_length) : 0) + 0x1p-40;
  }
  accumulate_max(accumulators + SCALED_ERROR, round_length_up(error));
}

// Fills the last tile of packed centers with ones that are never near.
__device__ __forceinline__ void write_padding(const CenterForms& forms, int k) {
  const int padded_count = (k + forms.tile_size - 1) / forms.tile_size * forms.tile_size;
  for (int index = k + blockIdx.x; index < padded_count; index += gridDim.x) {
    for (int j = threadIdx.x; j < forms.depth; j += THREADS)
      forms.packed[get_packed_center_offset(index, j, forms.depth, forms.tile_size)] = half{0};
    if (threadIdx.x == 0) forms.norms[get_norm_offset(index)] = PADDING_NORM;
  }
}

// Writes `next_centers`, their forms and `next_status`, in one of three modes:
//   - `source` is given: they are a copy of it. `centers` are those of the labels, or null.
//   - A Lloyd step: they are the means of `sums`. An empty cluster or a gain of at most `min_gain`
//     stops the iterations.
//   - A mini-batch step, where `keeps` is given: they are running means, which are also copied to
//     entry step_count of `center_history`. `batch_records` has a record per step, of which
//     entry step_count is read and the next one written. Its cost is the sum of `batch_costs`. The
//     sums are cleared.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    update_centers(const void* __restrict__ status, void* __restrict__ next_status,
                   const double* __restrict__ source, const double* __restrict__ centers,
                   double* __restrict__ next_centers, int k, int d, bool unit_length,
                   double min_gain, u64* sums, int copy_count, int digit_bits, int row_digit_count,
                   int row_exponent, int weight_digit_count, int weight_exponent,
                   const double* __restrict__ keeps, const double* __restrict__ batch_costs,
                   int batch_cost_count, double* batch_records, double* __restrict__ center_history,
                   const Real* __restrict__ origin, double scale, int depth, int tile_size,
                   float* shifts, float* float32_centers, float* scaled_centers,
                   half* packed_centers, float* norms, u64* counters, int segment_count,
                   u64 max_recheck_count, unsigned* accumulators, u64* partial_sums,
                   unsigned* finished_block_count) {
  Status state{RUNNING, 0, 0, 0, 0, 0, 0};
  if (!source) state = get_status(status);
  if (state.stop_reason != RUNNING) {
    if (global_thread() == 0) *static_cast<Status*>(next_status) = state;
    return;
  }
  const SumLayout layout = SUM_LAYOUT;
  const CenterForms forms{d,      depth,           tile_size,      origin,         scale,
                          shifts, float32_centers, scaled_centers, packed_centers, norms};
  const bool has_labels = centers && !keeps;
  const int record_size = WEIGHTS_START + k;
  double* const record = keeps ? batch_records + i64(state.step_count + 1) * record_size : nullptr;
  double gain = 0;
  for (int index = blockIdx.x; index < k; index += gridDim.x) {
    const i64 start = static_cast<i64>(index) * d;
    if (source) {
      for (int j = threadIdx.x; j < d; j += THREADS) next_centers[start + j] = source[start + j];
    } else {
      const DoubleDouble exact_weight = read_weight(sums, layout, index);
      const double weight = exact_weight.high + exact_weight.low;
      double total = weight;
      if (keeps) {
        const double seen = (record - record_size)[WEIGHTS_START + index];
        total = add_batch_weight(keeps[state.step_count], seen, weight);
      }
      const auto get_offset = [&](int j) {
        return read_offset(sums, layout, index, j, exact_weight, centers[start + j]);
      };
      gain += weight *
              move_center(centers + start, get_offset, total, unit_length, d, next_centers + start);
      if (keeps) {
        __syncthreads();
        for (int copy = 0; copy < copy_count; ++copy)
          for (int cell = threadIdx.x; cell < layout.get_cell_count(); cell += THREADS)
            sums[layout.get_start(copy, index) + cell] = 0;
        for (int j = threadIdx.x; j < d; j += THREADS)
          center_history[i64(state.step_count) * k * d + start + j] = next_centers[start + j];
        if (threadIdx.x == 0) record[WEIGHTS_START + index] = total;
      } else if (threadIdx.x == 0 && weight == 0) {
        atomicAdd(accumulators + EMPTY_COUNT, 1u);
      }
    }
    write_center_forms(forms, index, next_centers + start, has_labels ? centers + start : nullptr,
                       accumulators);
  }
  if (source && packed_centers) write_padding(forms, k);
  publish_part(partial_sums, gain);
  if (!is_last_block(finished_block_count)) return;

  gain = sum_parts(partial_sums);
  int rejected_count = 0;
  for (int segment = threadIdx.x; segment < segment_count; segment += THREADS) {
    u64* const segment_counters = counters + segment * COUNTERS_PER_SEGMENT;
    if (!source && segment_counters[RECHECK_COUNT] > max_recheck_count) ++rejected_count;
    segment_counters[STALE_ROW_COUNT] = segment_counters[RECHECK_COUNT] = 0;
  }
  rejected_count = block_sum(rejected_count);
  double batch_cost = 0;
  if (keeps) {
    for (int i = threadIdx.x; i < batch_cost_count; i += THREADS) batch_cost += batch_costs[i];
    batch_cost = block_sum(batch_cost);
  }
  if (threadIdx.x > 0) return;
  state.has_labels = has_labels;
  state.max_shift = __uint_as_float(atomicExch(accumulators + MAX_SHIFT, 0u));
  state.scaled_error = __uint_as_float(atomicExch(accumulators + SCALED_ERROR, 0u));
  state.rounding_error = __uint_as_float(atomicExch(accumulators + ROUNDING_ERROR, 0u));
  const bool has_empty_cluster = atomicExch(accumulators + EMPTY_COUNT, 0u) > 0;
  if (rejected_count > 0) {
    state.stop_reason = FILTER_REJECTED;
  } else if (has_empty_cluster) {
    state.stop_reason = EMPTY_CLUSTER;
  } else if (!source) {
    ++state.step_count;
    state.gain = gain;
    if (keeps) record[BATCH_COST] = batch_cost, record[BATCH_GAIN] = gain;
    if (gain <= min_gain) state.stop_reason = CONVERGED;
  }
  *static_cast<Status*>(next_status) = state;
}

// Each cluster's weight, and its sum of weight * (row - center).
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    read_sums(const u64* __restrict__ sums, int copy_count, int digit_bits, int row_digit_count,
              int row_exponent, int weight_digit_count, int weight_exponent,
              const double* __restrict__ centers, int k, int d,
              double* __restrict__ cluster_weights, double* __restrict__ offsets) {
  const SumLayout layout = SUM_LAYOUT;
  for (int index = blockIdx.x; index < k; index += gridDim.x) {
    const i64 start = static_cast<i64>(index) * d;
    const DoubleDouble weight = read_weight(sums, layout, index);
    for (int j = threadIdx.x; j < d; j += THREADS)
      offsets[start + j] = read_offset(sums, layout, index, j, weight, centers[start + j]);
    if (threadIdx.x == 0) cluster_weights[index] = weight.high + weight.low;
  }
}

// The step of update_centers from sums that were added across chunks. `report` gets the gain and
// the number of empty clusters. `partial_sums` has two entries per block.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    move_centers(const double* centers, const double* weights, const double* offsets,
                 const double* seen, double keep, bool unit_length, int k, int d,
                 double* __restrict__ moved, double* __restrict__ total_weights, u64* partial_sums,
                 unsigned* finished_block_count, double* report) {
  double gain = 0, empty_count = 0;
  for (int index = blockIdx.x; index < k; index += gridDim.x) {
    const i64 start = static_cast<i64>(index) * d;
    const double weight = weights[index];
    const double total = seen ? add_batch_weight(keep, seen[index], weight) : weight;
    const auto get_offset = [&](int j) { return offsets[start + j]; };
    gain += weight * move_center(centers + start, get_offset, total, unit_length, d, moved + start);
    if (threadIdx.x > 0) continue;
    total_weights[index] = total;
    if (total == 0) ++empty_count;
  }
  publish_part(partial_sums, gain);
  publish_part(partial_sums + gridDim.x, empty_count);
  if (!is_last_block(finished_block_count)) return;
  gain = sum_parts(partial_sums);
  empty_count = sum_parts(partial_sums + gridDim.x);
  if (threadIdx.x == 0) report[0] = gain, report[1] = empty_count;
}
