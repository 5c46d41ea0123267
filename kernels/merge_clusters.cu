// Searching and updating a stored (n, n) matrix of costs. Bound by memory bandwidth.
// `targets` lists the live slots, and some absorbed ones, whose columns hold infinity.
#include "neighbor.cuh"

constexpr int THREADS = 256;

// A block a query.
extern "C" __global__ void __launch_bounds__(THREADS)
    nearest_in_rows(const double* __restrict__ costs, i64 n, const int* __restrict__ queries,
                    const int* __restrict__ targets, i64 n_targets, double* __restrict__ found) {
  __shared__ Neighbor of_warps[THREADS / WARP];
  const int query = queries[blockIdx.x];
  Neighbor best = Neighbor::none();
#pragma unroll 4
  for (i64 at = threadIdx.x; at < n_targets; at += blockDim.x) {
    const int other = targets[at];
    if (other != query) best.consider({costs[query * n + other], other}, query);
  }
  best.agree_across_warp(query);
  if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = best;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (unsigned warp = 1; warp < blockDim.x / WARP; ++warp) best.consider(of_warps[warp], query);
  best.write(found + 2 * i64(blockIdx.x));
}

// Combines each merge's two rows or, in a second launch, its two columns. A merge is its kept and
// absorbed slots and their sizes. Neighbouring threads stay within a row either way.
extern "C" __global__ void __launch_bounds__(THREADS)
    combine(double* __restrict__ costs, i64 n, bool average, bool columns,
            const i64* __restrict__ merges, i64 n_merges, const int* __restrict__ targets,
            i64 n_targets) {
  for (i64 item = global_thread(); item < n_merges * n_targets; item += global_threads()) {
    const i64* merge = merges + 4 * (columns ? item % n_merges : item / n_targets);
    const i64 other = targets[columns ? item / n_merges : item % n_targets];
    double& kept = costs[columns ? other * n + merge[0] : merge[0] * n + other];
    double& absorbed = costs[columns ? other * n + merge[1] : merge[1] * n + other];
    const double first = merge[2], second = merge[3];
    kept = average ? (first * kept + second * absorbed) / (first + second) : max(kept, absorbed);
    if (columns) absorbed = Limits<double>::infinity();
  }
}
