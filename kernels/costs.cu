// Passes over rows that every assignment strategy shares. Bound by memory.
#include "grid_sum.cuh"
#include "pack_row.cuh"
#include "row_distance.cuh"
#include "status.cuh"

using Item = ITEM;
using Real = REAL;
constexpr int THREADS = 256, ORIGIN_SAMPLE_SIZE = 64;

// The mean of evenly spaced rows, in scaled units.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    sample_origin(const Item* __restrict__ x, i64 n, int d, double scale,
                  Real* __restrict__ origin) {
  const i64 column = global_thread();
  if (column >= d) return;
  double sum = 0;
#pragma unroll 16
  for (int sample = 0; sample < ORIGIN_SAMPLE_SIZE; ++sample)
    sum += convert<double>(x[n * sample / ORIGIN_SAMPLE_SIZE * d + column]);
  origin[column] = sum / ORIGIN_SAMPLE_SIZE * scale;
}

// Each row's squared distance to its center, and their weighted sum. A team takes a row.
extern "C" __global__ void __launch_bounds__(THREADS, 3)
    compute_costs(const void* __restrict__ status, const Item* __restrict__ x,
                  const double* __restrict__ weights, const int* __restrict__ labels, i64 n, int d,
                  const double* __restrict__ centers, const Real* __restrict__ rounded_centers,
                  int team_size, double* __restrict__ distances, u64* partial_sums,
                  unsigned* finished_block_count, double* cost) {
  if (get_status(status).stop_reason != RUNNING) return;
  const bool are_centers_exact = get_status(status).rounding_error == 0;
  const int lane = threadIdx.x % WARP, team_shift = __ffs(team_size) - 1;
  const i64 stride = global_threads() >> team_shift;
  double sum = 0;
  for (i64 start = (global_thread() - lane) >> team_shift; start < n; start += stride) {
    const i64 team_row = start + (lane >> team_shift), row = min(team_row, n - 1);
    const i64 center_start = static_cast<i64>(labels[row]) * d;
    const double squared =
        compute_accurate_distance(x + row * d, centers + center_start,
                                  rounded_centers + center_start, are_centers_exact, d, team_size);
    if (team_row >= n || lane & (team_size - 1)) continue;
    if (distances) distances[row] = squared;
    sum += weights ? weights[row] * squared : squared;
  }
  publish_part(partial_sums, sum);
  if (!is_last_block(finished_block_count)) return;
  sum = sum_parts(partial_sums);
  if (threadIdx.x == 0) *cost = sum;
}

// Gathers the rows of mini-batch step_count, from `batch_indices` of shape (steps, n), a team to a
// row. It also packs them where `packed_rows` is given.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    gather_batch(const void* __restrict__ status, const Item* __restrict__ pool_rows,
                 const double* __restrict__ pool_weights, const i64* __restrict__ batch_indices,
                 i64 n, int d, Item* __restrict__ x, double* __restrict__ weights, int depth,
                 const Real* __restrict__ origin, Real scale, half* __restrict__ packed_rows,
                 float* __restrict__ row_stats) {
  if (get_status(status).stop_reason != RUNNING) return;
  const i64 row = global_thread() / PACK_TEAM_SIZE;
  const Item* source = nullptr;
  if (row < n) {
    const i64 index = batch_indices[get_status(status).step_count * n + row];
    source = pool_rows + index * d;
    for_team_columns<4>(d, PACK_TEAM_SIZE, [&](auto width, int column) {
      constexpr int N = decltype(width)::value;
      store_pack<N>(x + row * d + column, load_pack<N>(source + column));
    });
    if (weights && threadIdx.x % PACK_TEAM_SIZE == 0) weights[row] = pool_weights[index];
  }
  if (packed_rows)
    pack_row(source, d, depth, origin, scale, packed_rows + row * depth, row_stats + 2 * row);
}
