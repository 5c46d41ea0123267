// Half precision, and the tensor cores' fragment layouts and arithmetic.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>

struct Place {
  int row, column;
};

// Where element i of a lane's fragment lies, for mma.m16n8k16. B is given as (k, n).
inline Place place_a(int lane, int i) {
  return {lane / 4 + 4 * (i & 2), 2 * (lane % 4) + (i & 1) + 2 * (i & 4)};
}
inline Place place_b(int lane, int i) { return {2 * (lane % 4) + (i & 1) + 4 * (i & 2), lane / 4}; }
inline Place place_c(int lane, int i) { return {lane / 4 + 4 * (i & 2), 2 * (lane % 4) + (i & 1)}; }
// For ldmatrix.x4: the lane whose address half i of a lane's fragment comes from, and its offset.
inline Place place_loaded(int lane, int i) {
  return {8 * (i / 2) + lane / 4, 2 * (lane % 4) + (i & 1)};
}

inline double power_of_two(int exponent) {
  return __builtin_bit_cast(double, uint64_t(exponent + 1023) << 52);
}

inline float decode_half(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31  ? (fraction ? NAN : INFINITY)
               : exponent == 0 ? fraction * 0x1p-24f
                               : (fraction + 1024) * power_of_two(exponent - 25);
  return bits >> 15 ? -size : size;
}

inline uint16_t encode_half(float value) {
  int sign = std::signbit(value) << 15;
  double size = std::fabs(value);
  if (std::isnan(value)) return 0x7fff;
  if (size >= 65520) return sign | 0x7c00;
  int exponent = size < 0x1p-14 ? -14 : std::ilogb(size);
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(size * power_of_two(10 - exponent))));
}

inline int exponent_of(double value) {
  return int(__builtin_bit_cast(uint64_t, value) >> 52 & 2047) - 1023;
}

// One step of a tensor core's dot product, at its least accurate: the nine terms are cut to 24
// bits below the largest, and their sum is cut again to float32.
inline float truncated_dot_8(const float* a, const float* b, float sum) {
  double terms[9] = {sum}, largest = std::fabs(sum), plain = sum;
  for (int i = 0; i < 8; ++i) {
    plain += terms[i + 1] = double(a[i]) * b[i];
    largest = std::max(largest, std::fabs(terms[i + 1]));
  }
  if (largest == 0 || !std::isfinite(plain)) return plain;
  int unit = exponent_of(largest) - 23;
  int64_t total = 0;
  for (double term : terms) total += int64_t(term * power_of_two(-unit));
  uint64_t bits = __builtin_bit_cast(uint64_t, total* power_of_two(unit));
  return __builtin_bit_cast(double, bits & ~uint64_t(0) << 29);
}
