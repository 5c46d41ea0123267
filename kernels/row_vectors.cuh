// Vector loads from rows whose length need not be a multiple of the vector's.
#ifndef GPUKM_ROW_VECTORS_CUH
#define GPUKM_ROW_VECTORS_CUH

#include "common.cuh"

// Sets values[i] to x[rows[i], column : column + N], with zeros from index d on. `column` is a
// multiple of N, and x is an (n, d) array that is aligned to 16 bytes if N divides d. The loads
// follow one branch, so that they are all in flight at once.
template <int N, int COUNT, class T, class Index>
__device__ __forceinline__ void gather_columns(const T* __restrict__ x, const Index (&rows)[COUNT],
                                               int column, int d, Pack<T, N> (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = {};
  if (column >= d) return;
  x += column;
  if (d % N == 0) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) values[i] = load_pack<N>(x + static_cast<i64>(rows[i]) * d);
    return;
  }
#pragma unroll
  for (int index = 0; index < COUNT * N; ++index) {
    const int i = index / N, v = index % N;
    if (column + v < d) values[i].at[v] = x[static_cast<i64>(rows[i]) * d + v];
  }
}

// The same for one row.
template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_columns(const T* __restrict__ row, int column, int d) {
  const int first[1] = {0};
  Pack<T, N> values[1];
  gather_columns(row, first, column, d, values);
  return values[0];
}

#endif
