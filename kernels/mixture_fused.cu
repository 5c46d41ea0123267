// The E step and the moments of a diagonal model with at most 16 columns, in one pass over the
// rows. Narrow components overlap, so that many count for each row, and scoring a pair twice costs
// less than storing its score. Bound by FMA.
//
// A block takes STAGE_ROWS rows at a time. With rows in lanes, it finds each row's largest score
// and total density. With components in lanes, it scores the pairs again, to the same bits, and
// adds their moments in registers. Scores are to base 2, which is the hardware's exponential.
#include "block_reductions.cuh"
#include "row_vectors.cuh"

using Real = REAL;
constexpr int THREADS = 256;
constexpr int VECTOR = 16 / sizeof(Real);
constexpr int THREAD_ROWS = 8 / sizeof(Real), STAGE_ROWS = THREAD_ROWS * THREADS;
constexpr int TOTAL_COUNT = 2;
constexpr Real LOG2_E = 1.4426950408889634, LN_2 = 0.6931471805599453;
using Vector = Pack<Real, VECTOR>;

// Components are shared out in equal groups of at most THREADS. A block's record holds its totals,
// and then for each group [offsets, weight, squares][component].
struct ComponentGroups {
  int count, size;

  __device__ __forceinline__ explicit ComponentGroups(int k) {
    count = (k + THREADS - 1) / THREADS;
    size = (k + count - 1) / count;
  }
};

template <int WIDTH>
struct Component {
  Pack<Real, WIDTH> mean, scale;
  Real log2_scale;

  __device__ __forceinline__ Component(i64 index, const Real* log_scales, const Real* means,
                                       const Real* whiteners) {
    mean = load_pack<WIDTH>(means + index * WIDTH);
    scale = load_pack<WIDTH>(whiteners + index * WIDTH);
    log2_scale = log_scales[index] * LOG2_E;
  }
  __device__ __forceinline__ Real compute_score(const Pack<Real, WIDTH>& row) const {
    Real sum = 0;
#pragma unroll
    for (int column = 0; column < WIDTH; ++column) {
      const Real whitened = (row.at[column] - mean.at[column]) * scale.at[column];
      sum = fma(whitened, whitened, sum);
    }
    return fma(sum, -LOG2_E / 2, log2_scale);
  }
};

// A staged row. Its size is an odd number of vectors, so adjacent rows are in different banks.
template <int WIDTH>
struct alignas(16) StagedRow {
  Pack<Real, WIDTH> values;
  Pack<Real, 2> normalizers;  // (m, f): a weighted responsibility is f 2^(score - m).
};

// A float64 exponential is long enough to skip where it cannot change a total of at least 1.
__device__ __forceinline__ Real exponentiate(Real power) {
  if (sizeof(Real) == sizeof(double) && power < -80) return 0;
  return exp2(power);
}

template <int WIDTH>
__device__ __forceinline__ void process_stages(const Real* x, const double* weights, i64 row_count,
                                               int d, int k, const Real* log_scales,
                                               const Real* log_cutoffs, const Real* means,
                                               const Real* whiteners, double log_background,
                                               double* record) {
  StagedRow<WIDTH>* stage = dynamic_shared<StagedRow<WIDTH>>();
  Real* buffer = reinterpret_cast<Real*>(stage + STAGE_ROWS);
  const ComponentGroups groups(k);
  const GroupedSums<THREADS> slots(groups.size, THREADS);  // They share out a stage's rows.
  const Real background_score = Real(log_background) * LOG2_E;
  const i64 first_start = static_cast<i64>(blockIdx.x) * STAGE_ROWS;
  double log_likelihood = 0, background_weight = 0;
  for (i64 start = first_start; start < row_count;
       start += static_cast<i64>(gridDim.x) * STAGE_ROWS) {
    Pack<Real, WIDTH> rows[THREAD_ROWS];
    Real max_scores[THREAD_ROWS], totals[THREAD_ROWS];
    int row_indices[THREAD_ROWS];
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i)
      row_indices[i] = min(static_cast<i64>(i * THREADS + threadIdx.x), row_count - 1 - start);
#pragma unroll
    for (int column = 0; column < WIDTH; column += VECTOR) {
      Vector values[THREAD_ROWS];
      gather_columns(x + start * d, row_indices, column, d, values);
#pragma unroll
      for (int index = 0; index < THREAD_ROWS * VECTOR; ++index)
        rows[index / VECTOR].at[column + index % VECTOR] =
            values[index / VECTOR].at[index % VECTOR];
    }
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      max_scores[i] = max(background_score, -Limits<Real>::largest);
      totals[i] = exponentiate(background_score - max_scores[i]);
    }
#pragma unroll 2
    for (int index = 0; index < k; ++index) {
      const Component<WIDTH> component(index, log_scales, means, whiteners);
#pragma unroll
      for (int i = 0; i < THREAD_ROWS; ++i) {
        const Real score = component.compute_score(rows[i]);
        const Real ratio = exponentiate(-fabs(score - max_scores[i]));
        totals[i] = score > max_scores[i] ? fma(totals[i], ratio, Real(1)) : totals[i] + ratio;
        max_scores[i] = max(max_scores[i], score);
      }
    }

    // Weights over their largest fit in a float.
    double row_weights[THREAD_ROWS], unit = weights ? Limits<double>::tiny : 1;
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      const i64 row = start + i * THREADS + threadIdx.x;
      row_weights[i] = row >= row_count ? 0 : weights ? weights[row] : 1;
      unit = max(unit, row_weights[i]);
    }
    if (weights) unit = block_maximum<THREADS>(unit);
#pragma unroll
    for (int i = 0; i < THREAD_ROWS; ++i) {
      StagedRow<WIDTH>& staged = stage[i * THREADS + threadIdx.x];
      const bool has_weight = row_weights[i] > 0;
      staged.values = rows[i];
      staged.normalizers.at[0] = has_weight ? max_scores[i] : Limits<Real>::infinity();
      staged.normalizers.at[1] = Real(weights ? row_weights[i] / unit : 1) / totals[i];
      if (!has_weight) continue;
      log_likelihood += row_weights[i] * fma(max_scores[i], LN_2, log(totals[i]));
      background_weight += row_weights[i] * (exp2(background_score - max_scores[i]) / totals[i]);
    }
    __syncthreads();

    const int stage_row_count =
        slots.group < slots.group_count ? min(row_count - start, static_cast<i64>(STAGE_ROWS)) : 0;
    for (int group = 0; group < groups.count; ++group) {
      const int index = min(group * groups.size + slots.owner, k - 1);
      const Component<WIDTH> component(index, log_scales, means, whiteners);
      const Real log2_cutoff = log_cutoffs[index] * LOG2_E;
      Real offsets_and_weight[WIDTH + 1] = {}, squares[WIDTH] = {};
#pragma unroll 1
      for (int row = slots.group; row < stage_row_count; row += slots.group_count) {
        const Pack<Real, WIDTH> values = load_pack<WIDTH>(stage[row].values.at);
        const Pack<Real, 2> normalizers = load_pack<2>(stage[row].normalizers.at);
        const Real power = component.compute_score(values) - normalizers.at[0];
        if (!(power > log2_cutoff)) continue;
        const Real weight = exp2(power) * normalizers.at[1];
        offsets_and_weight[WIDTH] += weight;
#pragma unroll
        for (int column = 0; column < WIDTH; ++column) {
          const Real difference = values.at[column] - component.mean.at[column];
          const Real weighted = weight * difference;
          offsets_and_weight[column] += weighted;
          squares[column] = fma(weighted, difference, squares[column]);
        }
      }
      double* sums = record + TOTAL_COUNT + group * (2 * WIDTH + 1) * groups.size;
      const bool is_first = start == first_start;
      slots.flush<WIDTH + 1>(offsets_and_weight, unit, is_first, buffer, sums);
      slots.flush<WIDTH>(squares, unit, is_first, buffer, sums + (WIDTH + 1) * groups.size);
    }
  }
  log_likelihood = block_sum(log_likelihood);
  background_weight = block_sum(background_weight);
  if (threadIdx.x > 0) return;
  record[0] = log_likelihood;
  record[1] = background_weight;
}

// The model is that of `cast_parameters`, with a `parameter_pitch` of 4, 8 or 16. Each block must
// have at least one row. Dynamic shared memory holds a stage and the buffer of `flush`.
extern "C" __global__ void __launch_bounds__(THREADS, 8 / sizeof(Real))
    accumulate_narrow_rows(const Real* __restrict__ x, const double* __restrict__ weights,
                           i64 row_count, int d, int k, int parameter_pitch,
                           const Real* __restrict__ log_scales,
                           const Real* __restrict__ log_cutoffs, const Real* __restrict__ means,
                           const Real* __restrict__ whiteners, double log_background,
                           double* __restrict__ records, i64 record_size) {
  double* record = records + blockIdx.x * record_size;
  if (parameter_pitch == 4)
    process_stages<4>(x, weights, row_count, d, k, log_scales, log_cutoffs, means, whiteners,
                      log_background, record);
  else if (parameter_pitch == 8)
    process_stages<8>(x, weights, row_count, d, k, log_scales, log_cutoffs, means, whiteners,
                      log_background, record);
  else
    process_stages<16>(x, weights, row_count, d, k, log_scales, log_cutoffs, means, whiteners,
                       log_background, record);
}

// Adds the blocks' records to the totals and moments: lanes over 32 entries, warps over the
// records.
extern "C" __global__ void __launch_bounds__(THREADS)
    add_narrow_records(const double* __restrict__ records, int record_count, i64 record_size, int d,
                       int k, int parameter_pitch, double* __restrict__ totals,
                       double* __restrict__ component_weights, double* __restrict__ offsets,
                       double* __restrict__ scatter) {
  __shared__ double partial_sums[THREADS / WARP][WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, entry = blockIdx.x * WARP + lane;
  double sum = 0;
#pragma unroll 8
  for (int record = warp; record < record_count; record += THREADS / WARP)
    sum += entry < record_size ? records[record * record_size + entry] : 0;
  partial_sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || entry >= record_size) return;
  for (int other = 1; other < THREADS / WARP; ++other) sum += partial_sums[other][lane];
  if (entry < TOTAL_COUNT) {
    totals[entry] += sum;
    return;
  }
  const ComponentGroups groups(k);
  const int line = (entry - TOTAL_COUNT) / groups.size, value_count = 2 * parameter_pitch + 1;
  const int component = line / value_count * groups.size + (entry - TOTAL_COUNT) % groups.size;
  const int value = line % value_count, square_column = value - parameter_pitch - 1;
  if (component >= k) return;
  if (value < d) offsets[component * d + value] += sum;
  if (value == parameter_pitch) component_weights[component] += sum;
  if (square_column >= 0 && square_column < d) scatter[component * d + square_column] += sum;
}
