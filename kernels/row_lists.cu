// Turns component masks into row lists and work items (see row_lists.cuh): count, scan, fill.
// A segment is the rows of THREADS mask words; a shorter batch needs only enough warps for its own.
// Bound by launch latency unless the lists are long.
#include "row_lists.cuh"

constexpr int THREADS = 256;
constexpr int SCAN_THREADS = 1024;

struct Prefix {
  int before, total;
};

// The sums of `value` over the lower threads and over the block. All threads must call it.
__device__ __forceinline__ Prefix scan_block(int value) {
  __shared__ int warp_totals[WARP];
  const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
  int inclusive = value;
#pragma unroll
  for (int step = 1; step < WARP; step *= 2) {
    const int lower = __shfl_up_sync(ALL_LANES, inclusive, step);
    if (lane >= step) inclusive += lower;
  }
  __syncthreads();  // An earlier call may still be reading.
  if (lane == WARP - 1) warp_totals[warp] = inclusive;
  __syncthreads();
  const int warp_total = lane < blockDim.x / WARP ? warp_totals[lane] : 0;
  return {inclusive - value + warp_sum(lane < warp ? warp_total : 0), warp_sum(warp_total)};
}

// The mask word of this thread. Block c * segment_count + s has segment s of component c.
__device__ __forceinline__ unsigned load_mask_word(const unsigned* component_masks, int row_count,
                                                   int batch_pitch, int segment_count) {
  const i64 component = blockIdx.x / segment_count;
  const int word = blockIdx.x % segment_count * THREADS + threadIdx.x;
  return word * WARP < row_count ? component_masks[component * (batch_pitch / WARP) + word] : 0;
}

// Sets each row's bit in the zeroed mask of its label. Null `labels` means label 0.
extern "C" __global__ void __launch_bounds__(THREADS)
    mask_labels(const int* __restrict__ labels, int row_count, int batch_pitch,
                unsigned* component_masks) {
  const int row = global_thread();
  if (row >= row_count) return;
  const i64 label = labels ? labels[row] : 0;
  atomicOr(component_masks + label * (batch_pitch / WARP) + row / WARP, 1u << row % WARP);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    count_segments(const unsigned* __restrict__ component_masks, int row_count, int batch_pitch,
                   int segment_count, int* __restrict__ segment_starts) {
  const unsigned mask = load_mask_word(component_masks, row_count, batch_pitch, segment_count);
  const int pair_count = block_sum(__popc(mask));
  if (threadIdx.x == 0) segment_starts[blockIdx.x] = pair_count;
}

// One block replaces the counts in `segment_starts` by their prefix sums, and cuts the lists into
// items. An item's length is the least multiple of `length_unit` that is at least
// pairs / (extra_items + 1), so any m components have at most m + extra_items items.
extern "C" __global__ void __launch_bounds__(SCAN_THREADS)
    plan_work_items(int k, int segment_count, int length_unit, int extra_items, int* segment_starts,
                    int* list_starts, int* item_starts, int* item_length) {
  int pair_count = 0;
  for (int first = 0; first < k * segment_count; first += blockDim.x) {
    const int index = first + threadIdx.x;
    const bool is_valid = index < k * segment_count;
    const Prefix prefix = scan_block(is_valid ? segment_starts[index] : 0);
    if (is_valid) segment_starts[index] = pair_count + prefix.before;
    if (is_valid && index % segment_count == 0)
      list_starts[index / segment_count] = pair_count + prefix.before;
    pair_count += prefix.total;
  }
  if (threadIdx.x == 0) list_starts[k] = pair_count;
  __syncthreads();

  const int length = (pair_count / (extra_items + 1) / length_unit + 1) * length_unit;
  int item_count = 0;
  for (int first = 0; first < k; first += blockDim.x) {
    const int component = first + threadIdx.x;
    const int list_length = component < k ? list_starts[component + 1] - list_starts[component] : 0;
    const Prefix prefix = scan_block((list_length + length - 1) / length);
    if (component < k) item_starts[component] = item_count + prefix.before;
    item_count += prefix.total;
  }
  if (threadIdx.x > 0) return;
  item_starts[k] = item_count;
  *item_length = length;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    fill_row_lists(const unsigned* __restrict__ component_masks, int row_count, int batch_pitch,
                   int segment_count, const int* __restrict__ segment_starts,
                   int* __restrict__ row_list) {
  constexpr int MIN_DENSE_BITS = 8;
  unsigned mask = load_mask_word(component_masks, row_count, batch_pitch, segment_count);
  int index = segment_starts[blockIdx.x] + scan_block(__popc(mask)).before;
  const int lane = threadIdx.x % WARP;
  const int first_row = (blockIdx.x % segment_count * THREADS + threadIdx.x) * WARP;
  // The warp writes each dense word together, so that its stores are coalesced.
  const bool is_dense = __popc(mask) >= MIN_DENSE_BITS;
  for (unsigned owners = __ballot_sync(ALL_LANES, is_dense); owners; owners &= owners - 1) {
    const int owner = __ffs(owners) - 1;
    const unsigned owner_mask = __shfl_sync(ALL_LANES, mask, owner);
    const int owner_index = __shfl_sync(ALL_LANES, index, owner);
    if (owner_mask >> lane & 1)
      row_list[owner_index + rank_in(owner_mask)] = first_row + (owner - lane) * WARP + lane;
  }
  if (is_dense) return;
  for (; mask; mask &= mask - 1) row_list[index++] = first_row + __ffs(mask) - 1;
}
