// The M step, its Cholesky factors and momentum, in float64. They follow the NumPy forms in
// gpukm/backends/mixture_update.py. Only `factor_covariances` is bound by more than memory: by the
// L1 loads of its rank-PANEL updates.
#include "common.cuh"

constexpr int THREADS = 256, FACTOR_THREADS = 384;
constexpr int PANEL = 16;

__device__ __forceinline__ double get_nan() { return __longlong_as_double(0x7ff8000000000000LL); }

// The entries of one component's covariance or whitener: (d, d), (d,) or (1,).
struct Shape {
  int d;
  bool is_full, is_spherical;

  __device__ __forceinline__ int get_width() const { return is_spherical ? 1 : d; }
  __device__ __forceinline__ i64 get_size() const {
    return is_full ? static_cast<i64>(d) * d : get_width();
  }
  __device__ __forceinline__ i64 locate_diagonal(i64 matrix, i64 column) const {
    return matrix * get_size() + (is_full ? column * (d + 1) : column);
  }
};

// A warp takes one component. `log_cutoff` is relative to a component's weight.
extern "C" __global__ void __launch_bounds__(THREADS)
    compute_gaussians(const double* __restrict__ weights, const double* __restrict__ means,
                      const double* __restrict__ whiteners, int k, int d, bool is_full,
                      bool is_tied, bool is_spherical, bool is_float32, double min_weight,
                      double log_cutoff, double* __restrict__ log_scales,
                      double* __restrict__ log_cutoffs, double* __restrict__ rounded_means) {
  constexpr double HALF_LOG_TWO_PI = 0.9189385332046727;
  const i64 component = global_thread() / WARP;
  if (component >= k) return;
  const Shape shape = {d, is_full, is_spherical};
  double log_determinant = 0;
  for (int column = threadIdx.x % WARP; column < d; column += WARP) {
    const i64 diagonal = shape.locate_diagonal(is_tied ? 0 : component, is_spherical ? 0 : column);
    log_determinant += log(whiteners[diagonal]);
    const double mean = means[component * d + column];
    rounded_means[component * d + column] =
        is_float32 ? convert<double>(convert<float>(mean)) : mean;
  }
  log_determinant = warp_sum(log_determinant);
  if (threadIdx.x % WARP > 0) return;
  const double log_weight = log(max(weights[component], min_weight));
  log_scales[component] = log_weight + log_determinant - d * HALF_LOG_TWO_PI;
  log_cutoffs[component] = log_weight + log_cutoff;
}

// A thread computes one entry of the covariances, or one of the means. Diagonal whiteners are
// written too, as NaN where a variance is not positive and finite. `coefficients` holds the k
// weights of the moments, the k past weights, and the d absolute floors. `old_means` and
// `old_covariances` are null if no past weight is positive.
extern "C" __global__ void __launch_bounds__(THREADS)
    update_parameters(const double* __restrict__ coefficients, const double* __restrict__ offsets,
                      const double* __restrict__ scatter, const double* __restrict__ centers,
                      const double* __restrict__ old_means,
                      const double* __restrict__ old_covariances, int k, int d, bool is_full,
                      bool is_tied, bool is_spherical, double relative_floor, bool is_regularized,
                      double* __restrict__ means, double* __restrict__ covariances,
                      double* __restrict__ whiteners) {
  const double *weights = coefficients, *past_weights = weights + k, *floors = past_weights + k;
  const Shape shape = {d, is_full, is_spherical};
  auto get_lead = [&](i64 index) { return old_means ? old_means[index] - centers[index] : 0.0; };
  auto get_step = [&](i64 component, i64 index) {
    const double total = weights[component] + past_weights[component];
    return (offsets[index] + past_weights[component] * get_lead(index)) / (total > 0 ? total : 1);
  };
  const i64 entry = global_thread(), entry_count = (is_tied ? 1 : k) * shape.get_size();
  if (entry >= entry_count) {
    const i64 index = entry - entry_count;
    if (index < static_cast<i64>(k) * d) means[index] = centers[index] + get_step(index / d, index);
    return;
  }

  // A tied entry pools the components, and a spherical one the columns.
  const i64 matrix = entry / shape.get_size(), position = entry % shape.get_size();
  const int end_component = is_tied ? k : matrix + 1, term_count = is_spherical ? d : 1;
  const bool is_variance = !is_full || position / d == position % d;
  double sum = 0, min_variance = 0, total_weight = 0, total_past_weight = 0;
  for (int term = 0; term < term_count; ++term) {
    const int line = is_spherical ? term : is_full ? position / d : position;
    const int column = is_full ? position % d : line;
    double value = scatter[is_spherical ? matrix * d + term : entry], corrections = 0;
    total_weight = total_past_weight = 0;
    for (i64 c = matrix; c < end_component; ++c) {
      const i64 i = c * d + line, j = c * d + column;
      corrections += past_weights[c] * (get_lead(i) * get_lead(j)) -
                     (weights[c] + past_weights[c]) * (get_step(c, i) * get_step(c, j));
      total_weight += weights[c];
      total_past_weight += past_weights[c];
    }
    if (is_variance) value += relative_floor * fabs(value) + total_weight * floors[line];
    sum += value + corrections;
    min_variance += floors[line];
  }
  sum /= term_count;
  min_variance /= term_count;
  if (old_covariances) sum += total_past_weight * old_covariances[entry];
  double covariance = sum / (total_weight + total_past_weight);
  if (is_variance && is_regularized && covariance < min_variance) covariance = min_variance;
  covariances[entry] = covariance;
  if (!is_full)
    whiteners[entry] = covariance > 0 && isfinite(covariance) ? 1 / sqrt(covariance) : get_nan();
}

// Overwrites the lower triangle of `matrix` with the inverse of its Cholesky factor L, and returns
// whether it was positive definite. The upper triangle is scratch.
//
// Elimination turns [A | I] into [L' | inverse of L]. Both fit in one lower triangle, since a
// column of A is finished when that of the inverse starts. For a panel of lines J, let T be the
// inverse factor of its diagonal block. Lines J become V = T [finished columns | I | A[later, J]'],
// and each later line i loses V[:, i]' V.
__device__ __forceinline__ bool invert_cholesky_factor(double* matrix, int d) {
  __shared__ double block[PANEL][PANEL + 1];
  const int lane = threadIdx.x % WARP;
  for (int start = 0; start < d; start += PANEL) {
    const int size = min(d - start, PANEL), end = start + size;
    const int i = threadIdx.x / PANEL, j = threadIdx.x % PANEL;
    const bool owns_entry = i < size && j <= i;
    __syncthreads();
    double value = owns_entry ? matrix[(start + i) * d + start + j] : 0;
    if (i < PANEL) block[i][j] = value;
    double line_pivot = 1;
    for (int step = 0; step < size; ++step) {
      __syncthreads();
      const double pivot = block[step][step];
      if (!(pivot > 0 && isfinite(pivot))) return false;
      if (i == step) line_pivot = pivot;
      const bool is_updated = owns_entry && i > step;
      if (is_updated) {
        const double multiplier = block[i][step] / pivot;
        if (j == step)
          value = -multiplier;
        else
          value -= multiplier * (j < step ? block[step][j] : block[j][step]);
      }
      __syncthreads();
      if (is_updated) block[i][j] = value;
    }
    if (owns_entry) block[i][j] = (i == j ? 1 : value) / sqrt(line_pivot);
    __syncthreads();

    for (int column = threadIdx.x; column < d; column += blockDim.x) {
      double inputs[PANEL];
#pragma unroll
      for (int s = 0; s < PANEL; ++s) {
        inputs[s] = column == start + s ? 1 : 0;
        if (s < size && column < start) inputs[s] = matrix[(start + s) * d + column];
        if (column >= end) {
          inputs[s] = matrix[column * d + start + s];
          matrix[column * d + start + s] = 0;
        }
      }
#pragma unroll 1
      for (int line = 0; line < size; ++line) {
        double sum = 0;
#pragma unroll
        for (int s = 0; s < PANEL; ++s) sum = fma(block[line][s], inputs[s], sum);
        matrix[(start + line) * d + column] = sum;
      }
    }
    __syncthreads();

    // A warp updates LINES lines at a time, and a lane COLUMNS of their columns.
    constexpr int LINES = 8, COLUMNS = 2;
    const double* panel = matrix + start * d;
    for (int top = end + threadIdx.x / WARP * LINES; top < d; top += blockDim.x / WARP * LINES) {
      for (int left = lane; left - lane < top + LINES; left += COLUMNS * WARP) {
        double sums[LINES][COLUMNS];
#pragma unroll
        for (int index = 0; index < LINES * COLUMNS; ++index) {
          const int line = top + index / COLUMNS, column = left + index % COLUMNS * WARP;
          sums[index / COLUMNS][index % COLUMNS] =
              line < d && column <= line ? matrix[line * d + column] : 0;
        }
#pragma unroll 2
        for (int s = 0; s < PANEL; ++s) {
          const double* factors = panel + s * d;
          double right[COLUMNS];
#pragma unroll
          for (int v = 0; v < COLUMNS; ++v)
            right[v] = left + v * WARP < d ? factors[left + v * WARP] : 0;
#pragma unroll
          for (int u = 0; u < LINES; ++u) {
            const double multiplier = top + u < d ? factors[top + u] : 0;
#pragma unroll
            for (int v = 0; v < COLUMNS; ++v) sums[u][v] = fma(-multiplier, right[v], sums[u][v]);
          }
        }
#pragma unroll
        for (int index = 0; index < LINES * COLUMNS; ++index) {
          const int line = top + index / COLUMNS, column = left + index % COLUMNS * WARP;
          if (line < d && column <= line)
            matrix[line * d + column] = sums[index / COLUMNS][index % COLUMNS];
        }
      }
    }
  }
  return true;
}

// A block of at least PANEL² threads factors one covariance. After a failure it multiplies the
// variances by 1 + min_jitter, 1 + 10 min_jitter, and so on, at most `jitter_count` times. If all
// attempts fail, the whitener is NaN.
extern "C" __global__ void __launch_bounds__(FACTOR_THREADS, 1)
    factor_covariances(double* covariances, int d, double min_jitter, int jitter_count,
                       double* whiteners) {
  const i64 size = static_cast<i64>(d) * d;
  double* covariance = covariances + blockIdx.x * size;
  double* whitener = whiteners + blockIdx.x * size;
  bool is_factored = false;
  for (int attempt = 0; attempt <= jitter_count && !is_factored; ++attempt) {
    for (int index = threadIdx.x; index < size; index += blockDim.x) {
      if (attempt > 0 && index % (d + 1) == 0) covariance[index] *= 1 + min_jitter;
      whitener[index] = covariance[index];
    }
    if (attempt > 0) min_jitter *= 10;
    is_factored = invert_cholesky_factor(whitener, d);
    __syncthreads();
  }
  for (int index = threadIdx.x; index < size; index += blockDim.x) {
    if (!is_factored)
      whitener[index] = get_nan();
    else if (index % d > index / d)
      whitener[index] = 0;
  }
}

// One block chooses each component's momentum, and extrapolates the weights. A component moves on
// only if its weight and its whitener's diagonal changed by less than `max_change`. `momenta` has
// k + 1 entries, and the last is the largest.
extern "C" __global__ void __launch_bounds__(1024)
    choose_momenta(const double* __restrict__ old_weights, const double* __restrict__ weights,
                   const double* __restrict__ old_whiteners, const double* __restrict__ whiteners,
                   int k, int d, bool is_full, bool is_tied, bool is_spherical, double momentum,
                   double max_change, double* momenta, double* new_weights) {
  const Shape shape = {d, is_full, is_spherical};
  for (int c = threadIdx.x / WARP; c < k; c += blockDim.x / WARP) {
    bool is_steady = fabs(weights[c] / old_weights[c] - 1) < max_change;
    for (int column = threadIdx.x % WARP; column < shape.get_width(); column += WARP) {
      const i64 index = shape.locate_diagonal(is_tied ? 0 : c, column);
      is_steady &= fabs(whiteners[index] / old_whiteners[index] - 1) < max_change;
    }
    is_steady = __all_sync(ALL_LANES, is_steady);
    if (threadIdx.x % WARP == 0) momenta[c] = is_steady ? momentum : 0;
  }
  __syncthreads();
  double total = 0, new_total = 0, momentum_total = 0;
  for (int c = threadIdx.x; c < k; c += blockDim.x) {
    const double growth = momenta[c] > 0 ? exp(momentum * log(weights[c] / old_weights[c])) : 1;
    new_weights[c] = weights[c] * growth;
    total += weights[c];
    new_total += new_weights[c];
    momentum_total += momenta[c];
  }
  total = block_sum(total);
  new_total = block_sum(new_total);
  momentum_total = block_sum(momentum_total);
  for (int c = threadIdx.x; c < k; c += blockDim.x) new_weights[c] *= total / new_total;
  if (threadIdx.x == 0) momenta[k] = momentum_total > 0 ? momentum : 0;
}

// Moves each run of `run_length` values on by its momentum times its last change.
extern "C" __global__ void __launch_bounds__(THREADS)
    extrapolate_values(const double* __restrict__ old_values, const double* __restrict__ values,
                       i64 value_count, i64 run_length, const double* __restrict__ momenta,
                       double* __restrict__ new_values) {
  for (i64 index = global_thread(); index < value_count; index += global_threads())
    new_values[index] =
        values[index] + momenta[index / run_length] * (values[index] - old_values[index]);
}

// A thread writes one entry of the covariances, the transposed whiteners and the precisions W'W,
// which lie `array_stride` apart in whichever output is not null.
extern "C" __global__ void __launch_bounds__(THREADS)
    export_matrices(const double* __restrict__ covariances, const double* __restrict__ whiteners,
                    i64 entry_count, int d, i64 array_stride, float* __restrict__ float32_output,
                    double* __restrict__ float64_output) {
  const i64 entry = global_thread();
  if (entry >= entry_count) return;
  const i64 line = entry / d % d, column = entry % d;
  const double* whitener = whiteners + (entry - line * d - column);
  double precision = 0;
#pragma unroll 4
  for (i64 s = line; s < d; ++s)
    precision = fma(whitener[s * d + line], whitener[s * d + column], precision);
  const double values[3] = {covariances[entry], whitener[column * d + line], precision};
#pragma unroll
  for (int array = 0; array < 3; ++array) {
    if (float32_output)
      float32_output[array * array_stride + entry] = convert<float>(values[array]);
    else
      float64_output[array * array_stride + entry] = values[array];
  }
}

// The next two kernels, with `factor_covariances` between them, turn precisions P into whiteners
// and covariances. Let J reverse the columns, and let V be the inverse of the factor L of J P J.
// Then the whitener is J L' J = J V (J P J) J, and the covariance is J V'V J.

// Writes J P J from the upper triangle of P. Sets *is_invalid if P's asymmetry exceeds `tolerance`
// times the geometric mean of the two diagonal entries.
extern "C" __global__ void __launch_bounds__(THREADS)
    reverse_precisions(const double* __restrict__ precisions, i64 entry_count, int d,
                       double tolerance, double* __restrict__ reversed, int* is_invalid) {
  const i64 entry = global_thread();
  if (entry >= entry_count) return;
  const i64 line = entry / d % d, column = entry % d;
  const double* precision = precisions + (entry - line * d - column);
  const i64 i = d - 1 - max(line, column), j = d - 1 - min(line, column);
  reversed[entry] = precision[i * d + j];
  const double scale = sqrt(precision[i * d + i]) * sqrt(precision[j * d + j]);
  if (!(fabs(precision[i * d + j] - precision[j * d + i]) <= tolerance * scale))
    atomicOr(is_invalid, 1);
}

// Sets *is_invalid if a factorization failed.
extern "C" __global__ void __launch_bounds__(THREADS)
    convert_precisions(const double* __restrict__ reversed, const double* __restrict__ inverses,
                       i64 entry_count, int d, double* __restrict__ covariances,
                       double* __restrict__ whiteners, int* is_invalid) {
  const i64 entry = global_thread();
  if (entry >= entry_count) return;
  const i64 line = entry / d % d, column = entry % d, start = entry - line * d - column;
  const double *precision = reversed + start, *inverse = inverses + start;
  if (entry == start && isnan(inverse[0])) atomicOr(is_invalid, 1);
  const i64 i = d - 1 - line, j = d - 1 - column;
  double covariance = 0, whitener = 0;
#pragma unroll 4
  for (i64 s = i; s < d; ++s) covariance = fma(inverse[s * d + i], inverse[s * d + j], covariance);
#pragma unroll 4
  for (i64 s = 0; s <= i && j > i; ++s)
    whitener = fma(inverse[i * d + s], precision[s * d + j], whitener);
  covariances[entry] = covariance;
  whiteners[entry] = i == j ? 1 / inverse[i * d + i] : whitener;
}
