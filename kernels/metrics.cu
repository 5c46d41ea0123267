// Pairwise distances, and their sums by cluster, by direct differences. The sums are bound by
// arithmetic; the matrix is too, except at small d, where writing it is the limit.
#include "distance_pairs.cuh"

using Real = REAL;
constexpr int RESIDENT_BLOCKS = 8 / sizeof(Real);  // More would spill registers.

struct MeasureDirectly {
  template <class Output>
  __device__ __forceinline__ void operator()(const TilePair<Real>& pair, i64, i64,
                                             Output& output) const {
    visit_quadrants(pair, [&](Quadrant quadrant, unsigned mask) {
      measure_quadrant(pair, quadrant, mask, true, output);
    });
  }
};

extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT_BLOCKS)
    fill_matrix_directly(const Real* __restrict__ x, i64 row_count, const Real* __restrict__ points,
                         i64 point_count, int d, int metric, bool is_symmetric, i64 first_block,
                         Real* __restrict__ matrix) {
  fill_matrix_block<Real>({x, row_count, points, point_count, d, metric, is_symmetric},
                          first_block + blockIdx.x, matrix, MeasureDirectly());
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS, RESIDENT_BLOCKS)
    sum_pieces_directly(const Real* __restrict__ x, i64 row_count, const Real* __restrict__ points,
                        i64 point_count, int d, int metric, bool is_symmetric, i64 first_block,
                        const i64* __restrict__ tile_starts, const i64* __restrict__ piece_starts,
                        int piece_count, double* __restrict__ piece_sums) {
  add_piece_block<Real>({x, row_count, points, point_count, d, metric, is_symmetric},
                        first_block + blockIdx.x, tile_starts, piece_starts, piece_count,
                        piece_sums, MeasureDirectly());
}

// Cluster c is made of pieces cluster_starts[c] to cluster_starts[c + 1].
extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    add_pieces(const double* __restrict__ piece_sums, const i64* __restrict__ cluster_starts, i64 k,
               i64 point_count, double* __restrict__ cluster_sums) {
  for (i64 index = global_thread(); index < k * point_count; index += global_threads()) {
    const i64 cluster = index / point_count, point = index % point_count;
    double total = 0;
    for (i64 piece = cluster_starts[cluster]; piece < cluster_starts[cluster + 1]; ++piece)
      total += piece_sums[piece * point_count + point];
    cluster_sums[index] = total;
  }
}
