// The centers that may be a row's nearest, as four 32-bit words.
//
// Centers form subtiles of 32. Word q covers the 8 centers of each subtile whose scores lane q of a
// quad holds after a tensor-core product; those are its slots. Its candidates are every combination
// of a listed subtile and a listed slot:
//   bits 0-7: the mask of slots;  bits 8-9: the number of indices, or ALL_SUBTILES;
//   bits 10-20 and 21-31: the indices, each of a run of 2^index_shift subtiles.
// index_shift is 0 up to 65,536 centers.
#ifndef GPUKM_CANDIDATES_CUH
#define GPUKM_CANDIDATES_CUH

#include "common.cuh"

constexpr int QUAD = 4, SUBTILE_SIZE = 32, SLOT_COUNT = 8, INDEX_BITS = 11, ALL_SUBTILES = 3;
constexpr unsigned SLOT_MASK = (1 << SLOT_COUNT) - 1;

__device__ __forceinline__ int get_center_index(int subtile, int quad_lane, int slot) {
  return subtile * SUBTILE_SIZE + slot / 2 * 8 + quad_lane * 2 + slot % 2;
}
__device__ __forceinline__ int get_quad_lane(int center) { return center / 2 % QUAD; }
__device__ __forceinline__ int get_slot(int center) { return center / 8 % 4 * 2 + center % 2; }

__device__ __forceinline__ unsigned encode_candidates(unsigned slots, unsigned index_count,
                                                      unsigned first_index, unsigned second_index) {
  return slots | index_count << 8 | first_index << 10 | second_index << (10 + INDEX_BITS);
}

struct CandidateWord {
  unsigned bits;
  int index_shift;

  __device__ __forceinline__ unsigned get_slots() const { return bits & SLOT_MASK; }
  __device__ __forceinline__ int get_index_count() const { return bits >> 8 & 3; }

  __device__ __forceinline__ int get_subtile_count(int k) const {
    if (get_index_count() == ALL_SUBTILES) return (k + SUBTILE_SIZE - 1) / SUBTILE_SIZE;
    return get_index_count() << index_shift;
  }
  __device__ __forceinline__ int get_subtile(int ordinal) const {
    if (get_index_count() == ALL_SUBTILES) return ordinal;
    const int index =
        bits >> (10 + INDEX_BITS * (ordinal >> index_shift)) & ((1 << INDEX_BITS) - 1);
    return (index << index_shift) + (ordinal & ((1 << index_shift) - 1));
  }
  // It counts the padding after the last center too.
  __device__ __forceinline__ int get_candidate_count(int k) const {
    return __popc(get_slots()) * get_subtile_count(k);
  }
};

#endif
