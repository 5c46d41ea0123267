// Each query's nearest point in another group, for Ward, centroid and single linkage.
// Bound by the float32 arithmetic of the distance tile, which runs on centred, rounded copies and
// only rules points out. The few that could beat the best so far are measured in float64, each by
// the 16 threads that share the query.
#include "distance_tile.cuh"
#include "neighbor.cuh"

using Tile = DistanceTile<float>;

struct Gathered {
  const float* points;
  const int* slots;
  i64 first, count;
  int d;
  __device__ __forceinline__ int slot(int local) const {
    return first + local < count ? slots[first + local] : -1;
  }
  __device__ __forceinline__ const float* operator()(int local) const {
    return first + local < count ? points + i64(slots[first + local]) * d : nullptr;
  }
};

// The length of one point less another, squared unless `manhattan`, on 16 threads.
__device__ __forceinline__ double measure(const double* left, const double* right, int d,
                                          bool manhattan) {
  double sum = 0;
#pragma unroll 2
  for (int axis = threadIdx.x % TILE_LANES; axis < d; axis += TILE_LANES) {
    const double gap = left[axis] - right[axis];
    sum = manhattan ? sum + fabs(gap) : fma(gap, gap, sum);
  }
  return warp_sum<TILE_LANES>(sum);
}

// Anything within the best cost has a rounded sum of at most base + factor * its share.
// Rounding two points moves their distance by a roundoff of each one's length. The other's length
// is at most the query's plus that distance, whose part goes into the factor.
struct Search {
  int query, group;
  float slack, factor, base;

  __device__ __forceinline__ void tighten(double best_cost, float share, int d, bool manhattan) {
    constexpr float underflow = 0x1p-100f;
    factor = (float(best_cost) + underflow) * (1 + 2 * (d + 16) * Limits<float>::roundoff);
    const float radius = sqrtf(factor * (share + 0.5f));
    base = factor * share + (manhattan ? slack : slack * (2 * radius + slack)) + underflow;
  }

  // A bit for each of this thread's columns that might win. A share of NaN never does.
  __device__ __forceinline__ unsigned passing(const float* sums, const float* shares,
                                              const int* groups) const {
    unsigned bits = 0;
#pragma unroll
    for (int j = 0; j < TILE_EACH; ++j)
      bits |= unsigned(sums[j] <= fmaf(shares[j], factor, base) && groups[j] != group) << j;
    return query < 0 ? 0 : bits;
  }
};

// The column with the least sum among those waiting in 16 threads, or -1.
__device__ __forceinline__ int most_promising(const float* sums, unsigned waiting) {
  unsigned key = ~0u;
#pragma unroll
  for (int j = 0; j < TILE_EACH; ++j)
    if (waiting >> j & 1)
      key = min(key, __float_as_uint(sums[j]) / TILE_SIDE * TILE_SIDE + Tile::column(j));
#pragma unroll
  for (int step = TILE_LANES / 2; step > 0; step /= 2)
    key = min(key, __shfl_xor_sync(ALL_LANES, key, step));
  return key == ~0u ? -1 : int(key % TILE_SIDE);
}

// Block (x, y) takes 64 queries and every gridDim.y-th tile of targets. `found` is
// (queries, gridDim.y, 2).
extern "C" __global__ void __launch_bounds__(TILE_THREADS, 2)
    nearest_in_tiles(const double* __restrict__ points, const float* __restrict__ rounded,
                     const double* __restrict__ center, const double* __restrict__ shares,
                     const int* __restrict__ groups, int d, bool manhattan,
                     const int* __restrict__ queries, i64 n_queries,
                     const int* __restrict__ targets, i64 n_targets, double* __restrict__ found) {
  __shared__ Tile::Shared shared;
  // Each thread's best neighbors change seldom, and would spill from registers.
  __shared__ Neighbor best[TILE_EACH][TILE_THREADS];
  const Gathered rows{rounded, queries, i64(blockIdx.x) * TILE_SIDE, n_queries, d};
  Search searches[TILE_EACH];
#pragma unroll
  for (int i = 0; i < TILE_EACH; ++i) {
    const int query = rows.slot(Tile::row(i)), any = max(query, 0);
    const double length = measure(points + i64(any) * d, center, query < 0 ? 0 : d, manhattan);
    const float slack = 4 * Limits<float>::roundoff * float(manhattan ? length : sqrt(length));
    const float everything = Limits<float>::infinity();
    best[i][threadIdx.x] = Neighbor::none();
    searches[i] = {query, groups[any], slack + 0x1p-100f, everything, everything};
  }

  const i64 start = i64(blockIdx.y) * TILE_SIDE;
  for (i64 first = start; first < n_targets; first += i64(gridDim.y) * TILE_SIDE) {
    const Gathered columns{rounded, targets, first, n_targets, d};
    Tile tile;
    tile.compute(shared, rows, columns, d, first > start, manhattan);
    float column_shares[TILE_EACH];
    int column_groups[TILE_EACH];
#pragma unroll
    for (int j = 0; j < TILE_EACH; ++j) {
      const int slot = columns.slot(Tile::column(j));
      column_shares[j] = slot < 0 ? __int_as_float(0x7fc00000) : float(shares[slot]);
      column_groups[j] = groups[max(slot, 0)];
    }
#pragma unroll
    for (int i = 0; i < TILE_EACH; ++i) {
      Search& search = searches[i];
      unsigned waiting = search.passing(tile.sums[i], column_shares, column_groups);
      while (__any_sync(ALL_LANES, waiting)) {
        const int column = most_promising(tile.sums[i], waiting);
        const int query = max(search.query, 0), other = column < 0 ? 0 : columns.slot(column);
        const double sum = measure(points + i64(query) * d, points + i64(other) * d,
                                   column < 0 ? 0 : d, manhattan);
        if (column < 0) continue;
        best[i][threadIdx.x].consider({sum / (shares[query] + shares[other]), other}, query);
        search.tighten(best[i][threadIdx.x].cost, float(shares[query]), d, manhattan);
        if (column % TILE_LANES == Tile::column(0)) waiting &= ~(1u << column / TILE_LANES);
        waiting &= search.passing(tile.sums[i], column_shares, column_groups);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < TILE_EACH; ++i)
    if (searches[i].query >= 0 && Tile::column(0) == 0)
      best[i][threadIdx.x].write(
          found + 2 * ((rows.first + Tile::row(i)) * gridDim.y + blockIdx.y));
}

// A warp a query.
extern "C" __global__ void __launch_bounds__(WARP)
    nearest_of_parts(const int* __restrict__ queries, const double* __restrict__ parts, int n_parts,
                     double* __restrict__ found) {
  const int query = queries[blockIdx.x];
  Neighbor best = Neighbor::none();
  for (int part = threadIdx.x; part < n_parts; part += WARP)
    best.consider(Neighbor::read(parts + 2 * (i64(blockIdx.x) * n_parts + part)), query);
  best.agree_across_warp(query);
  if (threadIdx.x == 0) best.write(found + 2 * i64(blockIdx.x));
}

// A warp a merge, given as its kept and absorbed slots and their sizes.
extern "C" __global__ void __launch_bounds__(WARP)
    merge_means(double* __restrict__ points, float* __restrict__ rounded,
                const double* __restrict__ center, double* __restrict__ shares, int d, bool ward,
                const i64* __restrict__ merges) {
  const i64* merge = merges + 4 * i64(blockIdx.x);
  const i64 kept = merge[0], absorbed = merge[1];
  const double size = merge[2] + merge[3], pull = merge[3] / size;
  for (int axis = threadIdx.x; axis < d; axis += WARP) {
    const double old = points[kept * d + axis];
    const double mean = old + (points[absorbed * d + axis] - old) * pull;
    points[kept * d + axis] = mean;
    rounded[kept * d + axis] = mean - center[axis];
  }
  if (threadIdx.x > 0) return;
  if (ward) shares[kept] = 0.5 / size;
  shares[absorbed] = __longlong_as_double(0x7ff8000000000000LL);
}
