// Types, limits and ordered reductions that every kernel shares.
#ifndef GPUKM_COMMON_CUH
#define GPUKM_COMMON_CUH

#include "ptx.cuh"

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned char u8;

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xffffffffu;

template <class T>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float roundoff = 0x1p-24f;  // Relative error of one operation.
  static constexpr float largest = 0x1.fffffep127f;
  static constexpr float tiny = 0x1p-126f;  // Smaller results are flushed to zero.
  static __device__ __forceinline__ float infinity() { return __int_as_float(0x7f800000); }
};

template <>
struct Limits<double> {
  static constexpr double roundoff = 0x1p-53;
  static constexpr double largest = 0x1.fffffffffffffp1023;
  static constexpr double tiny = 0x1p-1022;
  static __device__ __forceinline__ double infinity() {
    return __longlong_as_double(0x7ff0000000000000LL);
  }
};

template <class To, class From>
__device__ __forceinline__ To convert(From value) {
  return static_cast<To>(value);
}

template <class To>
__device__ __forceinline__ To convert(half value) {
  return static_cast<To>(half_to_float(value));
}

template <>
__device__ __forceinline__ double convert<double, float>(float value) {
  return float_to_double(value);
}

template <>
__device__ __forceinline__ float convert<float, double>(double value) {
  return double_to_float(value);
}

template <>
__device__ __forceinline__ half convert<half, double>(double value) {
  return float_to_half(static_cast<float>(value));
}

// The type that rows stored as Item are computed in.
template <class Item>
struct Precision {
  typedef Item type;
};
template <>
struct Precision<half> {
  typedef float type;
};
template <class Item>
using RealOf = typename Precision<Item>::type;

// N values that move as one load or store of up to 16 bytes. The address must be aligned to that.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T at[N];
};

template <int N, class T>
__device__ __forceinline__ Pack<T, N> load_pack(const T* address) {
  return *reinterpret_cast<const Pack<T, N>*>(address);
}

template <int N, class T>
__device__ __forceinline__ void store_pack(T* address, const Pack<T, N>& values) {
  *reinterpret_cast<Pack<T, N>*>(address) = values;
}

__device__ __forceinline__ i64 global_thread() {
  return static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
}

__device__ __forceinline__ i64 global_threads() { return static_cast<i64>(gridDim.x) * blockDim.x; }

// How many of the lanes below this one are set in a ballot.
__device__ __forceinline__ int rank_in(unsigned ballot) {
  return __popc(ballot & ((1u << threadIdx.x % WARP) - 1));
}

// Over each run of LANES lanes. All get the same bits: each step adds the same pair on both sides.
template <int LANES = WARP, class T>
__device__ __forceinline__ T warp_sum(T value) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <class T>
__device__ __forceinline__ T warp_max(T value) {
#pragma unroll
  for (int step = WARP / 2; step > 0; step /= 2)
    value = max(value, __shfl_xor_sync(ALL_LANES, value, step));
  return value;
}

// The sum over a one-dimensional block of whole warps, in a fixed order. All threads must call
// it, and all get the result.
template <class T>
__device__ __forceinline__ T block_sum(T value) {
  __shared__ T warp_sums[WARP];
  value = warp_sum(value);
  __syncthreads();  // An earlier call may still be reading.
  if (threadIdx.x % WARP == 0) warp_sums[threadIdx.x / WARP] = value;
  __syncthreads();
  T total = 0;
  for (unsigned warp = 0; warp < blockDim.x / WARP; ++warp) total += warp_sums[warp];
  return total;
}

#endif
