// Casting, checking and gathering rows. Each kernel is one pass, bound by memory.
#include "common.cuh"

using Item = ITEM;
constexpr int THREADS = 256;

template <class T>
__device__ __forceinline__ double number_at(const u8* address) {
  return convert<double>(*reinterpret_cast<const T*>(address));
}

// `kind` and `size` are those of a NumPy dtype. 'V' is bfloat16, the upper half of a float.
__device__ __forceinline__ double read_number(const u8* at, int kind, int size) {
  if (kind == 'V') {
    const unsigned bits = *reinterpret_cast<const unsigned short*>(at);
    return convert<double>(__uint_as_float(bits << 16));
  }
  if (kind == 'f')
    return size == 8   ? number_at<double>(at)
           : size == 4 ? number_at<float>(at)
                       : number_at<half>(at);
  if (size == 1) return kind == 'i' ? number_at<signed char>(at) : number_at<u8>(at);
  if (size == 2) return kind == 'i' ? number_at<short>(at) : number_at<unsigned short>(at);
  if (size == 4) return kind == 'i' ? number_at<int>(at) : number_at<unsigned>(at);
  return kind == 'i' ? number_at<i64>(at) : number_at<u64>(at);
}

// The first value lies `origin` bytes into `source`, because strides may be negative.
extern "C" __global__ void __launch_bounds__(THREADS)
    cast_rows(const u8* __restrict__ source, i64 origin, i64 row_stride, i64 column_stride,
              int kind, int size, i64 n, int d, Item* __restrict__ out) {
  for (i64 at = global_thread(); at < n * d; at += global_threads()) {
    const u8* value = source + origin + at / d * row_stride + at % d * column_stride;
    out[at] = convert<Item>(read_number(value, kind, size));
  }
}

__device__ __forceinline__ unsigned get_bits(half value) { return value.bits; }
__device__ __forceinline__ unsigned get_bits(float value) { return __float_as_uint(value); }
__device__ __forceinline__ u64 get_bits(double value) { return __double_as_longlong(value); }

// Magnitudes order as their bits do, with infinity and NaN last. `result` starts as zeros, and gets
// the bits of the largest magnitude, the negated bits of the smallest one that is not 0, and a
// checksum. `x` is aligned to 16 bytes where `is_aligned`.
extern "C" __global__ void __launch_bounds__(THREADS)
    measure_value_range(const Item* __restrict__ x, i64 count, bool is_aligned, u64* result) {
  using Bits = decltype(get_bits(Item{}));
  constexpr int N = 16 / sizeof(Item);
  constexpr Bits MAGNITUDE_MASK = (Bits(1) << (8 * sizeof(Item) - 1)) - 1;
  Bits largest = 0, negated_smallest = 0, checksum = 0;
  const auto insert = [&](Item value) {
    const Bits magnitude = get_bits(value) & MAGNITUDE_MASK;
    largest = max(largest, magnitude);
    negated_smallest = max(negated_smallest, Bits(0) - magnitude);
    checksum += magnitude;
  };
  const i64 vector_count = is_aligned ? count / N : 0;
#pragma unroll 4
  for (i64 i = global_thread(); i < vector_count; i += global_threads()) {
    const Pack<Item, N> values = load_pack<N>(x + i * N);
#pragma unroll
    for (int v = 0; v < N; ++v) insert(values.at[v]);
  }
  for (i64 i = vector_count * N + global_thread(); i < count; i += global_threads()) insert(x[i]);
  __shared__ u64 block_result[3];
  if (threadIdx.x < 3) block_result[threadIdx.x] = 0;
  __syncthreads();
  largest = warp_max(largest);
  negated_smallest = warp_max(negated_smallest);
  checksum = warp_sum(checksum);
  const auto accumulate = [](u64* target, u64 largest, u64 negated_smallest, u64 checksum) {
    atomicMax(target, largest);
    atomicMax(target + 1, negated_smallest);
    atomicAdd(target + 2, checksum);
  };
  if (threadIdx.x % WARP == 0) accumulate(block_result, largest, negated_smallest, checksum);
  __syncthreads();
  if (threadIdx.x == 0) accumulate(result, block_result[0], block_result[1], block_result[2]);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    find_bad_value(const Item* __restrict__ x, i64 count, double limit, u64* first) {
  const RealOf<Item> largest = min(limit, static_cast<double>(Limits<RealOf<Item>>::largest));
  u64 found = ~0ull;
#pragma unroll 4
  for (i64 at = global_thread(); at < count; at += global_threads())
    if (!(fabs(convert<RealOf<Item>>(x[at])) <= largest)) found = min(found, static_cast<u64>(at));
  if (found != ~0ull) atomicMin(first, found);
}

// A warp to a row. Dividing by the largest value first keeps the squares in range.
extern "C" __global__ void __launch_bounds__(THREADS)
    scale_to_unit(Item* x, i64 n, int d, u64* first_zero) {
  const int lane = threadIdx.x % WARP;
  for (i64 row = global_thread() / WARP; row < n; row += global_threads() / WARP) {
    Item* values = x + row * d;
    double largest = 0, squares = 0;
    for (int j = lane; j < d; j += WARP) largest = max(largest, fabs(convert<double>(values[j])));
    largest = warp_max(largest);
    if (largest == 0) {
      if (lane == 0) atomicMin(first_zero, static_cast<u64>(row));
      continue;
    }
    for (int j = lane; j < d; j += WARP) {
      const double value = convert<double>(values[j]) / largest;
      squares = fma(value, value, squares);
    }
    const double length = sqrt(warp_sum(squares));
    for (int j = lane; j < d; j += WARP)
      values[j] = convert<Item>(convert<double>(values[j]) / largest / length);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    take_rows(const Item* __restrict__ x, const double* __restrict__ weights,
              const i64* __restrict__ rows, i64 count, int d, Item* __restrict__ out,
              double* __restrict__ out_weights) {
  for (i64 at = global_thread(); at < count * d; at += global_threads()) {
    out[at] = x[rows[at / d] * d + at % d];
    if (weights && at < count) out_weights[at] = weights[rows[at]];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    add(const double* left, const double* right, i64 count, double* __restrict__ out) {
  for (i64 at = global_thread(); at < count; at += global_threads()) out[at] = left[at] + right[at];
}
