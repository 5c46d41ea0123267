// The E step for a batch of rows, by direct differences in the rows' precision.
//
// A scoring kernel leaves the log densities of each row's candidate components in `scores`, which
// is (k, batch_pitch) but written only where `row_masks` has a bit (see row_lists.cuh). The
// score_all kernels try every component, with rows in lanes. The score_listed kernels take the
// pairs that mixture_filter.cu could not rule out. All are bound by FMA except
// score_listed_diagonal, which is bound by its gather. `normalize_scores` finishes the rows.
#include "row_lists.cuh"
#include "row_vectors.cuh"

using Real = REAL;
constexpr int THREADS = 128;
constexpr int VECTOR = 16 / sizeof(Real);
// Rows per thread of score_all_diagonal and of score_all_full.
constexpr int DIAGONAL_ROWS = 16 / sizeof(Real), NARROW_ROWS = 8 / sizeof(Real);
constexpr int GROUP_SIZE = 8;   // The components that score_all_diagonal takes at once.
constexpr int ITEM_ROWS = 128;  // Per work item of a score_listed kernel.
// Of the kernels with large register tiles. More would spill.
constexpr int WIDE_RESIDENT_BLOCKS = sizeof(Real) == sizeof(float) ? 3 : 2;
using Vector = Pack<Real, VECTOR>;

// Writes one column of a diagonal model, to (k, pitch) arrays and to `grouped_parameters`. That is
// (groups, vectors, GROUP_SIZE) pairs of a mean's and a whitener's vector, and its slots from k on
// repeat the last component.
__device__ __forceinline__ void store_diagonal_parameters(i64 slot, i64 column, int k, i64 pitch,
                                                          Real mean, Real whitener, Real* means,
                                                          Real* whiteners,
                                                          Real* grouped_parameters) {
  const i64 vector = (slot / GROUP_SIZE * pitch + column) / VECTOR;
  Real* pair = grouped_parameters + (vector * GROUP_SIZE + slot % GROUP_SIZE) * 2 * VECTOR;
  pair[column % VECTOR] = mean;
  pair[column % VECTOR + VECTOR] = whitener;
  if (slot >= k) return;
  means[slot * pitch + column] = mean;
  whiteners[slot * pitch + column] = whitener;
}

// Casts the model to Real, with rows padded by zeros to `parameter_pitch` columns: means are
// (k, pitch), and whiteners (k, pitch) or (k or 1, pitch, pitch). Cutoffs are raised to
// `min_log_cutoff`, below which an exponential underflows.
extern "C" __global__ void __launch_bounds__(THREADS, 8) cast_parameters(
    const double* __restrict__ model_log_scales, const double* __restrict__ model_log_cutoffs,
    const double* __restrict__ model_means, const double* __restrict__ model_whiteners, int k,
    int d, int parameter_pitch, bool is_full, bool is_tied, bool is_spherical,
    double min_log_cutoff, Real* __restrict__ log_scales, Real* __restrict__ log_cutoffs,
    Real* __restrict__ means, Real* __restrict__ whiteners, Real* __restrict__ grouped_parameters) {
  const i64 pitch = parameter_pitch;
  const i64 padded_k = (k + GROUP_SIZE - 1) / GROUP_SIZE * GROUP_SIZE;
  for (i64 index = global_thread(); index < padded_k * pitch; index += global_threads()) {
    const i64 slot = index / pitch, column = index % pitch, component = min(slot, k - 1LL);
    const i64 source = component * d + column;
    const Real mean = column < d ? model_means[source] : 0;
    if (!is_full) {
      const Real whitener = column < d ? model_whiteners[is_spherical ? component : source] : 0;
      store_diagonal_parameters(slot, column, k, pitch, mean, whitener, means, whiteners,
                                grouped_parameters);
    } else if (slot < k) {
      means[index] = mean;
    }
    if (slot >= k || column > 0) continue;
    log_scales[component] = model_log_scales[component];
    log_cutoffs[component] = max(model_log_cutoffs[component], min_log_cutoff);
  }
  if (!is_full) return;
  const i64 entry_count = (is_tied ? 1 : k) * pitch * pitch;
  for (i64 index = global_thread(); index < entry_count; index += global_threads()) {
    const i64 matrix = index / (pitch * pitch), line = index / pitch % pitch,
              column = index % pitch;
    const bool is_stored = line < d && column <= line;
    whiteners[index] = is_stored ? model_whiteners[(matrix * d + line) * d + column] : 0;
  }
}

// Keeps the scores of one row that are within their cutoff of the largest so far.
struct CandidateWriter {
  int row;
  bool is_valid;
  Real max_score;
  unsigned mask;

  // Returns the i-th row of this thread. Rows past the end repeat the last one, and write nothing.
  __device__ __forceinline__ int start(int i, int thread_rows, int row_count) {
    const int index = (blockIdx.x * thread_rows + i) * THREADS + threadIdx.x;
    row = min(index, row_count - 1);
    is_valid = index < row_count;
    max_score = -Limits<Real>::infinity();
    mask = 0;
    return row;
  }
  __device__ __forceinline__ void offer(unsigned component, Real score, Real log_cutoff,
                                        Real* component_scores) {
    const bool is_candidate = is_valid & (score - max_score > log_cutoff);
    if (is_candidate) component_scores[row] = score;
    mask |= unsigned(is_candidate) << component % WARP;
  }
  __device__ __forceinline__ void finish_group(int group, unsigned* row_masks, i64 batch_pitch) {
    if (is_valid) row_masks[group * batch_pitch + row] = mask;
    mask = 0;
  }
};

// Runs unless at most `max_listed_pairs` are listed. If that is negative, there are no lists.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    score_all_diagonal(const Real* __restrict__ x, int row_count, int d, int k, int parameter_pitch,
                       const Real* __restrict__ log_scales, const Real* __restrict__ log_cutoffs,
                       const Real* __restrict__ grouped_parameters,
                       const int* __restrict__ list_starts, int max_listed_pairs, int batch_pitch,
                       Real* __restrict__ scores, unsigned* __restrict__ row_masks) {
  if (max_listed_pairs >= 0 && list_starts[k] <= max_listed_pairs) return;
  CandidateWriter writers[DIAGONAL_ROWS];
  int rows[DIAGONAL_ROWS];
#pragma unroll
  for (int i = 0; i < DIAGONAL_ROWS; ++i) rows[i] = writers[i].start(i, DIAGONAL_ROWS, row_count);
  for (int first = 0; first < k; first += GROUP_SIZE) {
    Real sums[GROUP_SIZE][DIAGONAL_ROWS] = {};
    const Real* parameters = grouped_parameters + 2 * static_cast<i64>(first) * parameter_pitch;
#pragma unroll 1
    for (int column = 0; column < d; column += VECTOR) {
      Vector values[DIAGONAL_ROWS];
      gather_columns(x, rows, column, d, values);
#pragma unroll
      for (int c = 0; c < GROUP_SIZE; ++c) {
        const Vector mean = load_pack<VECTOR>(parameters);
        const Vector scale = load_pack<VECTOR>(parameters + VECTOR);
        parameters += 2 * VECTOR;
#pragma unroll
        for (int index = 0; index < DIAGONAL_ROWS * VECTOR; ++index) {
          const int i = index / VECTOR, v = index % VECTOR;
          const Real whitened = (values[i].at[v] - mean.at[v]) * scale.at[v];
          sums[c][i] = fma(whitened, whitened, sums[c][i]);
        }
      }
    }
#pragma unroll
    for (int c = 0; c < GROUP_SIZE; ++c) {
      const Real log_scale = log_scales[min(first + c, k - 1)];
#pragma unroll
      for (int i = 0; i < DIAGONAL_ROWS; ++i) {
        sums[c][i] = fma(sums[c][i], Real(-0.5), log_scale);
        writers[i].max_score = max(writers[i].max_score, sums[c][i]);
      }
    }
#pragma unroll
    for (int c = 0; c < GROUP_SIZE; ++c) {
      if (first + c >= k) break;
#pragma unroll
      for (int i = 0; i < DIAGONAL_ROWS; ++i)
        writers[i].offer(first + c, sums[c][i], log_cutoffs[first + c], scores);
      scores += batch_pitch;
    }
    if ((first + GROUP_SIZE) % WARP != 0 && first + GROUP_SIZE < k) continue;
#pragma unroll
    for (int i = 0; i < DIAGONAL_ROWS; ++i)
      writers[i].finish_group(first / WARP, row_masks, batch_pitch);
  }
}

template <int WIDTH>
__device__ __forceinline__ void score_narrow_rows(const Real* x, int row_count, int d, int k,
                                                  bool is_tied, const Real* log_scales,
                                                  const Real* log_cutoffs, const Real* means,
                                                  const Real* whiteners, int batch_pitch,
                                                  Real* scores, unsigned* row_masks) {
  constexpr int VECTORS = WIDTH / VECTOR;
  CandidateWriter writers[NARROW_ROWS];
  int rows[NARROW_ROWS];
#pragma unroll
  for (int i = 0; i < NARROW_ROWS; ++i) rows[i] = writers[i].start(i, NARROW_ROWS, row_count);
  Vector values[VECTORS][NARROW_ROWS];
#pragma unroll
  for (int part = 0; part < VECTORS; ++part)
    gather_columns(x, rows, part * VECTOR, d, values[part]);
#pragma unroll 1
  for (unsigned component = 0; component < k; ++component) {
    Real differences[NARROW_ROWS][WIDTH], sums[NARROW_ROWS] = {};
#pragma unroll
    for (int part = 0; part < VECTORS; ++part) {
      const Vector mean = load_pack<VECTOR>(means + part * VECTOR);
#pragma unroll
      for (int index = 0; index < NARROW_ROWS * VECTOR; ++index) {
        const int i = index / VECTOR, v = index % VECTOR;
        differences[i][part * VECTOR + v] = values[part][i].at[v] - mean.at[v];
      }
    }
#pragma unroll
    for (int line = 0; line < WIDTH; ++line) {
      Real whitened[NARROW_ROWS] = {};
#pragma unroll
      for (int first = 0; first <= line; first += VECTOR) {
        const Vector factors = load_pack<VECTOR>(whiteners + line * WIDTH + first);
#pragma unroll
        for (int index = 0; index < NARROW_ROWS * VECTOR; ++index) {
          const int i = index / VECTOR, v = index % VECTOR;
          if (first + v <= line)
            whitened[i] = fma(factors.at[v], differences[i][first + v], whitened[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < NARROW_ROWS; ++i) sums[i] = fma(whitened[i], whitened[i], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < NARROW_ROWS; ++i) {
      const Real score = fma(sums[i], Real(-0.5), log_scales[component]);
      writers[i].max_score = max(writers[i].max_score, score);
      writers[i].offer(component, score, log_cutoffs[component], scores);
    }
    scores += batch_pitch;
    means += WIDTH;
    whiteners += is_tied ? 0 : WIDTH * WIDTH;
    if (component % WARP < WARP - 1 && component < k - 1) continue;
#pragma unroll
    for (int i = 0; i < NARROW_ROWS; ++i)
      writers[i].finish_group(component / WARP, row_masks, batch_pitch);
  }
}

// For a `parameter_pitch` of 4, 8 or 16: a thread keeps its rows in registers.
extern "C" __global__ void __launch_bounds__(THREADS, WIDE_RESIDENT_BLOCKS)
    score_all_full(const Real* __restrict__ x, int row_count, int d, int k, int parameter_pitch,
                   bool is_tied, const Real* __restrict__ log_scales,
                   const Real* __restrict__ log_cutoffs, const Real* __restrict__ means,
                   const Real* __restrict__ whiteners, int batch_pitch, Real* __restrict__ scores,
                   unsigned* __restrict__ row_masks) {
  if (parameter_pitch == 4)
    score_narrow_rows<4>(x, row_count, d, k, is_tied, log_scales, log_cutoffs, means, whiteners,
                         batch_pitch, scores, row_masks);
  else if (parameter_pitch == 8)
    score_narrow_rows<8>(x, row_count, d, k, is_tied, log_scales, log_cutoffs, means, whiteners,
                         batch_pitch, scores, row_masks);
  else
    score_narrow_rows<16>(x, row_count, d, k, is_tied, log_scales, log_cutoffs, means, whiteners,
                          batch_pitch, scores, row_masks);
}

// Stands in for the filter: every pair is a candidate.
extern "C" __global__ void __launch_bounds__(THREADS)
    select_all_pairs(int row_count, int k, int batch_pitch, unsigned* __restrict__ row_masks,
                     unsigned* __restrict__ component_masks) {
  const int row = global_thread();
  if (row / WARP * WARP >= row_count) return;
  for (int group = 0; group * WARP < k; ++group) {
    const unsigned mask = row < row_count ? ALL_LANES >> max((group + 1) * WARP - k, 0) : 0;
    row_masks[static_cast<i64>(group) * batch_pitch + row] = mask;
    store_component_masks(mask, group, row, k, batch_pitch, component_masks);
  }
}

// In a work item, ROW_LANES adjacent threads share rows slot, slot + ROW_SLOTS, and so on.
constexpr int ROW_LANES = 8, ROW_SLOTS = THREADS / ROW_LANES, LISTED_ROWS = ITEM_ROWS / ROW_SLOTS;
static_assert(LISTED_ROWS == ROW_LANES, "Each thread stores the score of one row.");

struct ListedRows {
  WorkItem item;
  int rows[LISTED_ROWS];
  Real sums[LISTED_ROWS];

  // Indices past the end repeat the last row.
  __device__ __forceinline__ explicit ListedRows(WorkItem work_item) : item(work_item) {
#pragma unroll
    for (int i = 0; i < LISTED_ROWS; ++i) {
      rows[i] = item.rows[min(get_index(i), item.row_count - 1)];
      sums[i] = 0;
    }
  }
  static __device__ __forceinline__ int get_index(int i) {
    return threadIdx.x / ROW_LANES + i * ROW_SLOTS;
  }
  __device__ __forceinline__ void store_scores(const Real* log_scales, i64 batch_pitch,
                                               Real* scores) const {
    const int lane = threadIdx.x % ROW_LANES;
    Real own_sum = 0;
    int own_row = 0;
#pragma unroll
    for (int i = 0; i < LISTED_ROWS; ++i) {
      const Real sum = warp_sum<ROW_LANES>(sums[i]);
      if (lane != i) continue;
      own_sum = sum;
      own_row = rows[i];
    }
    if (get_index(lane) < item.row_count)
      scores[item.component * batch_pitch + own_row] =
          fma(own_sum, Real(-0.5), log_scales[item.component]);
  }
};

// Runs only if at most `max_listed_pairs` are listed.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    score_listed_diagonal(const Real* __restrict__ x, int d, int k, int parameter_pitch,
                          const Real* __restrict__ log_scales, const Real* __restrict__ means,
                          const Real* __restrict__ whiteners, const int* __restrict__ item_starts,
                          const int* __restrict__ list_starts, const int* __restrict__ item_length,
                          const int* __restrict__ row_list, int max_listed_pairs, int batch_pitch,
                          Real* __restrict__ scores) {
  if (list_starts[k] > max_listed_pairs) return;
  for (int index = blockIdx.x; index < item_starts[k]; index += gridDim.x) {
    ListedRows listed(find_work_item(index, k, item_starts, list_starts, item_length, row_list));
    const i64 offset = static_cast<i64>(listed.item.component) * parameter_pitch;
#pragma unroll 1
    for (int column = threadIdx.x % ROW_LANES * VECTOR; column < d; column += ROW_LANES * VECTOR) {
      const Vector mean = load_pack<VECTOR>(means + offset + column);
      const Vector scale = load_pack<VECTOR>(whiteners + offset + column);
      Vector values[LISTED_ROWS];
      gather_columns(x, listed.rows, column, d, values);
#pragma unroll
      for (int i = 0; i < LISTED_ROWS; ++i) {
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) {
          const Real whitened = (values[i].at[v] - mean.at[v]) * scale.at[v];
          listed.sums[i] = fma(whitened, whitened, listed.sums[i]);
        }
      }
    }
    listed.store_scores(log_scales, batch_pitch, scores);
  }
}

// Multiplies the rows less `center` by the whitener, TILE_LINES lines at a time, as far as the
// triangle's diagonal. A thread owns LISTED_ROWS x THREAD_LINES whitened values, and passes each to
// consume(index in rows, line, value). All threads must call it.
template <class Consume>
__device__ __forceinline__ void whiten_differences(const Real* x, const int (&rows)[LISTED_ROWS],
                                                   int d, int pitch, const Real* center,
                                                   const Real* whitener, Consume consume) {
  constexpr int THREAD_LINES = 4, TILE_LINES = THREAD_LINES * ROW_LANES;
  constexpr int DEPTH = ROW_LANES * VECTOR;
  // The extra vector puts eight consecutive rows in different banks.
  __shared__ Vector differences[ITEM_ROWS][ROW_LANES + 1], factors[TILE_LINES][ROW_LANES + 1];
  const int lane = threadIdx.x % ROW_LANES;
  for (int first_line = 0; first_line < d; first_line += TILE_LINES) {
    Real whitened[LISTED_ROWS][THREAD_LINES] = {};
    const int column_count = min(first_line + TILE_LINES, d);
    for (int first_column = 0; first_column < column_count; first_column += DEPTH) {
      const int column = first_column + lane * VECTOR;
      Vector mean = {};
      if (column < d) mean = load_pack<VECTOR>(center + column);
      Vector row_values[LISTED_ROWS], line_values[TILE_LINES / ROW_SLOTS] = {};
      gather_columns(x, rows, column, d, row_values);
#pragma unroll
      for (int i = 0; i < TILE_LINES / ROW_SLOTS; ++i) {
        const i64 line = first_line + ListedRows::get_index(i);
        if (line < d && column < d)
          line_values[i] = load_pack<VECTOR>(whitener + line * pitch + column);
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < LISTED_ROWS; ++i) {
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) row_values[i].at[v] -= mean.at[v];
        store_pack(differences[ListedRows::get_index(i)][lane].at, row_values[i]);
      }
#pragma unroll
      for (int i = 0; i < TILE_LINES / ROW_SLOTS; ++i)
        store_pack(factors[ListedRows::get_index(i)][lane].at, line_values[i]);
      __syncthreads();
      const int part_count = (min(column_count - first_column, DEPTH) + VECTOR - 1) / VECTOR;
#pragma unroll 1
      for (int part = 0; part < part_count; ++part) {
        Vector right[THREAD_LINES];
#pragma unroll
        for (int j = 0; j < THREAD_LINES; ++j)
          right[j] = load_pack<VECTOR>(factors[lane + j * ROW_LANES][part].at);
#pragma unroll
        for (int i = 0; i < LISTED_ROWS; ++i) {
          const Vector left = load_pack<VECTOR>(differences[ListedRows::get_index(i)][part].at);
#pragma unroll
          for (int term = 0; term < VECTOR * THREAD_LINES; ++term) {
            const int v = term / THREAD_LINES, j = term % THREAD_LINES;
            whitened[i][j] = fma(left.at[v], right[j].at[v], whitened[i][j]);
          }
        }
      }
    }
#pragma unroll
    for (int term = 0; term < LISTED_ROWS * THREAD_LINES; ++term) {
      const int i = term / THREAD_LINES, j = term % THREAD_LINES;
      consume(i, first_line + lane + j * ROW_LANES, whitened[i][j]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, WIDE_RESIDENT_BLOCKS)
    score_listed_full(const Real* __restrict__ x, int d, int k, int parameter_pitch, bool is_tied,
                      const Real* __restrict__ log_scales, const Real* __restrict__ means,
                      const Real* __restrict__ whiteners, const int* __restrict__ item_starts,
                      const int* __restrict__ list_starts, const int* __restrict__ item_length,
                      const int* __restrict__ row_list, int batch_pitch,
                      Real* __restrict__ scores) {
  for (int index = blockIdx.x; index < item_starts[k]; index += gridDim.x) {
    ListedRows listed(find_work_item(index, k, item_starts, list_starts, item_length, row_list));
    const i64 offset = static_cast<i64>(listed.item.component) * parameter_pitch;
    const Real* whitener = whiteners + (is_tied ? 0 : offset * parameter_pitch);
    whiten_differences(
        x, listed.rows, d, parameter_pitch, means + offset, whitener,
        [&](int i, int, Real value) { listed.sums[i] = fma(value, value, listed.sums[i]); });
    listed.store_scores(log_scales, batch_pitch, scores);
  }
}

// A thread finishes one row, and writes the outputs that are not null. `probabilities` must be
// zeroed. With `keeps_pairs`, it replaces the scores by densities relative to the row's
// largest, and marks those that count for the M step. `block_totals` gets each block's weighted
// log-likelihood and background weight.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    normalize_scores(const double* __restrict__ weights, int row_count, int k, int batch_pitch,
                     const Real* __restrict__ log_cutoffs, double log_background, bool keeps_pairs,
                     unsigned* __restrict__ row_masks, Real* __restrict__ scores,
                     unsigned* __restrict__ component_masks, Real* __restrict__ inverse_totals,
                     int* __restrict__ labels, Real* __restrict__ log_densities,
                     Real* __restrict__ probabilities, int outcome_count,
                     double* __restrict__ block_totals) {
  const int row = global_thread(), group_count = (k + WARP - 1) / WARP;
  const bool is_valid = row < row_count;
  const i64 pitch = batch_pitch;
  auto load_mask = [&](int group) { return is_valid ? row_masks[group * pitch + row] : 0u; };

  Real max_score = -Limits<Real>::infinity();
  int label = 0;
  for (int group = 0; group < group_count; ++group) {
    for (unsigned mask = load_mask(group); mask; mask &= mask - 1) {
      const int component = group * WARP + __ffs(mask) - 1;
      const Real score = scores[component * pitch + row];
      if (!(score > max_score)) continue;
      max_score = score;
      label = component;
    }
  }
  if (Real(log_background) > max_score) {
    max_score = log_background;
    label = -1;
  }

  auto compute_density = [&](int component) {
    const Real difference = scores[component * pitch + row] - max_score;
    return difference > log_cutoffs[component] ? exp(difference) : Real(0);
  };
  const double weight = !is_valid ? 0 : weights ? weights[row] : 1;
  const Real background = outcome_count > k ? exp(Real(log_background) - max_score) : Real(0);
  Real total = background;
  for (int group = 0; group < group_count; ++group) {
    unsigned kept_mask = 0;
    for (unsigned mask = load_mask(group); mask; mask &= mask - 1) {
      const int bit = __ffs(mask) - 1, component = group * WARP + bit;
      const Real density = compute_density(component);
      if (!(density > 0)) continue;
      total += density;
      kept_mask |= 1u << bit;
      if (probabilities) probabilities[static_cast<i64>(row) * outcome_count + component] = density;
      if (keeps_pairs) scores[component * pitch + row] = density;
    }
    if (!keeps_pairs || row / WARP * WARP >= row_count) continue;
    row_masks[group * pitch + row] = kept_mask;
    store_component_masks(weight > 0 ? kept_mask : 0, group, row, k, batch_pitch, component_masks);
  }

  const Real log_density = max_score + log(total), inverse_total = 1 / total;
  if (is_valid && inverse_totals) inverse_totals[row] = inverse_total;
  if (is_valid && labels) labels[row] = label;
  if (is_valid && log_densities) log_densities[row] = log_density;
  if (is_valid && probabilities) {
    Real* row_probabilities = probabilities + static_cast<i64>(row) * outcome_count;
    for (int group = 0; group < group_count; ++group)
      for (unsigned mask = load_mask(group); mask; mask &= mask - 1)
        row_probabilities[group * WARP + __ffs(mask) - 1] *= inverse_total;
    if (outcome_count > k) row_probabilities[k] = background * inverse_total;
  }
  const double log_likelihood = block_sum(weight > 0 ? weight * log_density : 0.0);
  double background_weight = 0;
  if (outcome_count > k)
    background_weight = block_sum(weight > 0 ? weight * (background * inverse_total) : 0.0);
  if (threadIdx.x > 0) return;
  block_totals[2 * blockIdx.x] = log_likelihood;
  block_totals[2 * blockIdx.x + 1] = background_weight;
}

// Follows `normalize_scores`. Sets a label to AMBIGUOUS unless its score's lower bound exceeds all
// other upper bounds, and replaces the background weight in `block_totals` by the count of those.
// `score_bounds` is that of gpukm/backends/score_bounds.py. A component that was ruled out scored
// at most its cutoff above the row's largest upper bound.
extern "C" __global__ void __launch_bounds__(THREADS, 8)
    mark_ambiguous_labels(int row_count, int k, int batch_pitch,
                          const Real* __restrict__ log_scales, const Real* __restrict__ log_cutoffs,
                          const float* __restrict__ score_bounds,
                          const unsigned* __restrict__ row_masks, const Real* __restrict__ scores,
                          int* __restrict__ labels, double* __restrict__ block_totals) {
  constexpr int AMBIGUOUS = -2, UPPER = 0, LOWER = 2;
  const int row = global_thread();
  const i64 pitch = batch_pitch;
  auto compute_bound = [&](int side, int component, Real score) {
    const Pack<float, 2> line = load_pack<2>(score_bounds + 4 * component + side);
    return line.at[0] + line.at[1] * 2 * max(log_scales[component] - score, Real(0));
  };
  bool is_ambiguous = false;
  if (row < row_count) {
    const int label = labels[row];
    Real max_upper = score_bounds[4 * k + UPPER], label_lower = -Limits<Real>::infinity();
    if (label < 0) label_lower = score_bounds[4 * k + LOWER];
    for (int group = 0; group * WARP < k; ++group) {
      for (unsigned mask = row_masks[group * pitch + row]; mask; mask &= mask - 1) {
        const int component = group * WARP + __ffs(mask) - 1;
        const Real score = scores[component * pitch + row];
        max_upper = max(max_upper, compute_bound(UPPER, component, score));
        if (component == label) label_lower = compute_bound(LOWER, component, score);
      }
    }
    is_ambiguous = label >= 0 && !(label_lower > score_bounds[4 * k + UPPER]);
    unsigned mask = 0;
    for (int component = 0; component < k; ++component, mask >>= 1) {
      if (component % WARP == 0) mask = row_masks[component / WARP * pitch + row];
      const Real score =
          mask & 1 ? scores[component * pitch + row] : max_upper + log_cutoffs[component];
      is_ambiguous |= component != label && !(label_lower > compute_bound(UPPER, component, score));
    }
    if (is_ambiguous) labels[row] = AMBIGUOUS;
  }
  const int ambiguous_count = block_sum(int(is_ambiguous));
  if (threadIdx.x == 0) block_totals[2 * blockIdx.x + 1] = ambiguous_count;
}

// One block adds `block_totals` to `totals`. A NaN in `log_scales`, which marks a failed M step,
// makes the log-likelihood NaN.
extern "C" __global__ void __launch_bounds__(1024)
    add_block_totals(const double* __restrict__ block_totals, int block_count,
                     const Real* __restrict__ log_scales, int k, double* __restrict__ totals) {
  double log_likelihood = 0, background_weight = 0;
  for (int block = threadIdx.x; block < block_count; block += blockDim.x) {
    log_likelihood += block_totals[2 * block];
    background_weight += block_totals[2 * block + 1];
  }
  for (int component = threadIdx.x; component < k; component += blockDim.x)
    if (isnan(log_scales[component])) log_likelihood = log_scales[component];
  log_likelihood = block_sum(log_likelihood);
  background_weight = block_sum(background_weight);
  if (threadIdx.x > 0) return;
  totals[0] += log_likelihood;
  totals[1] += background_weight;
}

#include "mixture_tied.cuh"
