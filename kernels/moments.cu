// Weighted moments by component, from row lists. A block owns one work item and one pair of column
// panels, and keeps that tile of the scatter matrix in registers. It adds at most MAX_CHAIN terms
// as SUM before it moves their total to the item's float64 record, and `add_records` adds the
// records in order. Diagonals are bound by the gather of rows, and outer products by FMA.
#include "block_reductions.cuh"
#include "row_lists.cuh"
#include "row_vectors.cuh"

using Item = ITEM;
using Sum = SUM;
constexpr int THREADS = 256;
constexpr int VECTOR = 16 / sizeof(Sum);
constexpr int SIDE = 2 * VECTOR;  // A thread owns SIDE x SIDE products.
constexpr int PANEL = WARP * VECTOR, PANEL_TILES = PANEL / SIDE;
constexpr int ROWS_PER_THREAD = 4;   // A slab is what the block gathers at once.
constexpr int STAGED_ENTRIES = 512;  // A multiple of any slab's rows.
constexpr int MAX_CHAIN = 512;
constexpr int COLUMN_SUMS = 2 * VECTOR + 1;  // A thread's offsets, squares and weight.
using Vector = Pack<Sum, VECTOR>;

// A record holds each panel's column sums, and then each panel pair's tiles. Both are stored as
// [value][owner thread], which coalesces the flushes.
struct RecordLayout {
  int d, panel_count, lanes_per_row, max_tile_count;

  __device__ __forceinline__ explicit RecordLayout(int column_count) : d(column_count) {
    panel_count = (d + PANEL - 1) / PANEL;
    lanes_per_row = 2;
    while (lanes_per_row * VECTOR < min(d, PANEL)) lanes_per_row *= 2;
    max_tile_count = panel_count > 1 ? THREADS : count_tiles(0, 0);
  }
  __device__ __forceinline__ int count_tiles(int line_panel, int column_panel) const {
    const int height = (min(d - line_panel * PANEL, PANEL) + SIDE - 1) / SIDE;
    return line_panel == column_panel ? height * (height + 1) / 2 : height * PANEL_TILES;
  }
  __device__ __forceinline__ i64 get_column_sums_offset(int panel) const {
    return static_cast<i64>(panel) * COLUMN_SUMS * lanes_per_row;
  }
  __device__ __forceinline__ i64 get_tiles_offset(i64 panel_pair) const {
    return get_column_sums_offset(panel_count) + panel_pair * max_tile_count * SIDE * SIDE;
  }
  // `first_value` is 0 for a column's offset, VECTOR for its square and 2 * VECTOR for the weight.
  __device__ __forceinline__ i64 locate_column_sum(int first_value, int column) const {
    const int value = first_value + column % VECTOR;
    return get_column_sums_offset(column / PANEL) + value * lanes_per_row + column % PANEL / VECTOR;
  }
  // For column <= line.
  __device__ __forceinline__ i64 locate_product(int line, int column) const {
    const int line_panel = line / PANEL, column_panel = column / PANEL;
    const int down = line % PANEL / SIDE, across = column % PANEL / SIDE;
    const int row_start = line_panel == column_panel ? down * (down + 1) / 2 : down * PANEL_TILES;
    const int value = line % SIDE * SIDE + column % SIDE;
    return get_tiles_offset(line_panel * (line_panel + 1) / 2 + column_panel) +
           value * count_tiles(line_panel, column_panel) + row_start + across;
  }
};

struct TrianglePosition {
  int line, column;
};

__device__ __forceinline__ TrianglePosition unrank_triangle(int index) {
  int line = 0;
  while (index > line) index -= ++line;
  return {line, index};
}

// One of a work item's rows, with its weight: a responsibility, if `scores`
// is given, times the row's own weight over `unit`. Float32 can hold that quotient whatever the
// weights' scale. Entries past the item's end repeat its last row, with weight 0.
struct alignas(2 * sizeof(Sum)) Entry {
  Sum weight;
  int row;
};

struct EntrySource {
  WorkItem item;
  const double* weights;
  const Item *scores, *inverse_totals;
  i64 batch_pitch;

  // Returns the largest weight, or 1 where no scaling is needed. All threads must call it.
  __device__ __forceinline__ double choose_unit() const {
    if (!weights || sizeof(Sum) == sizeof(double)) return 1;
    double unit = Limits<double>::tiny;
#pragma unroll 2
    for (int index = threadIdx.x; index < item.row_count; index += THREADS)
      unit = max(unit, weights[item.rows[index]]);
    return block_maximum<THREADS>(unit);
  }
  __device__ __forceinline__ void stage_entries(int start, double unit, Entry* entries) const {
    __syncthreads();
#pragma unroll
    for (int offset = 0; offset < STAGED_ENTRIES; offset += THREADS) {
      const int index = start + offset + threadIdx.x,
                row = item.rows[min(index, item.row_count - 1)];
      Sum weight = 1;
      if (scores) weight = scores[item.component * batch_pitch + row] * inverse_totals[row];
      if (weights) weight *= static_cast<Sum>(weights[row] * (1 / unit));
      entries[offset + threadIdx.x].weight = index < item.row_count ? weight : Sum(0);
      entries[offset + threadIdx.x].row = row;
    }
    __syncthreads();
  }
};

__device__ __forceinline__ void gather_differences(const Item* x,
                                                   const int (&rows)[ROWS_PER_THREAD], int column,
                                                   int d, const Vector& mean,
                                                   Vector (&differences)[ROWS_PER_THREAD]) {
  Pack<Item, VECTOR> values[ROWS_PER_THREAD];
  gather_columns(x, rows, column, d, values);
#pragma unroll
  for (int index = 0; index < ROWS_PER_THREAD * VECTOR; ++index) {
    const int i = index / VECTOR, v = index % VECTOR;
    differences[i].at[v] = convert<Sum>(values[i].at[v]) - mean.at[v];
  }
}

// Even and odd vectors of the slab's rows lie in separate halves, so that the threads of adjacent
// tiles read adjacent vectors. The padding puts the halves in different banks.
typedef Vector Slab[2][ROWS_PER_THREAD * THREADS / 2 + 4];

__device__ __forceinline__ void store_in_slab(Slab& slab, int i, const Vector& values) {
  store_pack(slab[threadIdx.x % 2][i * THREADS / 2 + threadIdx.x / 2].at, values);
}

// Adds the products of the slabs' rows first_row, first_row + row_step, ... to a thread's tile.
__device__ __forceinline__ void multiply_slabs(const Slab* slabs, TrianglePosition tile,
                                               int row_pitch, int first_row, int end_row,
                                               int row_step, Sum (&products)[SIDE * SIDE]) {
#pragma unroll 1
  for (int offset = first_row * row_pitch; offset < end_row * row_pitch;
       offset += row_step * row_pitch) {
    Vector left[2], right[2];
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      left[part] = load_pack<VECTOR>(slabs[0][part][offset + tile.line].at);
      right[part] = load_pack<VECTOR>(slabs[1][part][offset + tile.column].at);
    }
#pragma unroll
    for (int value = 0; value < SIDE * SIDE; ++value) {
      const int i = value / SIDE, j = value % SIDE;
      products[value] =
          fma(left[i / VECTOR].at[i % VECTOR], right[j / VECTOR].at[j % VECTOR], products[value]);
    }
  }
}

template <bool FULL>
__device__ __forceinline__ void accumulate_item(const Item* x, const Item* residuals, int d,
                                                const Sum* mean, const EntrySource& item_source,
                                                double* record) {
  __shared__ Slab slabs[FULL ? 2 : 1];  // Weighted lines and plain columns; also the flush buffer.
  __shared__ Entry entries[STAGED_ENTRIES];
  // What the loops seldom need is kept here, which leaves the registers to the products.
  __shared__ Vector means[2][WARP];
  __shared__ EntrySource source;
  __shared__ double unit;

  const RecordLayout layout(d);
  const int pair = blockIdx.y, lanes = layout.lanes_per_row, lane = threadIdx.x & (lanes - 1);
  const TrianglePosition panels = FULL ? unrank_triangle(pair) : TrianglePosition{pair, pair};
  const bool is_diagonal = panels.line == panels.column;
  const GroupedSums<THREADS> row_slots(lanes, THREADS);
  const int slab_rows = ROWS_PER_THREAD * row_slots.group_count;
  // Narrow rows have few tiles, so groups of threads share out the slab's rows.
  const GroupedSums<THREADS> tiles(layout.count_tiles(panels.line, panels.column), slab_rows);
  const TrianglePosition tile =
      is_diagonal ? unrank_triangle(tiles.owner)
                  : TrianglePosition{tiles.owner / PANEL_TILES, tiles.owner % PANEL_TILES};
  const int chain_count = min(FULL ? tiles.group_count : THREADS, row_slots.group_count);
  const int flush_rows = MAX_CHAIN * chain_count / slab_rows * slab_rows;
  const int row_count = item_source.item.row_count;

  if (threadIdx.x < 2 * PANEL) {
    const int side = threadIdx.x / PANEL, offset = threadIdx.x % PANEL;
    const int column = (side == 0 ? panels.line : panels.column) * PANEL + offset;
    const bool is_centered = column < d && !(side == 0 && residuals);
    means[side][offset / VECTOR].at[offset % VECTOR] = is_centered ? mean[column] : Sum(0);
  }
  const double item_unit = item_source.choose_unit();
  if (threadIdx.x == 0) {
    source = item_source;
    unit = item_unit;
  }
  __syncthreads();

  for (int flush_start = 0; flush_start < row_count; flush_start += flush_rows) {
    const int flush_end = min(flush_start + flush_rows, row_count);
    Sum column_sums[COLUMN_SUMS] = {};
    Sum products[SIDE * SIDE] = {};
    for (int slab_start = flush_start; slab_start < flush_end; slab_start += slab_rows) {
      if (slab_start % STAGED_ENTRIES == 0) source.stage_entries(slab_start, unit, entries);
      const Entry* own_entries = entries + slab_start % STAGED_ENTRIES + row_slots.group;
      int rows[ROWS_PER_THREAD];
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; ++i)
        rows[i] = own_entries[i * row_slots.group_count].row;
      Vector differences[ROWS_PER_THREAD];
      gather_differences(residuals ? residuals : x, rows, panels.line * PANEL + lane * VECTOR, d,
                         load_pack<VECTOR>(means[0][lane].at), differences);
      if (FULL) __syncthreads();
#pragma unroll
      for (int i = 0; i < ROWS_PER_THREAD; ++i) {
        const Sum weight = own_entries[i * row_slots.group_count].weight;
        Vector weighted;
#pragma unroll
        for (int v = 0; v < VECTOR; ++v) {
          weighted.at[v] = weight * differences[i].at[v];
          column_sums[v] += weighted.at[v];
          if (!FULL) column_sums[VECTOR + v] += weighted.at[v] * differences[i].at[v];
        }
        column_sums[2 * VECTOR] += weight;
        if (FULL) store_in_slab(slabs[0], i, weighted);
      }
      if constexpr (FULL) {
        if (!is_diagonal || residuals)
          gather_differences(x, rows, panels.column * PANEL + lane * VECTOR, d,
                             load_pack<VECTOR>(means[1][lane].at), differences);
#pragma unroll
        for (int i = 0; i < ROWS_PER_THREAD; ++i) store_in_slab(slabs[1], i, differences[i]);
        __syncthreads();
        if (tiles.group < tiles.group_count)
          multiply_slabs(slabs, tile, lanes / 2, tiles.group,
                         min(slab_rows, flush_end - slab_start), tiles.group_count, products);
      }
    }

    Sum* buffer = reinterpret_cast<Sum*>(slabs);
    const bool is_first = flush_start == 0;
    if constexpr (FULL) {
      constexpr int COUNT = 4 * SIDE;
      double* target = record + layout.get_tiles_offset(pair);
#pragma unroll
      for (int first = 0; first < SIDE * SIDE; first += COUNT)
        tiles.flush<COUNT>(products + first, unit, is_first, buffer,
                           target + first * tiles.owner_count);
    }
    if (is_diagonal)
      row_slots.flush<COLUMN_SUMS>(column_sums, unit, is_first, buffer,
                                   record + layout.get_column_sums_offset(panels.line));
  }
}

// Block x takes the x-th item of components first_component to end_component, and writes record
// x. Block y is a panel, or for outer products a pair of panels. `scores` is (k, batch_pitch).
extern "C" __global__ void __launch_bounds__(THREADS, 4)
    accumulate_squares(const Item* __restrict__ x, const double* __restrict__ weights, int d, int k,
                       const Sum* __restrict__ means, i64 mean_pitch,
                       const Item* __restrict__ scores, const Item* __restrict__ inverse_totals,
                       int batch_pitch, const int* __restrict__ item_starts,
                       const int* __restrict__ list_starts, const int* __restrict__ item_length,
                       const int* __restrict__ row_list, int first_component, int end_component,
                       double* __restrict__ records, i64 record_size) {
  const int index = item_starts[first_component] + blockIdx.x;
  if (index >= item_starts[end_component]) return;
  const WorkItem item = find_work_item(index, k, item_starts, list_starts, item_length, row_list);
  accumulate_item<false>(x, nullptr, d, means + item.component * mean_pitch,
                         {item, weights, scores, inverse_totals, batch_pitch},
                         records + blockIdx.x * record_size);
}

// With `residuals`, it sums the lower triangle of residual (row - mean)' instead.
extern "C" __global__ void __launch_bounds__(THREADS, 2) accumulate_outer_products(
    const Item* __restrict__ x, const Item* __restrict__ residuals,
    const double* __restrict__ weights, int d, int k, const Sum* __restrict__ means, i64 mean_pitch,
    const Item* __restrict__ scores, const Item* __restrict__ inverse_totals, int batch_pitch,
    const int* __restrict__ item_starts, const int* __restrict__ list_starts,
    const int* __restrict__ item_length, const int* __restrict__ row_list, int first_component,
    int end_component, double* __restrict__ records, i64 record_size) {
  const int index = item_starts[first_component] + blockIdx.x;
  if (index >= item_starts[end_component]) return;
  const WorkItem item = find_work_item(index, k, item_starts, list_starts, item_length, row_list);
  accumulate_item<true>(x, residuals, d, means + item.component * mean_pitch,
                        {item, weights, scores, inverse_totals, batch_pitch},
                        records + blockIdx.x * record_size);
}

// Adds the records of components first_component to end_component to their moments. A thread owns
// one weight, offset or scatter entry. A tied scatter is one matrix, summed over the components.
extern "C" __global__ void __launch_bounds__(THREADS)
    add_records(const double* __restrict__ records, i64 record_size,
                const int* __restrict__ item_starts, int first_component, int end_component, int d,
                bool is_full, bool is_tied, double* __restrict__ component_weights,
                double* __restrict__ offsets, double* __restrict__ scatter) {
  const RecordLayout layout(d);
  const i64 scatter_size = is_full ? static_cast<i64>(d) * d : d;
  const i64 entry = static_cast<i64>(blockIdx.x) * THREADS + threadIdx.x;
  const i64 component = first_component + blockIdx.y;
  auto add_items = [&](i64 position, int end) {
    const int first_item = item_starts[first_component];
    double total = 0;
#pragma unroll 8
    for (int item = item_starts[component]; item < item_starts[end]; ++item)
      total += records[(item - first_item) * record_size + position];
    return total;
  };
  if (entry > scatter_size + d) return;
  const int next = component + 1;
  if (entry == scatter_size + d) {
    component_weights[component] += add_items(layout.locate_column_sum(2 * VECTOR, 0), next);
  } else if (entry >= scatter_size) {
    const int column = entry - scatter_size;
    offsets[component * d + column] += add_items(layout.locate_column_sum(0, column), next);
  } else if (!is_full) {
    scatter[component * d + entry] += add_items(layout.locate_column_sum(VECTOR, entry), next);
  } else {
    const i64 line = entry / d, column = entry % d;
    if (column > line || (is_tied && blockIdx.y > 0)) return;
    double* matrix = is_tied ? scatter : scatter + component * scatter_size;
    const int end = is_tied ? end_component : next;
    const double total = matrix[entry] + add_items(layout.locate_product(line, column), end);
    matrix[entry] = total;
    matrix[column * d + line] = total;
  }
}
