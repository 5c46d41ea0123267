// Squared or Manhattan distances between 64 rows and 64 columns, by direct differences.
// Bound by arithmetic: a thread makes 8 vector loads from shared memory per 128 operations.
// A result errs by at most (d + 2) roundoffs of itself, whatever the data's origin, and its bits
// depend only on its two points.
#ifndef GPUKM_DISTANCE_TILE_CUH
#define GPUKM_DISTANCE_TILE_CUH

#include "common.cuh"

constexpr int TILE_THREADS = 256;
constexpr int TILE_SIDE = 64;
constexpr int TILE_EACH = 4;    // A thread holds 4 x 4 distances.
constexpr int TILE_LANES = 16;  // The threads that share rows are half of a warp.

// Up to 64 consecutive points of a row-major array, from `first`. A gather needs only another
// type with this operator, which gives null past the end.
template <class Item>
struct Consecutive {
  const Item* points;
  i64 first, count;
  int d;
  __device__ __forceinline__ const Item* operator()(int local) const {
    return first + local < count ? points + (first + local) * d : nullptr;
  }
};

template <class Real>
struct DistanceTile {
  static constexpr int VECTOR = 16 / sizeof(Real);
  static constexpr int DEPTH = 128 / sizeof(Real);
  static constexpr int STRIDE = DEPTH + VECTOR;  // Puts eight rows' vectors in distinct banks.
  typedef Real Slab[TILE_SIDE][STRIDE];
  struct alignas(16) Shared {
    Slab rows, columns;
  };

  // Between row(i) and column(j). A missing point counts as the origin: callers must mask it.
  Real sums[TILE_EACH][TILE_EACH];

  static __device__ __forceinline__ int row(int i) {
    return threadIdx.x / TILE_LANES + i * TILE_LANES;
  }
  static __device__ __forceinline__ int column(int j) {
    return threadIdx.x % TILE_LANES + j * TILE_LANES;
  }

  // The whole block must call it. `same_rows` promises the rows of the previous call.
  template <class Rows, class Columns>
  __device__ __forceinline__ void compute(Shared& shared, Rows rows, Columns columns, int d,
                                          bool same_rows, bool manhattan = false) {
    if (manhattan)
      sweep<true>(shared, rows, columns, d, same_rows);
    else
      sweep<false>(shared, rows, columns, d, same_rows);
  }

 private:
  template <bool MANHATTAN, class Rows, class Columns>
  __device__ __forceinline__ void sweep(Shared& shared, Rows rows, Columns columns, int d,
                                        bool same_rows) {
#pragma unroll
    for (int i = 0; i < TILE_EACH * TILE_EACH; ++i) sums[i / TILE_EACH][i % TILE_EACH] = 0;
    for (int first = 0; first < d; first += DEPTH) {
      __syncthreads();
      if (!same_rows || d > DEPTH) stage(shared.rows, rows, first, d);
      stage(shared.columns, columns, first, d);
      __syncthreads();
      const int depth = min(d - first, DEPTH);
#pragma unroll 2
      for (int at = 0; at < depth; at += VECTOR) accumulate<MANHATTAN>(shared, at);
    }
  }

  template <class Points>
  static __device__ __forceinline__ void stage(Slab& slab, Points points, int first, int d) {
    const int at = threadIdx.x % DEPTH;
    if (first + at / VECTOR * VECTOR >= d) return;
#pragma unroll
    for (int pass = 0; pass < TILE_SIDE * DEPTH / TILE_THREADS; ++pass) {
      const int local = pass * (TILE_THREADS / DEPTH) + threadIdx.x / DEPTH;
      const auto* point = points(local);
      slab[local][at] = point && first + at < d ? convert<Real>(point[first + at]) : Real(0);
    }
  }

  template <bool MANHATTAN>
  __device__ __forceinline__ void accumulate(const Shared& shared, int at) {
    Pack<Real, VECTOR> left[TILE_EACH];
#pragma unroll
    for (int i = 0; i < TILE_EACH; ++i) left[i] = load_pack<VECTOR>(&shared.rows[row(i)][at]);
#pragma unroll
    for (int j = 0; j < TILE_EACH; ++j) {
      const Pack<Real, VECTOR> right = load_pack<VECTOR>(&shared.columns[column(j)][at]);
#pragma unroll
      for (int i = 0; i < TILE_EACH; ++i)
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) {
          const Real gap = left[i].at[v] - right.at[v];
          sums[i][j] = MANHATTAN ? sums[i][j] + fabs(gap) : fma(gap, gap, sums[i][j]);
        }
    }
  }
};

#endif
