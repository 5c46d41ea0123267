// CUDA C++ for a host compiler. It includes no system header, which keeps builds short.
// There are no floating-point atomics on purpose: their sums are not repeatable.
#pragma once
#include "interface.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __constant__ const
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
// The library's thread-local block is then all of static shared memory.
#define __shared__ thread_local
#define threadIdx (emu_thread_index())
#define blockIdx (emu_block_index())
#define blockDim (emu_block_size())
#define gridDim (emu_grid_size())
#define EMU_UNCHECKED __attribute__((no_sanitize("thread", "signed-integer-overflow"), noinline))
#define EMU_LINE int line = __builtin_LINE()

typedef decltype(sizeof 0) size_t;
constexpr int warpSize = 32;

#define EMU_PAIR(T, name)                  \
  struct alignas(2 * sizeof(T)) name##2 {  \
    T x, y;                                \
  };                                       \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }
#define EMU_VECTORS(T, name)               \
  EMU_PAIR(T, name)                        \
  struct alignas(4 * sizeof(T)) name##4 {  \
    T x, y, z, w;                          \
  };                                       \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(float, float)
EMU_VECTORS(int, int)
EMU_VECTORS(unsigned, uint)
EMU_VECTORS(unsigned char, uchar)
EMU_PAIR(double, double)
EMU_PAIR(long long, longlong)
EMU_PAIR(unsigned long long, ulonglong)

// Arithmetic

#define EMU_MATH(name, floats, doubles, arguments)                      \
  extern "C" float name##f floats noexcept;                             \
  extern "C" double name doubles noexcept;                              \
  inline float name floats { return name##f arguments; }
#define EMU_MATH1(name) EMU_MATH(name, (float a), (double a), (a))
#define EMU_MATH2(name) EMU_MATH(name, (float a, float b), (double a, double b), (a, b))
EMU_MATH1(sqrt) EMU_MATH1(exp) EMU_MATH1(exp2) EMU_MATH1(expm1) EMU_MATH1(log) EMU_MATH1(log2)
EMU_MATH1(log1p) EMU_MATH1(fabs) EMU_MATH1(floor) EMU_MATH1(ceil) EMU_MATH1(rint) EMU_MATH1(trunc)
EMU_MATH2(fmin) EMU_MATH2(fmax) EMU_MATH2(pow) EMU_MATH2(copysign) EMU_MATH2(nextafter)
EMU_MATH(fma, (float a, float b, float c), (double a, double b, double c), (a, b, c))
EMU_MATH(ldexp, (float a, int b), (double a, int b), (a, b))
extern "C" int ilogb(double) noexcept;
extern "C" int ilogbf(float) noexcept;
inline float rsqrtf(float a) { return 1 / sqrtf(a); }
inline float rsqrt(float a) { return rsqrtf(a); }
inline double rsqrt(double a) { return 1 / sqrt(a); }
inline float __expf(float a) { return expf(a); }
inline float __logf(float a) { return logf(a); }
inline float __fdividef(float a, float b) { return a / b; }
template <class T> bool isnan(T a) { return __builtin_isnan(a); }
template <class T> bool isinf(T a) { return __builtin_isinf(a); }
template <class T> bool isfinite(T a) { return __builtin_isfinite(a); }

#define EMU_ROUNDED(T, letter)                               \
  inline T __##letter##add_rn(T a, T b) { return a + b; }    \
  inline T __##letter##sub_rn(T a, T b) { return a - b; }    \
  inline T __##letter##mul_rn(T a, T b) { return a * b; }    \
  inline T __##letter##div_rn(T a, T b) { return a / b; }    \
  inline T min(T a, T b) { return fmin(a, b); }              \
  inline T max(T a, T b) { return fmax(a, b); }              \
  inline T abs(T a) { return fabs(a); }
EMU_ROUNDED(float, f)
EMU_ROUNDED(double, d)
inline int abs(int a) { return a < 0 ? -a : a; }
inline long long abs(long long a) { return a < 0 ? -a : a; }

#define EMU_BITS(name, To, From) inline To name(From a) { return __builtin_bit_cast(To, a); }
EMU_BITS(__float_as_int, int, float)
EMU_BITS(__float_as_uint, unsigned, float)
EMU_BITS(__int_as_float, float, int)
EMU_BITS(__uint_as_float, float, unsigned)
EMU_BITS(__double_as_longlong, long long, double)
EMU_BITS(__longlong_as_double, double, long long)
inline int __popc(unsigned a) { return __builtin_popcount(a); }
inline int __popcll(unsigned long long a) { return __builtin_popcountll(a); }
inline int __ffs(int a) { return __builtin_ffs(a); }
inline int __ffsll(long long a) { return __builtin_ffsll(a); }
inline int __clz(int a) { return a ? __builtin_clz(a) : 32; }
inline int __clzll(long long a) { return a ? __builtin_clzll(a) : 64; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
template <class T> T __ldg(const T* address) { return *address; }

// Integer atomics: one fiber runs at a time, so only the bookkeeping is special.

#define EMU_ATOMIC(T, name, result)                           \
  EMU_UNCHECKED inline T name(T* address, T value) {          \
    emu_atomic_access(address, sizeof(T));                    \
    T old = *address;                                         \
    *address = result;                                        \
    return old;                                               \
  }
#define EMU_ORDERED(T)                                        \
  inline T min(T a, T b) { return a < b ? a : b; }            \
  inline T max(T a, T b) { return a > b ? a : b; }            \
  EMU_ATOMIC(T, atomicMin, old < value ? old : value)         \
  EMU_ATOMIC(T, atomicMax, old > value ? old : value)
#define EMU_INTEGER(T)                                        \
  EMU_ORDERED(T)                                              \
  EMU_ATOMIC(T, atomicAdd, old + value)                       \
  EMU_ATOMIC(T, atomicExch, value)                            \
  EMU_ATOMIC(T, atomicAnd, old & value)                       \
  EMU_ATOMIC(T, atomicOr, old | value)                        \
  EMU_ATOMIC(T, atomicXor, old ^ value)                       \
  EMU_UNCHECKED inline T atomicCAS(T* address, T expected, T value) { \
    emu_atomic_access(address, sizeof(T));                    \
    T old = *address;                                         \
    if (old == expected) *address = value;                    \
    return old;                                               \
  }
EMU_INTEGER(int)
EMU_INTEGER(unsigned)
EMU_INTEGER(unsigned long long)
EMU_ORDERED(long long)  // CUDA has no atomicAdd for it.

// Barriers and warp operations

inline void __syncthreads(EMU_LINE) { emu_block_barrier(0, line); }
inline int __syncthreads_count(int vote, EMU_LINE) { return emu_block_barrier(vote, line); }
inline int __syncthreads_or(int vote, EMU_LINE) { return emu_block_barrier(vote, line) > 0; }
inline int __syncthreads_and(int vote, EMU_LINE) { return emu_block_barrier(!vote, line) == 0; }
inline void __threadfence() {}
inline void __syncwarp(unsigned mask = ~0u, EMU_LINE) {
  emu_warp(WarpOperation::sync, mask, 0, 0, line);
}
inline unsigned __ballot_sync(unsigned mask, int vote, EMU_LINE) {
  return emu_warp(WarpOperation::ballot, mask, vote != 0, 0, line);
}
inline int __any_sync(unsigned mask, int vote, EMU_LINE) {
  return __ballot_sync(mask, vote, line) != 0;
}
inline int __all_sync(unsigned mask, int vote, EMU_LINE) {
  return __ballot_sync(mask, !vote, line) == 0;
}
inline unsigned __match_any_sync(unsigned mask, unsigned long long value, EMU_LINE) {
  return emu_warp(WarpOperation::match, mask, value, 0, line);
}

inline int emu_lane() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
template <class T>
EMU_UNCHECKED T emu_shuffle(unsigned mask, T value, int source, int line) {
  static_assert(sizeof(T) <= 8 && !__is_class(T), "only numbers can be shuffled");
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  bits = emu_warp(WarpOperation::shuffle, mask, bits, source, line);
  __builtin_memcpy(&value, &bits, sizeof(T));
  return value;
}
template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, EMU_LINE) {
  return emu_shuffle(mask, value, (emu_lane() & -width) | (source & (width - 1)), line);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, EMU_LINE) {
  int lane = emu_lane(), source = lane ^ bits;
  return emu_shuffle(mask, value, source <= (lane | (width - 1)) ? source : lane, line);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int step, int width = 32, EMU_LINE) {
  int lane = emu_lane();
  return emu_shuffle(mask, value, lane % width + step < width ? lane + step : lane, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int step, int width = 32, EMU_LINE) {
  int lane = emu_lane();
  return emu_shuffle(mask, value, lane % width >= step ? lane - step : lane, line);
}

// Stands in for kernels/ptx.cuh.

#define GPUKM_PTX_CUH
struct half {
  unsigned short bits;
};
inline float half_to_float(half value) { return emu_half_to_float(value.bits); }
inline half float_to_half(float value) { return {emu_float_to_half(value)}; }
inline double float_to_double(float value) {
  unsigned bits = __float_as_uint(value);
  return bits & 0x7f800000 ? value : (bits >> 31 ? -0x1p-149 : 0x1p-149) * (bits & 0x7fffff);
}
inline float double_to_float(double value) {
  if (!(fabs(value) < 0x1p-126)) return value;
  return __uint_as_float(unsigned(value < 0) << 31 | unsigned(rint(fabs(value) * 0x1p149)));
}
template <class T> T* dynamic_shared() { return static_cast<T*>(emu_dynamic_shared()); }
#define copy_async_16 emu_copy_async
#define copy_async_commit emu_copy_commit
template <int PENDING> void copy_async_wait() { emu_copy_wait(PENDING); }
#define load_matrices(fragment, row) emu_load_matrices(fragment, row, __LINE__)
#define multiply_16x8x16(sums, a, b0, b1) emu_multiply(sums, a, b0, b1, __LINE__)
inline unsigned char* get_aligned_shared(unsigned alignment) {
  unsigned char* const start = dynamic_shared<unsigned char>();
  return start + (0 - reinterpret_cast<size_t>(start)) % alignment;
}
inline void prefetch_line(const void*) {}
inline unsigned copy_register(unsigned value, unsigned zero) { return value ^ zero; }
inline int find_min(int a, int b, int c) { return min(min(a, b), c); }

// Each kernel's entry point, and its parameter types as the compiler sees them.

template <class T>
struct EmuType {
  static constexpr char role = 'v', size = sizeof(T);
  static constexpr char kind = T(0.5) == T(1) ? 'b' : T(0.5) != T(0) ? 'f' : T(-1) < T(0) ? 'i' : 'u';
};
template <> struct EmuType<half> { static constexpr char role = 'v', kind = 'f', size = 2; };
template <> struct EmuType<void> { static constexpr char role = 'v', kind = 'V', size = 1; };
template <class T> struct EmuType<T*> : EmuType<T> { static constexpr char role = 'w'; };
template <class T> struct EmuType<const T*> : EmuType<T> { static constexpr char role = 'r'; };

template <class... Types>
EMU_UNCHECKED void emu_describe(void (*)(Types...), char* text) {
  ((*text++ = EmuType<Types>::role, *text++ = EmuType<Types>::kind,
    *text++ = '0' + EmuType<Types>::size), ...);
}
template <int... I> struct EmuIndices {};
template <class... Types, int... I>
EMU_UNCHECKED void emu_call(void (*kernel)(Types...), const long long* slots, EmuIndices<I...>) {
  kernel(*reinterpret_cast<const Types*>(slots + I)...);
}
template <class... Types>
void emu_call(void (*kernel)(Types...), const long long* slots) {
  emu_call(kernel, slots, EmuIndices<__integer_pack(int(sizeof...(Types)))...>{});
}
constexpr int emu_first(int first = 1024, int = 0) { return first; }

#define EMU_EXPORT(name, ...)                                                  \
  extern "C" void emu_run_##name(const long long* slots) { emu_call(name, slots); } \
  extern "C" int emu_describe_##name(char* text) {                             \
    emu_describe(name, text);                                                  \
    return emu_first(__VA_ARGS__);                                             \
  }

// Makes the calling thread's copy of the thread-local block exist.
thread_local char emu_anchor;
extern "C" char* emu_touch_shared() { return &emu_anchor; }
