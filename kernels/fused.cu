// Assignment and sums in one pass, for rows of at most WIDTH columns and centers that fit in shared
// memory. A row is read at most once, and not at all while its slack shows that its label holds.
// Distances are direct differences in scaled float32, whatever the rows' type. Bound by memory at
// small k, and by two operations per column and center above that.
//
// Warps work alone: each queues its stale rows, so that every batch is full.
#include "bounds.cuh"
#include "exact_sums.cuh"
#include "row_distance.cuh"
#include "status.cuh"

using Item = ITEM;
constexpr int THREADS = 128, WARPS = THREADS / WARP;
// Two rows per lane halve the loads of centers.
constexpr int ROWS_PER_THREAD = 2, BATCH_SIZE = ROWS_PER_THREAD * WARP;
constexpr int SLACKS_PER_THREAD = 4, ROWS_PER_STEP = SLACKS_PER_THREAD * WARP;
constexpr int VECTOR = 4;

// A row in shared memory. The swizzle spreads both a row and a column over distinct banks.
struct StagedRow {
  Item* rows;
  unsigned slot;
  __device__ __forceinline__ Item& operator[](unsigned column) const {
    constexpr unsigned ROWS_PER_LINE = 128 / sizeof(Item) / WIDTH;
    return rows[slot * WIDTH + (column ^ (slot / ROWS_PER_LINE & (WIDTH - 1)))];
  }
};

struct Workspace {
  Item rows[BATCH_SIZE * WIDTH];
  unsigned queue[BATCH_SIZE + ROWS_PER_STEP];
  unsigned moved_slots[BATCH_SIZE];
  int sources[BATCH_SIZE], targets[BATCH_SIZE];
};

__device__ __forceinline__ void stage_rows(Item* rows, const Item* x, const unsigned* batch,
                                           int row_count, int d) {
  const unsigned lane = threadIdx.x % WARP, column = lane % WIDTH;
  const unsigned slot_count = column < d ? row_count : 0, row_bytes = d * sizeof(Item);
  const u8* column_start = reinterpret_cast<const u8*>(x + column);
#pragma unroll 16
  for (int pass = 0; pass < BATCH_SIZE * WIDTH / WARP; ++pass) {
    const unsigned slot = pass * (WARP / WIDTH) + lane / WIDTH;
    StagedRow{rows, slot}[column] =
        slot < slot_count
            ? *reinterpret_cast<const Item*>(column_start + u64(batch[slot]) * row_bytes)
            : 0;
  }
}

// Float32 rows are only scaled, which is exact. Float64 rows are shifted to `origin` as well, so
// that rounding them to float32 keeps their differences. That moves a row z by 2^-24 |z|, and a
// center at distance D by 2^-24 (|z| + D); `row_errors` gets a bound on the terms in |z|.
__device__ __forceinline__ void scan_centers(TopTwo<float> (&nearest)[ROWS_PER_THREAD],
                                             float (&row_errors)[ROWS_PER_THREAD], Item* rows,
                                             Item scale, const Item* origin, const float* centers,
                                             int k) {
  float values[ROWS_PER_THREAD][WIDTH];
#pragma unroll
  for (int i = 0; i < ROWS_PER_THREAD; ++i) {
    float squared_length = 0;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) {
      const Item value = StagedRow{rows, i * WARP + threadIdx.x % WARP}[j];
      values[i][j] = sizeof(Item) == 4 ? value * scale : fma(value, scale, -origin[j]);
      squared_length = fma(values[i][j], values[i][j], squared_length);
    }
    row_errors[i] = sizeof(Item) == 4 ? 0 : 0x1p-22f * sqrtf(squared_length);
  }
#pragma unroll(WIDTH <= 8 ? 4 : WIDTH <= 16 ? 2 : 1)
  for (int center = 0; center < k; ++center) {
    float squared[ROWS_PER_THREAD] = {};
#pragma unroll
    for (int j = 0; j < WIDTH; j += VECTOR) {
      const Pack<float, VECTOR> point = load_pack<VECTOR>(centers + center * WIDTH + j);
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; ++i)
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) {
          const float difference = values[i][j + v] - point.at[v];
          squared[i] = fma(difference, difference, squared[i]);
        }
    }
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) nearest[i].insert(squared[i], center);
  }
}

// Resolves one ambiguous row in float64: lane i computes the distances to centers i, i + 32, ...
__device__ __forceinline__ int find_reference_label(StagedRow row, const double* centers, int k,
                                                    int d) {
  TopTwo<double> nearest;
#pragma unroll 1
  for (int center = threadIdx.x % WARP; center < k; center += WARP)
    nearest.insert(compute_reference_distance(row, centers + center * d, d), center);
  return find_warp_argmin(nearest.best, nearest.index, k);
}

template <class Cells>
__device__ __forceinline__ void move_rows(Cells cells, const SumLayout& layout, Workspace& work,
                                          int moved_count, const unsigned* batch,
                                          const double* weights) {
  const int lane = threadIdx.x % WARP, column = lane % WIDTH;
#pragma unroll 1
  for (int entry = lane / WIDTH; entry < moved_count && column < layout.d; entry += WARP / WIDTH) {
    const RowMove<Cells> move(cells, layout, work.sources[entry], work.targets[entry]);
    const unsigned slot = work.moved_slots[entry];
    const Item value = StagedRow{work.rows, slot}[column];
    if (weights)
      move.move_product(column, value, weights[batch[slot]]);
    else if (!move.template try_move_values<1, Item>(column, {value}))
      move.move_value(column, value);
  }
#pragma unroll 1
  for (int entry = lane; entry < moved_count; entry += WARP) {
    const RowMove<Cells> move(cells, layout, work.sources[entry], work.targets[entry]);
    move.move_weight(weights, batch[work.moved_slots[entry]]);
  }
}

// Dynamic shared memory holds the k x WIDTH centers and then `shared_cell_count` cells of sums,
// which is all of one copy or 0. `slacks` is null where no later pass would read them.
extern "C" __global__ void __launch_bounds__(THREADS, sizeof(Item) * WIDTH < 128 ? 4 : 3)
    assign_fused(const void* __restrict__ status, const Item* __restrict__ x,
                 const double* __restrict__ weights, int n, int d,
                 const double* __restrict__ centers, const float* __restrict__ scaled_centers,
                 int k, const Item* __restrict__ origin, Item scale, float underflow_error,
                 const float* __restrict__ shifts, int* labels, float* slacks, u64* counters,
                 u64* sums, int copy_count, int digit_bits, int row_digit_count, int row_exponent,
                 int weight_digit_count, int weight_exponent, int shared_cell_count) {
  const Status state = get_status(status);
  if (state.stop_reason != RUNNING) return;
  __shared__ Workspace workspaces[WARPS];
  __shared__ Item padded_origin[WIDTH];
  Workspace& work = workspaces[threadIdx.x / WARP];
  float* const padded_centers = dynamic_shared<float>();
  unsigned* const shared_words = dynamic_shared<unsigned>() + k * WIDTH;
  const SharedCells shared_cells{shared_words, shared_words + shared_cell_count};
  for (int i = threadIdx.x; i < k * WIDTH; i += THREADS)
    padded_centers[i] = i % WIDTH < d ? scaled_centers[i / WIDTH * d + i % WIDTH] : 0;
  for (int i = threadIdx.x; i < 2 * shared_cell_count; i += THREADS) shared_words[i] = 0;
  if (threadIdx.x < WIDTH)
    padded_origin[threadIdx.x] = origin && threadIdx.x < d ? origin[threadIdx.x] : 0;
  __syncthreads();

  const int lane = threadIdx.x % WARP;
  const SumLayout layout = SUM_LAYOUT;
  const GlobalCells global_cells{sums ? sums + layout.get_start(blockIdx.x % copy_count, 0) : sums};
  const DirectBounds<float> bounds(d, d, state.scaled_error + underflow_error);
  unsigned ambiguous_count = 0;

  const auto assign_batch = [&](const unsigned* batch, int row_count) {
    stage_rows(work.rows, x, batch, row_count, d);
    int old_labels[ROWS_PER_THREAD];
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      const int slot = i * WARP + lane;
      old_labels[i] = state.has_labels && slot < row_count ? labels[batch[slot]] : -1;
    }
    __syncwarp();
    TopTwo<float> nearest[ROWS_PER_THREAD];
    float row_errors[ROWS_PER_THREAD];
    scan_centers(nearest, row_errors, work.rows, scale, padded_origin, padded_centers, k);
    int moved_count = 0;
#pragma unroll
    for (int i = 0; i < ROWS_PER_THREAD; ++i) {
      const int slot = i * WARP + lane;
      const float slack = bounds.get_slack(nearest[i].best, nearest[i].second) - 2 * row_errors[i];
      int label = nearest[i].index;
      unsigned ambiguous = __ballot_sync(ALL_LANES, slot < row_count && !(slack > 0));
      ambiguous_count += __popc(ambiguous);
      for (; ambiguous; ambiguous &= ambiguous - 1) {
        const unsigned owner = __ffs(ambiguous) - 1;
        const int resolved = find_reference_label({work.rows, i * WARP + owner}, centers, k, d);
        if (lane == owner) label = resolved;
      }
      const bool is_moved = slot < row_count && label != old_labels[i];
      if (is_moved) labels[batch[slot]] = label;
      if (slacks && slot < row_count) slacks[batch[slot]] = slack;
      const unsigned moved = __ballot_sync(ALL_LANES, is_moved && sums);
      if (moved >> lane & 1) {
        const int entry = moved_count + rank_in(moved);
        work.moved_slots[entry] = slot;
        work.sources[entry] = old_labels[i];
        work.targets[entry] = label;
      }
      moved_count += __popc(moved);
    }
    __syncwarp();
    if (shared_cell_count)
      move_rows(shared_cells, layout, work, moved_count, batch, weights);
    else
      move_rows(global_cells, layout, work, moved_count, batch, weights);
    __syncwarp();
  };

  int queued_count = 0;
  const unsigned stride = gridDim.x * WARPS * ROWS_PER_STEP, row_count = n;
  for (unsigned start = global_thread() / WARP * ROWS_PER_STEP; start < row_count;
       start += stride) {
    float remaining[SLACKS_PER_THREAD] = {};
    if (state.has_labels) {
#pragma unroll
      for (int i = 0; i < SLACKS_PER_THREAD; ++i) {
        const unsigned row = start + i * WARP + lane;
        if (row < row_count)
          remaining[i] = shrink_slack(slacks[row], shifts[labels[row]], state.max_shift);
      }
    }
#pragma unroll
    for (int i = 0; i < SLACKS_PER_THREAD; ++i) {
      const unsigned row = start + i * WARP + lane;
      if (remaining[i] > 0) slacks[row] = remaining[i];
      const unsigned stale = __ballot_sync(ALL_LANES, row < row_count && !(remaining[i] > 0));
      if (stale >> lane & 1) work.queue[queued_count + rank_in(stale)] = row;
      queued_count += __popc(stale);
    }
    __syncwarp();
    while (queued_count >= (start + stride < row_count ? BATCH_SIZE : 1)) {
      const int batch_size = min(queued_count, BATCH_SIZE);
      queued_count -= batch_size;
      assign_batch(work.queue + queued_count, batch_size);
    }
  }
  if (lane == 0 && ambiguous_count) atomicAdd(counters + RECHECK_COUNT, u64(ambiguous_count) * k);

  __syncthreads();
  for (int i = threadIdx.x; i < shared_cell_count; i += THREADS)
    if (const u64 change = u64(shared_cells.high_words[i]) << 32 | shared_cells.low_words[i])
      global_cells.add(i, change);
}
