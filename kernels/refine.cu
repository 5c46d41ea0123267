// The passes over rows around a filter, for any d and k: listing stale rows, packing rows for the
// tensor cores, a filter by direct differences, and the refinement that ends in labels and sums.
#include "bounds.cuh"
#include "distance_tile.cuh"
#include "exact_sums.cuh"
#include "filter_layout.cuh"
#include "pack_row.cuh"
#include "row_distance.cuh"
#include "status.cuh"

using Item = ITEM;
using Real = REAL;
constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int TEAM_SIZE = 8, TEAMS_PER_WARP = WARP / TEAM_SIZE;
constexpr int SLACKS_PER_THREAD = 8;

// Shrinks each slack by the centers' shifts, and lists the rows where none is left.
extern "C" __global__ void __launch_bounds__(THREADS)
    list_stale_rows(const void* __restrict__ status, const int* __restrict__ labels,
                    const float* __restrict__ shifts, int n, float* __restrict__ slacks,
                    int* __restrict__ stale_rows, u64* counters) {
  const Status state = get_status(status);
  if (state.stop_reason != RUNNING) return;
  __shared__ int warp_counts[WARPS], block_start;
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  const int first_row = (global_thread() - lane) * SLACKS_PER_THREAD + lane;
  float remaining[SLACKS_PER_THREAD];
#pragma unroll
  for (int i = 0; i < SLACKS_PER_THREAD; ++i) {
    const int row = first_row + i * WARP;
    remaining[i] = row < n ? shrink_slack(slacks[row], shifts[labels[row]], state.max_shift) : 1;
  }
  unsigned stale[SLACKS_PER_THREAD];
  int stale_count = 0;
#pragma unroll
  for (int i = 0; i < SLACKS_PER_THREAD; ++i) {
    const int row = first_row + i * WARP;
    if (row < n && remaining[i] > 0) slacks[row] = remaining[i];
    stale[i] = __ballot_sync(ALL_LANES, !(remaining[i] > 0));
    stale_count += __popc(stale[i]);
  }
  if (lane == 0) warp_counts[warp] = stale_count;
  __syncthreads();
  int position = 0;
  for (int earlier = 0; earlier < warp; ++earlier) position += warp_counts[earlier];
  if (threadIdx.x == THREADS - 1)
    block_start = atomicAdd(counters + STALE_ROW_COUNT, u64(position + stale_count));
  __syncthreads();
  position += block_start;
#pragma unroll
  for (int i = 0; i < SLACKS_PER_THREAD; ++i) {
    if (stale[i] >> lane & 1) stale_rows[position + rank_in(stale[i])] = first_row + i * WARP;
    position += __popc(stale[i]);
  }
}

// A team per row.
extern "C" __global__ void __launch_bounds__(THREADS)
    pack_rows(const void* __restrict__ status, const Item* __restrict__ x, int n, int d, int depth,
              const Real* __restrict__ origin, Real scale, half* __restrict__ packed_rows,
              float* __restrict__ row_stats) {
  if (get_status(status).stop_reason != RUNNING) return;
  const i64 row = global_thread() / PACK_TEAM_SIZE;
  pack_row(row < n ? x + row * d : nullptr, d, depth, origin, scale, packed_rows + row * depth,
           row_stats + 2 * row);
}

// The filter on CUDA cores, for small jobs and for rows that float16 cannot separate. Its outputs
// are those of filter_candidates. An ambiguous row has all centers as candidates.
extern "C" __global__ void __launch_bounds__(TILE_THREADS, sizeof(Real) == 4 ? 2 : 1)
    filter_directly(const void* __restrict__ status, const Item* __restrict__ x, int n, int d,
                    const Real* __restrict__ rounded_centers, int k, Real scale, int index_shift,
                    const int* __restrict__ stale_rows, u64* counters,
                    unsigned* __restrict__ candidates, float* __restrict__ slacks) {
  if (get_status(status).stop_reason != RUNNING) return;
  __shared__ DistanceTile<Real>::Shared shared;
  const StaleRows stale(get_status(status), stale_rows, counters, n);
  const DirectBounds<Real> bounds(d, d, get_status(status).rounding_error);
  const int tile_lane = threadIdx.x % TILE_LANES;
  for (int start = blockIdx.x * TILE_SIDE; start < stale.count; start += gridDim.x * TILE_SIDE) {
    const auto get_row = [&](int local) { return x + i64(stale.get_row(start + local)) * d; };
    DistanceTile<Real> tile;
    TopTwo<Real> nearest[TILE_EACH];
    for (int first = 0; first < k; first += TILE_SIDE) {
      tile.compute(shared, get_row, Consecutive<Real>{rounded_centers, first, k, d}, d, first > 0);
#pragma unroll
      for (int j = 0; j < TILE_EACH; ++j) {
        if (first + tile.column(j) >= k) continue;
#pragma unroll
        for (int i = 0; i < TILE_EACH; ++i)
          nearest[i].insert(tile.sums[i][j], first + tile.column(j));
      }
    }
#pragma unroll
    for (int i = 0; i < TILE_EACH; ++i) {
      TopTwo<Real>& top = nearest[i];
#pragma unroll
      for (int step = TILE_LANES / 2; step > 0; step /= 2) {
        top.second = min(top.second, __shfl_xor_sync(ALL_LANES, top.second, step));
        const int index = __shfl_xor_sync(ALL_LANES, top.index, step);
        top.insert(__shfl_xor_sync(ALL_LANES, top.best, step), index);
      }
      const int position = start + tile.row(i);
      if (tile_lane >= QUAD || position >= stale.count) continue;
      const Real slack = bounds.get_slack(top.best, top.second);
      unsigned word = encode_candidates(SLOT_MASK, ALL_SUBTILES, 0, 0);
      if (slack > 0) {
        const int index = top.index / SUBTILE_SIZE >> index_shift;
        word = encode_candidates(1 << get_slot(top.index), 1, index, 0);
        if (tile_lane != get_quad_lane(top.index)) word = 0;
      }
      candidates[static_cast<i64>(position) * QUAD + tile_lane] = word;
      if (tile_lane > 0) continue;
      if (slacks) slacks[stale.get_row(position)] = min(slack * scale, Real(0x1p126));
      if (!(slack > 0)) atomicAdd(counters + RECHECK_COUNT, u64(k));
    }
  }
}

// Yields a row's candidates, in no particular order.
struct CandidateIterator {
  const unsigned* words;
  int k, index_shift, quad_lane, ordinal;
  unsigned slots;

  // Returns -1 after the last.
  __device__ __forceinline__ int get_next() {
    while (quad_lane < QUAD) {
      const CandidateWord word{words[quad_lane], index_shift};
      if (slots) {
        const int slot = __ffs(slots) - 1;
        const int center = get_center_index(word.get_subtile(ordinal - 1), quad_lane, slot);
        slots &= slots - 1;
        if (center < k) return center;
      } else if (ordinal < word.get_subtile_count(k)) {
        slots = word.get_slots();
        ++ordinal;
      } else {
        ordinal = 0;
        ++quad_lane;
      }
    }
    return -1;
  }
};

constexpr int PAIRS_PER_LANE = 4;

// A warp's queue of (row, center) pairs to measure, and its rows' candidate words.
struct Workspace {
  alignas(16) unsigned words[WARP][QUAD];
  int rows[WARP * PAIRS_PER_LANE], centers[WARP * PAIRS_PER_LANE];
  Real distances[WARP * PAIRS_PER_LANE];
};

// The two nearest candidates of each ambiguous lane's row, by direct differences in Real. Lanes
// queue a few pairs each, and teams share the queue evenly.
__device__ __forceinline__ TopTwo<Real> measure_candidates(Workspace& work, bool is_ambiguous,
                                                           int row, const Item* x, int d,
                                                           const Real* centers, int k,
                                                           int index_shift) {
  const int lane = threadIdx.x % WARP;
  CandidateIterator iterator{work.words[lane], k, index_shift, is_ambiguous ? 0 : QUAD, 0, 0};
  TopTwo<Real> nearest;
  for (bool has_more = true; has_more;) {
    int entries[PAIRS_PER_LANE], pair_count = 0;
#pragma unroll
    for (int i = 0; i < PAIRS_PER_LANE; ++i) {
      const int center = iterator.get_next();
      const unsigned queued = __ballot_sync(ALL_LANES, center >= 0);
      entries[i] = center >= 0 ? pair_count + rank_in(queued) : -1;
      if (center >= 0) work.rows[entries[i]] = row, work.centers[entries[i]] = center;
      pair_count += __popc(queued);
      has_more = queued != 0;
    }
    __syncwarp();
    for (int start = 0; start < pair_count; start += TEAMS_PER_WARP) {
      const int entry = start + lane / TEAM_SIZE, valid_entry = min(entry, pair_count - 1);
      const Real squared =
          compute_team_distance<Real>(x + i64(work.rows[valid_entry]) * d,
                                      centers + i64(work.centers[valid_entry]) * d, d, TEAM_SIZE);
      if (entry < pair_count && lane % TEAM_SIZE == 0) work.distances[entry] = squared;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PAIRS_PER_LANE; ++i)
      if (entries[i] >= 0) nearest.insert(work.distances[entries[i]], work.centers[entries[i]]);
    __syncwarp();
  }
  return nearest;
}

// Resolves one row by the reference distance. Lane i takes center i of each candidate subtile.
__device__ __forceinline__ int find_reference_label(const unsigned* words, const Item* row, int d,
                                                    const double* centers, int k, int index_shift) {
  const int lane = threadIdx.x % WARP;
  const CandidateWord word{words[get_quad_lane(lane)], index_shift};
  const int subtile_count = word.get_slots() >> get_slot(lane) & 1 ? word.get_subtile_count(k) : 0;
  double best = Limits<double>::infinity();
  int label = k;
#pragma unroll 1
  for (int ordinal = 0; ordinal < subtile_count; ++ordinal) {
    const int center = word.get_subtile(ordinal) * SUBTILE_SIZE + lane;
    if (center >= k) continue;
    const double squared = compute_reference_distance(row, centers + i64(center) * d, d);
    if (squared < best || (squared == best && center < label)) best = squared, label = center;
  }
  return min(find_warp_argmin(best, label, k), k - 1);
}

// Writes the weighted cost of each of the first `row_count` lanes' rows, a team to a row.
__device__ __forceinline__ void write_row_costs(int row, int label, int row_count, const Item* x,
                                                const double* weights, int d, const double* centers,
                                                const Real* rounded_centers, bool are_centers_exact,
                                                double* row_costs) {
  const int lane = threadIdx.x % WARP;
#pragma unroll 1
  for (int start = 0; start < row_count; start += TEAMS_PER_WARP) {
    const int owner = start + lane / TEAM_SIZE, valid_owner = min(owner, row_count - 1);
    const i64 team_row = __shfl_sync(ALL_LANES, row, valid_owner);
    const i64 center_start = i64(__shfl_sync(ALL_LANES, label, valid_owner)) * d;
    const double squared =
        compute_accurate_distance(x + team_row * d, centers + center_start,
                                  rounded_centers + center_start, are_centers_exact, d, TEAM_SIZE);
    if (owner < row_count && lane % TEAM_SIZE == 0)
      row_costs[team_row] = weights ? weights[team_row] * squared : squared;
  }
}

// A warp moves the values of one unweighted row.
__device__ __forceinline__ void move_row_values(const RowMove<GlobalCells>& move, const Item* row,
                                                int d) {
  constexpr int VALUES_PER_LANE = 4;
#pragma unroll 1
  for (int start = threadIdx.x % WARP; start < d; start += VALUES_PER_LANE * WARP) {
    const Item* const first = row + start;
    Item values[VALUES_PER_LANE];
#pragma unroll
    for (int i = 0; i < VALUES_PER_LANE; ++i)
      values[i] = i == 0 || i * WARP < d - start ? first[i * WARP] : Item{};
    if (move.try_move_values(start, values)) continue;
#pragma unroll 1
    for (int offset = 0; offset < VALUES_PER_LANE * WARP; offset += WARP)
      if (offset < d - start) move.move_value(start + offset, first[offset]);
  }
}

// A warp takes `rows_per_warp` stale rows, a lane each; the whole warp then serves the ambiguous
// rows and the moved ones. It does nothing where the filter left over `max_recheck_count` rechecks.
// A mini-batch step passes `row_costs`, which saves it a launch.
extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 3 : 2)
    refine_candidates(const void* __restrict__ status, const Item* __restrict__ x,
                      const double* __restrict__ weights, int n, int d,
                      const double* __restrict__ centers, const Real* __restrict__ rounded_centers,
                      int k, int index_shift, const int* __restrict__ stale_rows,
                      const u64* __restrict__ counters, u64 max_recheck_count,
                      const unsigned* __restrict__ candidates, int rows_per_warp,
                      int* __restrict__ labels, double* __restrict__ row_costs, u64* sums,
                      int copy_count, int digit_bits, int row_digit_count, int row_exponent,
                      int weight_digit_count, int weight_exponent) {
  const Status state = get_status(status);
  if (state.stop_reason != RUNNING || counters[RECHECK_COUNT] > max_recheck_count) return;
  __shared__ Workspace workspaces[WARPS];
  Workspace& work = workspaces[threadIdx.x / WARP];
  const StaleRows stale(state, stale_rows, counters, n);
  const int lane = threadIdx.x % WARP;
  const i64 start = global_thread() / WARP * rows_per_warp;
  if (start >= stale.count) return;
  const int position = start + lane;
  const bool is_valid = lane < rows_per_warp && position < stale.count;

  Pack<unsigned, QUAD> words = {};
  int row = 0, old_label = -1;
  if (is_valid) {
    words = load_pack<QUAD>(candidates + i64(position) * QUAD);
    row = stale.get_row(position);
    if (state.has_labels) old_label = labels[row];
  }
  int candidate_count = 0, label = -1;
#pragma unroll
  for (int quad_lane = 0; quad_lane < QUAD; ++quad_lane) {
    const CandidateWord word{words.at[quad_lane], index_shift};
    if (!word.bits) continue;
    candidate_count += word.get_candidate_count(k);
    label = get_center_index(word.get_subtile(0), quad_lane, __ffs(word.bits) - 1);
  }
  const bool is_ambiguous = is_valid && candidate_count != 1;
  if (is_ambiguous || (sums && label != old_label))
    for (int column = 0; column < d; column += 128 / sizeof(Item))
      prefetch_line(x + i64(row) * d + column);

  if (__any_sync(ALL_LANES, is_ambiguous)) {
    store_pack<QUAD>(work.words[lane], words);
    const TopTwo<Real> nearest =
        measure_candidates(work, is_ambiguous, row, x, d, rounded_centers, k, index_shift);
    if (is_ambiguous) label = nearest.index;
    const DirectBounds<Real> bounds(d, get_chain_length(d, TEAM_SIZE), state.rounding_error);
    const bool is_tied = is_ambiguous && !(bounds.get_slack(nearest.best, nearest.second) > 0);
    for (unsigned tied = __ballot_sync(ALL_LANES, is_tied); tied; tied &= tied - 1) {
      const int owner = __ffs(tied) - 1;
      const Item* const values = x + i64(__shfl_sync(ALL_LANES, row, owner)) * d;
      const int resolved =
          find_reference_label(work.words[owner], values, d, centers, k, index_shift);
      if (lane == owner) label = resolved;
    }
  }
  const bool is_moved = label != old_label;
  if (is_moved) labels[row] = label;
  if (row_costs)
    write_row_costs(row, label, __popc(__ballot_sync(ALL_LANES, label >= 0)), x, weights, d,
                    centers, rounded_centers, get_status(status).rounding_error == 0, row_costs);
  if (!sums) return;

  const SumLayout layout = SUM_LAYOUT;
  const GlobalCells cells{sums + layout.get_start(blockIdx.x % copy_count, 0)};
  if (is_moved) RowMove<GlobalCells>(cells, layout, old_label, label).move_weight(weights, row);
  for (unsigned moved = __ballot_sync(ALL_LANES, is_moved); moved; moved &= moved - 1) {
    const int owner = __ffs(moved) - 1;
    const i64 moved_row = __shfl_sync(ALL_LANES, row, owner);
    const int source = __shfl_sync(ALL_LANES, old_label, owner);
    const RowMove<GlobalCells> move(cells, layout, source, __shfl_sync(ALL_LANES, label, owner));
    const Item* const values = x + moved_row * d;
    if (!weights) {
      move_row_values(move, values, d);
      continue;
    }
#pragma unroll 1
    for (int column = lane; column < d; column += WARP)
      move.move_product(column, values[column], weights[moved_row]);
  }
}
