// A sum across blocks in a fixed order, within one launch. Each block publishes its part, and
// whichever finishes last adds them up: no block waits.
#ifndef GPUKM_GRID_SUM_CUH
#define GPUKM_GRID_SUM_CUH

#include "common.cuh"

// `parts` has one entry per block. Atomics carry it, because they bypass the first-level cache.
__device__ __forceinline__ void publish_part(u64* parts, double value) {
  value = block_sum(value);
  if (threadIdx.x == 0)
    atomicExch(parts + blockIdx.x, static_cast<u64>(__double_as_longlong(value)));
}

// True in one block, after all have published. `ticket` is 0 before and after the launch.
__device__ __forceinline__ bool is_last_block(unsigned* ticket) {
  __shared__ bool last;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicAdd(ticket, 1u) == gridDim.x * gridDim.y - 1;
    if (last) atomicExch(ticket, 0u);
    __threadfence();
  }
  __syncthreads();
  return last;
}

__device__ __forceinline__ double sum_parts(u64* parts) {
  double sum = 0;
#pragma unroll 4
  for (unsigned block = threadIdx.x; block < gridDim.x; block += blockDim.x)
    sum += __longlong_as_double(static_cast<i64>(atomicOr(parts + block, 0ull)));
  return block_sum(sum);
}

#endif
