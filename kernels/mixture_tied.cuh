// The part of mixture.cu for tied models, which costs two matrix products per row, not per pair.
//
// Rows and means are whitened about one origin, and then scored as a model of unit variances. The
// scatter is summed as (row - expected mean)(row - origin)', less offsets (mean - origin)' for each
// component. Its first factor is small, so rounding errors grow only in proportion to the distance
// between the means. `tied_means` and `tied_whitener` are the model as `cast_parameters` wrote it.
#ifndef GPUKM_MIXTURE_TIED_CUH
#define GPUKM_MIXTURE_TIED_CUH

#include "block_reductions.cuh"

// A warp averages one column of the means.
extern "C" __global__ void __launch_bounds__(THREADS)
    average_means(const Real* __restrict__ tied_means, int k, int parameter_pitch,
                  Real* __restrict__ tied_origin) {
  const i64 column = global_thread() / WARP;
  if (column >= parameter_pitch) return;
  double sum = 0;
  for (i64 component = threadIdx.x % WARP; component < k; component += WARP)
    sum += tied_means[component * parameter_pitch + column];
  sum = warp_sum(sum);
  if (threadIdx.x % WARP == 0) tied_origin[column] = sum / k;
}

// A block writes one slot of the whitened diagonal model. If the terms of a whitened mean exceed
// `max_magnitude`, whitening would lose too many digits, and its log scale becomes NaN.
extern "C" __global__ void __launch_bounds__(THREADS)
    whiten_means(const Real* __restrict__ tied_means, const Real* __restrict__ tied_whitener,
                 const Real* __restrict__ tied_origin, int k, int parameter_pitch, int d,
                 double max_magnitude, Real* __restrict__ log_scales, Real* __restrict__ means,
                 Real* __restrict__ whiteners, Real* __restrict__ grouped_parameters) {
  const i64 pitch = parameter_pitch, slot = blockIdx.x;
  const Real* mean = tied_means + min(slot, k - 1LL) * pitch;
  double magnitude = 0;
  for (int line = threadIdx.x; line < pitch; line += THREADS) {
    double sum = 0, absolute_sum = 0;
#pragma unroll 4
    for (int column = 0; column <= line; ++column) {
      const double difference = double(mean[column]) - tied_origin[column];
      const double term = tied_whitener[line * pitch + column] * difference;
      sum += term;
      absolute_sum += fabs(term);
    }
    magnitude = max(magnitude, absolute_sum);
    store_diagonal_parameters(slot, line, k, pitch, sum, line < d ? 1 : 0, means, whiteners,
                              grouped_parameters);
  }
  magnitude = block_maximum<THREADS>(magnitude);
  if (threadIdx.x == 0 && slot < k && magnitude > max_magnitude)
    log_scales[slot] = __int_as_float(0x7fc00000);
}

// A block whitens ITEM_ROWS rows.
extern "C" __global__ void __launch_bounds__(THREADS, WIDE_RESIDENT_BLOCKS)
    whiten_rows(const Real* __restrict__ x, int row_count, int d, int parameter_pitch,
                const Real* __restrict__ tied_origin, const Real* __restrict__ tied_whitener,
                Real* __restrict__ transformed_rows) {
  int rows[LISTED_ROWS];
  auto get_row = [&](int i) -> int { return blockIdx.x * ITEM_ROWS + ListedRows::get_index(i); };
#pragma unroll
  for (int i = 0; i < LISTED_ROWS; ++i) rows[i] = min(get_row(i), row_count - 1);
  whiten_differences(x, rows, d, parameter_pitch, tied_origin, tied_whitener,
                     [&](int i, int line, Real value) {
                       if ((get_row(i) < row_count) & (line < d))
                         transformed_rows[static_cast<i64>(rows[i]) * d + line] = value;
                     });
}

// Follows `normalize_scores`. A thread computes one vector of a row less its expected mean.
extern "C" __global__ void __launch_bounds__(THREADS)
    compute_residuals(const Real* __restrict__ x, int row_count, int d, int k, int parameter_pitch,
                      int batch_pitch, const Real* __restrict__ tied_means,
                      const unsigned* __restrict__ row_masks, const Real* __restrict__ scores,
                      const Real* __restrict__ inverse_totals,
                      Real* __restrict__ transformed_rows) {
  const int vector_count = (d + VECTOR - 1) / VECTOR;
  const i64 row = global_thread() / vector_count, pitch = batch_pitch;
  const int column = global_thread() % vector_count * VECTOR;
  if (row >= row_count) return;
  const Vector values = load_columns<VECTOR>(x + row * d, column, d);
  const Real inverse_total = inverse_totals[row];
  Vector residual = {};
  for (int group = 0; group * WARP < k; ++group) {
    for (unsigned mask = row_masks[group * pitch + row]; mask; mask &= mask - 1) {
      const i64 component = group * WARP + __ffs(mask) - 1;
      const Real responsibility = scores[component * pitch + row] * inverse_total;
      const Vector mean = load_pack<VECTOR>(tied_means + component * parameter_pitch + column);
#pragma unroll
      for (int v = 0; v < VECTOR; ++v)
        residual.at[v] = fma(responsibility, values.at[v] - mean.at[v], residual.at[v]);
    }
  }
#pragma unroll
  for (int v = 0; v < VECTOR; ++v)
    if (column + v < d) transformed_rows[row * d + column + v] = residual.at[v];
}

// A thread turns one entry of the lower triangle of the rows' products into the tied scatter's.
extern "C" __global__ void __launch_bounds__(THREADS)
    center_tied_scatter(const double* __restrict__ offsets, const Real* __restrict__ tied_means,
                        const Real* __restrict__ tied_origin, int k, int d, int parameter_pitch,
                        double* __restrict__ scatter) {
  const i64 line = global_thread() / d, column = global_thread() % d;
  if (line >= d || column > line) return;
  double sum = scatter[line * d + column];
#pragma unroll 8
  for (i64 component = 0; component < k; ++component) {
    const double mean = tied_means[component * parameter_pitch + column];
    sum -= offsets[component * d + line] * (mean - tied_origin[column]);
  }
  scatter[line * d + column] = sum;
  scatter[column * d + line] = sum;
}

#endif
