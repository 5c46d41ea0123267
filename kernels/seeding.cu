// Choosing rows: weighted draws, greedy k-means++, farthest-first seeds, and the highest scores.
#include "grid_sum.cuh"
#include "row_distance.cuh"

using Item = ITEM;
using Real = REAL;
constexpr int THREADS = 256, WARPS = THREADS / WARP;
constexpr int FAN_OUT_BITS = 8, FAN_OUT = 1 << FAN_OUT_BITS;  // Children of a node of a MassTree.

// The sum of get_mass(0) to get_mass(count - 1), by a whole warp.
template <class GetMass>
__device__ __forceinline__ double sum_masses(GetMass get_mass, int count) {
  double sum = 0;
#pragma unroll 8
  for (int i = threadIdx.x % WARP; i < count; i += WARP) sum += get_mass(i);
  return warp_sum(sum);
}

// The first index at which the running sum of the masses exceeds `target`, by a whole warp, which
// narrows the range 32-fold per round. It only ever returns an index with mass, whatever rounding
// does to the target. `target` is reduced by the mass before that index.
template <class GetMass>
__device__ __forceinline__ int search_masses(GetMass get_mass, int count, double& target) {
  const int lane = threadIdx.x % WARP;
  int start = 0;
  while (true) {
    const int span = (count + WARP - 1) / WARP, end = min((lane + 1) * span, count);
    double mass = 0;
#pragma unroll 8
    for (int i = lane * span; i < end; ++i) mass += get_mass(start + i);
    double running = mass;
#pragma unroll
    for (int step = 1; step < WARP; step *= 2) {
      const double below = __shfl_up_sync(ALL_LANES, running, step);
      if (lane >= step) running += below;
    }
    const unsigned with_mass = __ballot_sync(ALL_LANES, mass > 0);
    const unsigned beyond = __ballot_sync(ALL_LANES, mass > 0 && running > target);
    const int chosen = beyond ? __ffs(beyond) - 1 : max(WARP - 1 - __clz(with_mass), 0);
    const double before = __shfl_sync(ALL_LANES, running, max(chosen - 1, 0));
    if (chosen > 0) target -= before;
    start += chosen * span;
    if (span == 1) return start;
    count = min(span, count - chosen * span);
  }
}

// The first index of the largest of get_score(0) to get_score(count - 1), by a whole warp.
template <class GetScore>
__device__ __forceinline__ int find_first_max(GetScore get_score, int count) {
  double largest = -Limits<double>::infinity();
  int index = 0;
#pragma unroll 8
  for (int i = threadIdx.x % WARP; i < count; i += WARP)
    if (const double score = get_score(i); score > largest) largest = score, index = i;
  return find_warp_argmin(-largest, index, count);
}

// Each node holds two masses: by distance, and by weight alone for when the first are all 0. The
// leaves are the rows; the levels above them lie one after another in `nodes`.
struct MassTree {
  const double *weights, *closest;
  double floor;
  i64 n;
  const double* nodes;

  __device__ __forceinline__ i64 get_width(int level) const {
    return ((n - 1) >> FAN_OUT_BITS * level) + 1;
  }
  __device__ __forceinline__ i64 get_start(int level) const {
    i64 start = 0;
    for (int lower = 1; lower < level; ++lower) start += get_width(lower);
    return start;
  }
  __device__ __forceinline__ double get_density(i64 row, bool by_weight) const {
    return closest && !by_weight ? closest[row] + floor : 1;
  }
  // A function from a child's index to its mass, for the children at `level` of node `parent`.
  __device__ __forceinline__ auto get_children(int level, i64 parent, bool by_weight) const {
    const i64 width = get_width(level), start = get_start(level);
    return [=, *this](int child) -> double {
      const i64 index = parent * FAN_OUT + child;
      if (index >= width) return 0;
      if (level > 0) return nodes[2 * (start + index) + by_weight];
      return get_density(index, by_weight) * (weights ? weights[index] : 1);
    };
  }
};

// A warp per node of `level`.
extern "C" __global__ void __launch_bounds__(THREADS)
    build_mass_level(const double* weights, const double* closest, double floor, i64 n,
                     double* nodes, int level) {
  const MassTree tree{weights, closest, floor, n, nodes};
  const i64 node = global_thread() / WARP;
  if (node >= tree.get_width(level)) return;
  const Pack<double, 2> masses{{sum_masses(tree.get_children(level - 1, node, false), FAN_OUT),
                                sum_masses(tree.get_children(level - 1, node, true), FAN_OUT)}};
  if (threadIdx.x % WARP == 0) store_pack<2>(nodes + 2 * (tree.get_start(level) + node), masses);
}

// A warp per draw.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    draw_rows(const double* weights, const double* closest, double floor, i64 n,
              const double* nodes, int top_level, const double* uniforms, i64 draw_count, i64* rows,
              double* importance_weights) {
  const MassTree tree{weights, closest, floor, n, nodes};
  const i64 draw = global_thread() / WARP;
  if (draw >= draw_count) return;
  const bool by_weight = sum_masses(tree.get_children(top_level, 0, false), FAN_OUT) == 0;
  const double total = sum_masses(tree.get_children(top_level, 0, by_weight), FAN_OUT);
  double target = uniforms[draw] * total;
  i64 node = 0;
  for (int level = top_level; level >= 0; --level)
    node =
        node * FAN_OUT + search_masses(tree.get_children(level, node, by_weight), FAN_OUT, target);
  if (threadIdx.x % WARP > 0) return;
  rows[draw] = node;
  importance_weights[draw] = total / tree.get_density(node, by_weight);
}

// A team of lanes measures ROWS_PER_TEAM rows against one trial per lane.
constexpr int TEAM_BITS = 3, TEAM_SIZE = 1 << TEAM_BITS;
static_assert(TEAM_SIZE == WARPS, "Each warp draws the trial of one lane of a team.");
constexpr int ROWS_PER_TEAM = sizeof(Real) == 4 ? 4 : 2;
constexpr int ROWS_PER_PASS = THREADS / TEAM_SIZE * ROWS_PER_TEAM;

// Lane t of the team gets the squared distances from its rows to points[t], for t < point_count.
__device__ __forceinline__ void measure_trials(Real (&result)[ROWS_PER_TEAM],
                                               const Item* const (&rows)[ROWS_PER_TEAM],
                                               const Item* const* points, int point_count, int d) {
  Real squared[TEAM_SIZE][ROWS_PER_TEAM] = {};
  for_team_columns<1>(d, TEAM_SIZE, [&](auto width, int column) {
    constexpr int N = decltype(width)::value;
    Pack<Item, N> values[ROWS_PER_TEAM];
#pragma unroll
    for (int i = 0; i < ROWS_PER_TEAM; ++i) values[i] = load_pack<N>(rows[i] + column);
#pragma unroll
    for (int t = 0; t < TEAM_SIZE; ++t) {
      if (t >= point_count) continue;
      const Pack<Item, N> point = load_pack<N>(points[t] + column);
#pragma unroll
      for (int i = 0; i < ROWS_PER_TEAM; ++i)
#pragma unroll
        for (int v = 0; v < N; ++v) {
          const Real difference = convert<Real>(values[i].at[v]) - convert<Real>(point.at[v]);
          squared[t][i] = fma(difference, difference, squared[t][i]);
        }
    }
  });
  // Each round halves the trials that a lane holds, and adds its partner's share of those.
#pragma unroll
  for (int round = 1; round <= TEAM_BITS; ++round) {
    const int step = TEAM_SIZE >> round;
    const bool is_upper = threadIdx.x & step;
#pragma unroll
    for (int t = 0; t < TEAM_SIZE / 2; ++t)
#pragma unroll
      for (int i = 0; i < ROWS_PER_TEAM; ++i) {
        if (t >= step) continue;
        const Real lower = squared[t][i], upper = squared[t + step][i];
        const Real received = __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, step);
        squared[t][i] = (is_upper ? upper : lower) + received;
      }
  }
#pragma unroll
  for (int i = 0; i < ROWS_PER_TEAM; ++i) result[i] = squared[0][i];
}

// One step of seeding. A launch picks the best of the previous launch's trials as a seed, draws the
// next trials, and measures them; the `next_` arguments of one launch are the inputs of the next.
//
// Block (x, y) has `span` consecutive rows and trials 8 y to 8 y + 7. Every block repeats the
// choice and its draws, which costs less than a second launch. For each trial, `closest` (trials,
// n) has the rows' squared distances to the nearest seed if it were added, and `span_scores`
// (trials, gridDim.x) their weighted sums, which are also the masses of the next draws. `uniforms`
// is (steps, trials), and `rows_by_weight` has the rows that they draw by weight alone: for step 0,
// and for when every row lies on a seed.
//
// Without `uniforms` there is one trial, the row farthest from the seeds, and scores are maxima.
extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Real) == 4 ? 2 : 1)
    add_seed(const Item* __restrict__ x, const double* __restrict__ weights, int n, int d, int span,
             int k, int trial_count, const double* __restrict__ uniforms,
             const i64* __restrict__ rows_by_weight, const int* __restrict__ step_index,
             const int* __restrict__ trial_rows, const double* __restrict__ closest,
             const double* __restrict__ span_scores, int* __restrict__ next_step_index,
             int* __restrict__ next_trial_rows, double* __restrict__ next_closest,
             double* __restrict__ next_span_scores, i64* __restrict__ seeds) {
  __shared__ double warp_costs[WARPS], warp_scores[WARPS][TEAM_SIZE];
  __shared__ int warp_trials[WARPS], point_rows[TEAM_SIZE];
  __shared__ const Item* points[TEAM_SIZE];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, span_count = gridDim.x;
  const int step = *step_index;
  const bool is_farthest_first = !uniforms;
  const auto get_score = [&](int row, double squared) {
    const double weight = weights ? weights[row] : 1;
    return is_farthest_first ? (weight > 0 ? squared : -1) : weight * squared;
  };

  double cost = Limits<double>::infinity();
  int winner = 0;
  for (int trial = warp; trial < trial_count && step > 0; trial += WARPS) {
    const double* const scores = span_scores + trial * span_count;
    const double total = sum_masses([&](int i) { return scores[i]; }, span_count);
    if (total < cost) cost = total, winner = trial;
  }
  if (lane == 0) warp_costs[warp] = cost, warp_trials[warp] = winner;
  __syncthreads();
  winner = find_warp_argmin(warp_costs[lane % WARPS], warp_trials[lane % WARPS], trial_count);
  cost = warp_costs[winner % WARPS];
  closest += static_cast<i64>(winner) * n;
  if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
    if (step > 0) seeds[step - 1] = trial_rows[winner];
    *next_step_index = step + 1;
  }
  if (step == k) return;

  const int first_trial = blockIdx.y * TEAM_SIZE;
  const int point_count = min(trial_count - first_trial, TEAM_SIZE);
  if (warp < point_count) {
    const i64 draw = static_cast<i64>(step) * trial_count + first_trial + warp;
    const auto get_span_score = [&](int i) { return span_scores[winner * span_count + i]; };
    int row;
    if (step == 0 || (!is_farthest_first && cost == 0)) {
      row = rows_by_weight[draw];
    } else {
      double target = is_farthest_first ? 0 : uniforms[draw] * cost;
      const int start =
          span * (is_farthest_first ? find_first_max(get_span_score, span_count)
                                    : search_masses(get_span_score, span_count, target));
      const auto get_row_score = [&](int i) { return get_score(start + i, closest[start + i]); };
      const int row_count = min(span, n - start);
      row = start + (is_farthest_first ? find_first_max(get_row_score, row_count)
                                       : search_masses(get_row_score, row_count, target));
    }
    if (lane == 0) {
      point_rows[warp] = row;
      points[warp] = x + static_cast<i64>(row) * d;
      if (blockIdx.x == 0) next_trial_rows[first_trial + warp] = row;
    }
  }
  __syncthreads();

  const int point = threadIdx.x % TEAM_SIZE, start = blockIdx.x * span, end = min(start + span, n);
  const auto combine = [&](double a, double b) { return is_farthest_first ? max(a, b) : a + b; };
  double score = is_farthest_first ? -1 : 0;
  for (int pass_start = start; pass_start < end; pass_start += ROWS_PER_PASS) {
    const int first_row = pass_start + threadIdx.x / TEAM_SIZE * ROWS_PER_TEAM;
    const Item* rows[ROWS_PER_TEAM];
#pragma unroll
    for (int i = 0; i < ROWS_PER_TEAM; ++i)
      rows[i] = x + static_cast<i64>(min(first_row + i, end - 1)) * d;
    Real approximate[ROWS_PER_TEAM];
    measure_trials(approximate, rows, points, point_count, d);
    double previous[ROWS_PER_TEAM];
#pragma unroll
    for (int i = 0; i < ROWS_PER_TEAM; ++i)
      previous[i] = step > 0 ? closest[min(first_row + i, end - 1)] : Limits<double>::infinity();
#pragma unroll
    for (int i = 0; i < ROWS_PER_TEAM; ++i) {
      const int row = first_row + i;
      if (row >= end || point >= point_count) continue;
      double squared = approximate[i];
      if (!is_in_safe_range(approximate[i]) && row != point_rows[point])
        squared = compute_reference_distance(rows[i], points[point], d);
      squared = min(squared, previous[i]);
      next_closest[static_cast<i64>(first_trial + point) * n + row] = squared;
      score = combine(score, get_score(row, squared));
    }
  }
#pragma unroll
  for (int step = TEAM_SIZE; step < WARP; step *= 2)
    score = combine(score, __shfl_xor_sync(ALL_LANES, score, step));
  if (lane < TEAM_SIZE) warp_scores[warp][lane] = score;
  __syncthreads();
  if (threadIdx.x >= point_count) return;
  for (int other = 1; other < WARPS; ++other) score = combine(score, warp_scores[other][point]);
  next_span_scores[(first_trial + point) * span_count + blockIdx.x] = score;
}

// Writes entry `rank` of `top_scores` and `top_rows`: the highest score below the previous entry
// and above `floor` among rows with weight, and its first row. The score is `floor` if there is
// none. Blocks take `span` consecutive rows each, and `block_results` has two entries per block.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    find_next_highest(const double* __restrict__ scores, const double* __restrict__ weights, i64 n,
                      int span, double floor, int rank, const double* __restrict__ previous_score,
                      double* top_scores, i64* top_rows, u64* block_results,
                      unsigned* finished_block_count) {
  __shared__ double warp_scores[WARPS];
  __shared__ i64 warp_rows[WARPS];
  const double ceiling = previous_score ? *previous_score : Limits<double>::infinity();
  const auto get_score = [&](i64 row) {
    const bool is_eligible = row < n && scores[row] < ceiling && (!weights || weights[row] > 0);
    return is_eligible ? max(scores[row], floor) : floor;
  };
  const int warp = threadIdx.x / WARP, warp_span = span / WARPS;
  const i64 start = global_thread() / WARP * warp_span;
  const i64 row = start + find_first_max([&](int i) { return get_score(start + i); }, warp_span);
  if (threadIdx.x % WARP == 0) warp_scores[warp] = get_score(row), warp_rows[warp] = row;
  __syncthreads();
  const int best_warp = find_first_max([&](int i) { return warp_scores[i]; }, WARPS);
  if (threadIdx.x == 0) {
    atomicExch(block_results + 2 * blockIdx.x, u64(__double_as_longlong(warp_scores[best_warp])));
    atomicExch(block_results + 2 * blockIdx.x + 1, u64(warp_rows[best_warp]));
  }
  if (!is_last_block(finished_block_count) || warp > 0) return;
  const auto get_block_score = [&](int i) {
    return __longlong_as_double(atomicOr(block_results + 2 * i, 0ull));
  };
  const int best_block = find_first_max(get_block_score, gridDim.x);
  if (threadIdx.x > 0) return;
  top_scores[rank] = get_block_score(best_block);
  top_rows[rank] = atomicOr(block_results + 2 * best_block + 1, 0ull);
}
