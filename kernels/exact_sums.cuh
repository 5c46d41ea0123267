// Each cluster's sums of weight * row and of weight, with no rounding at all.
//
// A sum is a fixed-point number whose digits are 64-bit integers. A row adds at most `digit_bits`
// bits to a digit, which leaves room for all rows without carries. The digits span every bit that
// can occur in the data, most significant first; nearly every float32 value lies within the first.
// Integer atomics add in any order to the same result, and a row that leaves a cluster takes away
// exactly what it brought, so only moved rows are touched. No floating-point operation is used.
#ifndef GPUKM_EXACT_SUMS_CUH
#define GPUKM_EXACT_SUMS_CUH

#include "common.cuh"

// A number as (is_negative ? -1 : 1) * mantissa * 2^exponent.
struct BinaryNumber {
  u64 mantissa;
  int exponent;
  bool is_negative;
};

__device__ __forceinline__ BinaryNumber decompose_number(double value) {
  const u64 bits = __double_as_longlong(value);
  const int biased = bits >> 52 & 2047;
  const u64 leading_bit = biased ? 1ull << 52 : 0;
  return {(bits & ((1ull << 52) - 1)) | leading_bit, max(biased, 1) - 1075, bits >> 63 != 0};
}

__device__ __forceinline__ BinaryNumber decompose_number(float value) {
  const unsigned bits = __float_as_uint(value);
  const int biased = bits >> 23 & 255;
  const unsigned leading_bit = biased ? 1u << 23 : 0;
  return {(bits & ((1u << 23) - 1)) | leading_bit, max(biased, 1) - 150, bits >> 31 != 0};
}

__device__ __forceinline__ BinaryNumber decompose_number(half value) {
  return decompose_number(half_to_float(value));
}

// The first of `count` digits is in units of 2^exponent.
struct Digits {
  int count, exponent;
};

// Sums have shape (copy_count, k, cell count): the rows' digits, d cells to a digit, then the
// weight's. Blocks spread over the copies so that few clusters do not make few, contended
// addresses.
struct SumLayout {
  int copy_count, k, d, digit_bits;
  Digits rows, weights;

  __device__ __forceinline__ int get_weight_cell() const { return rows.count * d; }
  __device__ __forceinline__ int get_cell_count() const {
    return get_weight_cell() + weights.count;
  }
  __device__ __forceinline__ i64 get_start(int copy, int cluster) const {
    return (static_cast<i64>(copy) * k + cluster) * get_cell_count();
  }
};

// From kernel parameters of these names.
#define SUM_LAYOUT                                                   \
  SumLayout {                                                        \
    copy_count, k, d, digit_bits, {row_digit_count, row_exponent}, { \
      weight_digit_count, weight_exponent                            \
    }                                                                \
  }

struct GlobalCells {
  u64* cells;
  __device__ __forceinline__ GlobalCells advance(i64 count) const { return {cells + count}; }
  __device__ __forceinline__ void add(int index, u64 change) const {
    atomicAdd(cells + index, change);
  }
};

// Shared memory has no native 64-bit addition, so a cell is two words and a carry.
struct SharedCells {
  unsigned *low_words, *high_words;
  __device__ __forceinline__ SharedCells advance(int count) const {
    return {low_words + count, high_words + count};
  }
  __device__ __forceinline__ void add(int index, u64 change) const {
    const u64 total = change + atomicAdd(low_words + index, static_cast<unsigned>(change));
    atomicAdd(high_words + index, static_cast<unsigned>(total >> 32));
  }
};

// Moves one row from cluster `source`, which is -1 for none, to cluster `target`.
template <class Cells>
struct RowMove {
  SumLayout layout;
  Cells source_cells, target_cells;
  int source;

  __device__ __forceinline__ RowMove(Cells cells, const SumLayout& layout, int source, int target)
      : layout(layout),
        source_cells(cells.advance(layout.get_start(0, max(source, 0)))),
        target_cells(cells.advance(layout.get_start(0, target))),
        source(source) {}

  // Moves the values of columns column, column + 32, ... in a few instructions each, if all are 0
  // or normal float32 numbers within the first digit. Otherwise it moves none and returns false.
  template <int N, class Item>
  __device__ __forceinline__ bool try_move_values(int column, const Item (&values)[N]) const {
    if (sizeof(Item) == 8) return false;
    const int unit_exponent = layout.rows.exponent + 150;  // Biased, for a mantissa's last bit.
    // Doubling drops the sign, and subtracting 1 makes 0 the largest.
    unsigned bits[N], smallest = ~0u;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      bits[i] = __float_as_uint(convert<float>(values[i]));
      smallest = min(smallest, 2 * bits[i] - 1);
    }
    if (smallest < (static_cast<unsigned>(max(unit_exponent, 1)) << 24) - 1) return false;
    i64 changes[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      // With the biased exponent 150, a float32 equals its signed mantissa. digit_bits is at most
      // 54, so the shift is below 31.
      const int mantissa = __uint_as_float((bits[i] & 0x807fffff) | 150 << 23);
      changes[i] = static_cast<i64>(mantissa) * (1 << (((bits[i] >> 23) - unit_exponent) & 31));
    }
    const Cells targets = target_cells.advance(column), sources = source_cells.advance(column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (2 * bits[i] == 0) continue;
      targets.add(i * WARP, changes[i]);
      if (source >= 0) sources.add(i * WARP, -changes[i]);
    }
    return true;
  }

  template <class Item>
  __device__ __forceinline__ void move_value(int column, Item value) const {
    move_number(decompose_number(value), layout.rows, column, layout.d);
  }

  // The product's mantissa has up to 106 bits, and is moved in two parts.
  template <class Item>
  __device__ __forceinline__ void move_product(int column, Item value, double weight) const {
    const BinaryNumber number = decompose_number(value), factor = decompose_number(weight);
    const int exponent = number.exponent + factor.exponent;
    const u64 low = number.mantissa * factor.mantissa;
    const u64 high = __umul64hi(number.mantissa, factor.mantissa);
    move_number({low, exponent, number.is_negative}, layout.rows, column, layout.d);
    move_number({high, exponent + 64, number.is_negative}, layout.rows, column, layout.d);
  }

  // `weights` is null where rows are unweighted.
  __device__ __forceinline__ void move_weight(const double* weights, i64 row) const {
    const BinaryNumber number =
        weights ? decompose_number(weights[row]) : BinaryNumber{1, 0, false};
    move_number(number, layout.weights, layout.get_weight_cell(), 1);
  }

 private:
  __device__ __forceinline__ void move_digit(int cell, u64 digit, bool is_negative) const {
    const u64 change = is_negative ? 0 - digit : digit;
    target_cells.add(cell, change);
    if (source >= 0) source_cells.add(cell, 0 - change);
  }

  __device__ __forceinline__ void move_number(BinaryNumber number, Digits digits, int cell,
                                              int cell_stride) const {
    u64 remainder = number.mantissa;
    if (remainder == 0) return;
    int shift = number.exponent - digits.exponent;
    // The bound on digit_index matters only if the caller changes the rows during a fit.
#pragma unroll 1
    for (int digit_index = 1; shift < 0; ++digit_index) {
      if (const u64 digit = shift > -64 ? remainder >> -shift : 0) {
        move_digit(cell, digit, number.is_negative);
        remainder -= digit << -shift;
      }
      if (remainder == 0 || digit_index == digits.count) return;
      shift += layout.digit_bits;
      cell += cell_stride;
    }
    move_digit(cell, remainder << shift, number.is_negative);
  }
};

// An unevaluated sum of two doubles.
struct DoubleDouble {
  double high, low;

  __device__ __forceinline__ void add(double term) {
    const double sum = high + term, absorbed = sum - high;
    low += (high - (sum - absorbed)) + (term - absorbed);
    high = sum;
  }
};

__device__ __forceinline__ DoubleDouble read_sum(const u64* sums, const SumLayout& layout,
                                                 int cluster, Digits digits, int cell,
                                                 int cell_stride) {
  constexpr i64 WORD = 1ll << 32;
  DoubleDouble sum{0, 0};
  for (int index = digits.count - 1; index >= 0; --index) {
    u64 digit = 0;
#pragma unroll 4
    for (int copy = 0; copy < layout.copy_count; ++copy)
      digit += sums[layout.get_start(copy, cluster) + cell + index * cell_stride];
    if (digit == 0) continue;
    const int exponent = digits.exponent - index * layout.digit_bits;
    sum.add(ldexp(static_cast<double>(static_cast<i64>(digit) % WORD), exponent));
    sum.add(ldexp(static_cast<double>(static_cast<i64>(digit) / WORD), exponent + 32));
  }
  return sum;
}

__device__ __forceinline__ DoubleDouble read_weight(const u64* sums, const SumLayout& layout,
                                                    int cluster) {
  return read_sum(sums, layout, cluster, layout.weights, layout.get_weight_cell(), 1);
}

// The sum of weight * (row - center) in one column. It cancels in 106 bits, so a far origin costs
// no accuracy.
__device__ __forceinline__ double read_offset(const u64* sums, const SumLayout& layout, int cluster,
                                              int column, DoubleDouble weight, double center) {
  const DoubleDouble sum = read_sum(sums, layout, cluster, layout.rows, column, layout.d);
  return fma(-weight.high, center, sum.high) + fma(-weight.low, center, sum.low);
}

#endif
