// Reductions over a block of THREADS threads, in a fixed order.
#ifndef GPUKM_BLOCK_REDUCTIONS_CUH
#define GPUKM_BLOCK_REDUCTIONS_CUH

#include "common.cuh"

// All threads must call it, and all get the result.
template <int THREADS>
__device__ __forceinline__ double block_maximum(double value) {
  __shared__ double warp_maxima[THREADS / WARP];
  value = warp_max(value);
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % WARP == 0) warp_maxima[threadIdx.x / WARP] = value;
  __syncthreads();
  for (int warp = 0; warp < THREADS / WARP; ++warp) value = max(value, warp_maxima[warp]);
  return value;
}

// Thread group * owner_count + owner holds partial sums for `owner`. Threads from
// group_count * owner_count on hold none.
template <int THREADS>
struct GroupedSums {
  static constexpr int BUFFER_PITCH = THREADS + 1;
  int owner_count, group_count, owner, group;

  __device__ __forceinline__ GroupedSums(int owners, int max_group_count) {
    owner_count = owners;
    group_count = min(THREADS / owners, max_group_count);
    owner = threadIdx.x % owners;
    group = threadIdx.x / owners;
  }

  // Adds `unit` times the totals of COUNT sums to target[value][owner], or stores that if
  // `is_first`. `buffer` holds COUNT * BUFFER_PITCH values. All threads must call it.
  template <int COUNT, class Sum>
  __device__ __forceinline__ void flush(const Sum* sums, double unit, bool is_first, Sum* buffer,
                                        double* target) const {
    constexpr int LOADS_IN_FLIGHT = COUNT >= 32 ? 8 : 4;
    __syncthreads();
#pragma unroll
    for (int value = 0; value < COUNT; ++value)
      buffer[value * BUFFER_PITCH + threadIdx.x] = sums[value];
    __syncthreads();
    buffer += owner;
    target += owner;
    auto add_terms = [&](int value, int first, int end, int step) {
      Sum total = 0;
#pragma unroll 1
      for (int term = first; term < end; term += step)
        total += buffer[value * BUFFER_PITCH + term * owner_count];
      return total;
    };
    // With more groups than sums, several groups first share each sum.
    int term_count = group_count;
    if (group_count >= 2 * COUNT) {
      term_count = group_count / COUNT;
      const int value = group % COUNT, part = group / COUNT;
      if (part < term_count)
        buffer[value * BUFFER_PITCH + part * owner_count] =
            add_terms(value, part, group_count, term_count);
      __syncthreads();
    }
    if (group >= group_count) return;
#pragma unroll 1
    for (int first = group; first < COUNT; first += LOADS_IN_FLIGHT * group_count) {
      double previous[LOADS_IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        const int value = first + i * group_count;
        previous[i] = !is_first && value < COUNT ? target[value * owner_count] : 0;
      }
#pragma unroll
      for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
        const int value = first + i * group_count;
        if (value >= COUNT) break;
        const double total = convert<double>(add_terms(value, 0, term_count, 1));
        target[value * owner_count] = fma(unit, total, previous[i]);
      }
    }
  }
};

#endif
