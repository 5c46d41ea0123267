// Everything that a host compiler cannot read: inline PTX and dynamic shared memory.
// No other file may use asm, __CUDA_ARCH__ or extern __shared__.
#ifndef GPUKM_PTX_CUH
#define GPUKM_PTX_CUH

// IEEE binary16 as bare bits, which spares kernels the toolkit's headers.
struct half {
  unsigned short bits;
};

__device__ __forceinline__ float half_to_float(half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

// Rounds to nearest even, and keeps subnormal results.
__device__ __forceinline__ half float_to_half(float value) {
  half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  return result;
}

// Casts that keep subnormal floats, which CuPy's -ftz=true would flush.
__device__ __forceinline__ double float_to_double(float value) {
  double result;
  asm("cvt.f64.f32 %0, %1;" : "=d"(result) : "f"(value));
  return result;
}

__device__ __forceinline__ float double_to_float(double value) {
  float result;
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(result) : "d"(value));
  return result;
}

// The launch's dynamic shared memory, aligned to 16 bytes.
template <class T>
__device__ __forceinline__ T* dynamic_shared() {
  extern __shared__ __align__(16) unsigned char shared_bytes[];
  return reinterpret_cast<T*>(shared_bytes);
}

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return static_cast<unsigned>(__cvta_generic_to_shared(pointer));
}

// Starts a copy of 16 aligned bytes from global to shared memory. On sm_75 it is synchronous.
__device__ __forceinline__ void copy_async_16(void* target, const void* source) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source))
               : "memory");
#else
  *static_cast<uint4*>(target) = __ldg(static_cast<const uint4*>(source));
#endif
}

__device__ __forceinline__ void copy_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most PENDING of this thread's committed groups are in flight.
template <int PENDING>
__device__ __forceinline__ void copy_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

// Loads four 8 x 8 matrices of halves; lane 8j + g gives the address of row g of matrix j.
__device__ __forceinline__ void load_matrices(unsigned (&fragment)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
               : "r"(shared_address(row))
               : "memory");
}

// sums (16 x 8, float) += a (16 x 16, half) * b (16 x 8, half).
__device__ __forceinline__ void multiply_16x8x16(float (&sums)[4], const unsigned (&a)[4],
                                                 unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
  asm(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int step = 0; step < 2; ++step)
    asm(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[2 * step]), "r"(a[2 * step + 1]), "r"(step ? b1 : b0));
#endif
}

// The launch's dynamic shared memory from its first multiple of `alignment` bytes.
__device__ __forceinline__ unsigned char* get_aligned_shared(unsigned alignment) {
  unsigned char* const start = dynamic_shared<unsigned char>();
  return start + (0 - shared_address(start)) % alignment;
}

// Starts to bring 128 bytes into the L2 cache.
__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
}

// A copy that the compiler cannot remove or repeat, since it does not know that `zero` is 0.
__device__ __forceinline__ unsigned copy_register(unsigned value, unsigned zero) {
  unsigned copy;
  asm volatile("xor.b32 %0, %1, %2;" : "=r"(copy) : "r"(value), "r"(zero));
  return copy;
}

// One instruction from sm_90 on.
__device__ __forceinline__ int find_min(int a, int b, int c) { return min(min(a, b), c); }

#endif
