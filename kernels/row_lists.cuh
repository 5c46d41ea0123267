// Sparse sets of (row, component) pairs in a batch of rows, in three forms.
//
//   row_masks        (ceil(k / 32), batch_pitch): bit b of word [g][row] is component 32 g + b.
//   component_masks  (k, batch_pitch / 32): bit b of word [c][w] is row 32 w + b.
//   row_list         each component's rows in ascending order, from list_starts[c].
//
// Each component's list is cut into work items of at most *item_length rows, numbered from
// item_starts[c]. All of this depends only on the set, so sums in list order are repeatable.
#ifndef GPUKM_ROW_LISTS_CUH
#define GPUKM_ROW_LISTS_CUH

#include "common.cuh"

struct WorkItem {
  int component;
  const int* rows;
  int row_count;
};

// `item` must be below item_starts[k].
__device__ __forceinline__ WorkItem find_work_item(int item, int k, const int* item_starts,
                                                   const int* list_starts, const int* item_length,
                                                   const int* row_list) {
  int low = 0, high = k;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (item_starts[middle] <= item)
      low = middle;
    else
      high = middle;
  }
  const int start = list_starts[low] + (item - item_starts[low]) * *item_length;
  return {low, row_list + start, min(*item_length, list_starts[low + 1] - start)};
}

// Transposes the 32 x 32 bit matrix whose rows are the lanes' words.
__device__ __forceinline__ unsigned transpose_bits(unsigned word) {
  unsigned low_bits = 0x0000ffffu;
#pragma unroll
  for (int width = 16; width > 0; width /= 2) {
    const unsigned other = __shfl_xor_sync(ALL_LANES, word, width);
    if (threadIdx.x & width)
      word = (word & ~low_bits) | ((other >> width) & low_bits);
    else
      word = (word & low_bits) | ((other & low_bits) << width);
    low_bits ^= low_bits << (width / 2);
  }
  return word;
}

// A warp of 32 consecutive rows writes its row masks for one group as component masks.
__device__ __forceinline__ void store_component_masks(unsigned row_mask, int group, int row, int k,
                                                      int batch_pitch, unsigned* component_masks) {
  const unsigned component_mask = transpose_bits(row_mask);
  const i64 component = group * WARP + threadIdx.x % WARP;
  if (component < k)
    component_masks[component * (batch_pitch / WARP) + row / WARP] = component_mask;
}

#endif
