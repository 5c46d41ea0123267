// Distances between a tile of rows and a tile of points by direct differences, and their two uses:
// entries of a matrix, and sums by cluster. Shared by metrics.cu and distance_products.cu.
#ifndef GPUKM_DISTANCE_PAIRS_CUH
#define GPUKM_DISTANCE_PAIRS_CUH

#include "distance_tile.cuh"
#include "row_vectors.cuh"

enum Metric { EUCLIDEAN, SQEUCLIDEAN, MANHATTAN, COSINE };  // As METRICS lists them.

constexpr int PAIR_SIDE = 2 * TILE_SIDE;  // A tile pair has four quadrants of DistanceTile's size.
constexpr int THREAD_PAIRS = TILE_EACH * TILE_EACH;
constexpr int BAND_HEIGHT = 16;

// Outside this range, float32 terms may have underflowed, or their sums may overflow.
__device__ __forceinline__ bool is_in_range(float sum) { return sum > 0x1p-100f && sum < 0x1p100f; }
__device__ __forceinline__ bool is_in_range(double) { return true; }

// For a sum that is in range. One Newton step gives the root without sqrtf's branch.
__device__ __forceinline__ float finish_distance(float sum, int metric) {
  const float inverse_root = rsqrtf(sum), estimate = sum * inverse_root;
  const float root = fma(fma(-estimate, estimate, sum), 0.5f * inverse_root, estimate);
  return metric == EUCLIDEAN ? root : sum * (metric == COSINE ? 0.5f : 1.0f);
}

__device__ __forceinline__ double finish_distance(double sum, int metric) {
  return metric == EUCLIDEAN ? sqrt(sum) : sum * (metric == COSINE ? 0.5 : 1.0);
}

// One thread sums a pair's terms as Sum, in DistanceTile's order.
template <class Sum, class Real>
__device__ __forceinline__ Sum sum_differences(const Real* left, const Real* right, int d,
                                               int metric) {
  Sum sum = 0;
#pragma unroll 1
  for (int column = 0; column < d; column += 4) {
    const auto a = load_columns<4>(left, column, d), b = load_columns<4>(right, column, d);
#pragma unroll
    for (int v = 0; v < 4; ++v) {
      const Sum difference = convert<Sum>(a.at[v]) - convert<Sum>(b.at[v]);
      sum = metric == MANHATTAN ? sum + fabs(difference) : fma(difference, difference, sum);
    }
  }
  return sum;
}

struct GridPosition {
  i64 down, across;
};

// Consecutive blocks go down a band of the grid and then across, so that the blocks that run at
// once share their operands in L2. In the last band, `down` may be past the end.
__device__ __forceinline__ GridPosition locate_block(i64 block, i64 height, i64 width) {
  const i64 band_height = min(height, static_cast<i64>(BAND_HEIGHT)), strip = block / band_height;
  return {strip / width * band_height + block % band_height, strip % width};
}

// At most PAIR_SIDE consecutive rows of an array.
struct Span {
  i64 start;
  int count;
};

// Tile t is rows tile_starts[t] to tile_starts[t + 1] or, if that is null, the t-th full tile.
__device__ __forceinline__ Span get_tile_span(const i64* tile_starts, i64 tile, i64 row_count) {
  if (tile_starts) return {tile_starts[tile], int(tile_starts[tile + 1] - tile_starts[tile])};
  return {tile * PAIR_SIDE, int(min(row_count - tile * PAIR_SIDE, static_cast<i64>(PAIR_SIDE)))};
}

template <class Real>
struct TilePair {
  const Real *rows, *points;  // The first of each.
  i64 first_row, first_point;
  int row_count, point_count, d, metric;
};

// A thread's pairs in one quadrant, as DistanceTile lays them out. Bit p of a mask is pair p.
struct Quadrant {
  int first_row, first_point;

  __device__ __forceinline__ int get_row(int pair) const {
    return first_row + DistanceTile<float>::row(pair / TILE_EACH);
  }
  __device__ __forceinline__ int get_point(int pair) const {
    return first_point + DistanceTile<float>::column(pair % TILE_EACH);
  }
  __device__ __forceinline__ unsigned mask_valid_pairs(int row_count, int point_count) const {
    unsigned row_bits = 0, point_bits = 0;
#pragma unroll
    for (int i = 0; i < TILE_EACH; ++i) {
      if (get_row(i * TILE_EACH) < row_count) row_bits |= 1u << i * TILE_EACH;
      if (get_point(i) < point_count) point_bits |= 1u << i;
    }
    return row_bits * point_bits;
  }
};

template <class Real>
struct MatrixOutput {
  Real *entries, *mirrored_entries;  // Of the pair's first row and point. The latter may be null.
  i64 pitch;

  __device__ __forceinline__ void store(int row, int point, Real distance) const {
    entries[row * pitch + point] = distance;
    if (mirrored_entries) mirrored_entries[point * pitch + row] = distance;
  }
  __device__ __forceinline__ void take_distances(Quadrant quadrant, unsigned mask,
                                                 const Real (&distances)[THREAD_PAIRS]) const {
    const i64 row = quadrant.get_row(0), point = quadrant.get_point(0);
    Real* first_entry = entries + row * pitch + point;
#pragma unroll
    for (int pair = 0; pair < THREAD_PAIRS; ++pair)
      if (mask >> pair & 1)
        first_entry[(pair / TILE_EACH * pitch + pair % TILE_EACH) * TILE_LANES] = distances[pair];
    if (!mirrored_entries) return;
    first_entry = mirrored_entries + point * pitch + row;
#pragma unroll
    for (int pair = 0; pair < THREAD_PAIRS; ++pair)
      if (mask >> pair & 1)
        first_entry[(pair % TILE_EACH * pitch + pair / TILE_EACH) * TILE_LANES] = distances[pair];
  }
  template <class Measure>
  __device__ __forceinline__ void take_single_pairs(Quadrant quadrant, unsigned mask,
                                                    Measure measure) const {
    for (; mask; mask &= mask - 1) {
      const int row = quadrant.get_row(__ffs(mask) - 1),
                point = quadrant.get_point(__ffs(mask) - 1);
      store(row, point, convert<Real>(measure(row, point)));
    }
  }
};

// Thread t < PAIR_SIDE adds up point t's distances, and thread PAIR_SIDE + t those of row t.
template <class Real>
struct SumOutput {
  static constexpr int PITCH = 2 * TILE_SIDE + 2;
  // Both are in shared memory: the thread's total, and TILE_LANES x PITCH values.
  double& total;
  double* buffer;

  template <class T>
  __device__ __forceinline__ T& get_partial(int part, int side, int index) const {
    return reinterpret_cast<T*>(buffer)[part * PITCH + side * TILE_SIDE + index];
  }
  template <class T>
  __device__ __forceinline__ T& get_point_partial(int j) const {
    return get_partial<T>(threadIdx.x / TILE_LANES, 0, DistanceTile<float>::column(j));
  }
  template <class T>
  __device__ __forceinline__ T& get_row_partial(int i) const {
    return get_partial<T>(threadIdx.x % TILE_LANES, 1, DistanceTile<float>::row(i));
  }
  template <class T>
  __device__ __forceinline__ void add_partials(Quadrant quadrant) {
    __syncthreads();
    const int side = threadIdx.x / PAIR_SIDE;
    const int index = threadIdx.x % PAIR_SIDE - (side ? quadrant.first_row : quadrant.first_point);
    if (index < 0 || index >= TILE_SIDE) return;
    T sum = 0;
#pragma unroll
    for (int part = 0; part < TILE_LANES; ++part) sum += get_partial<T>(part, side, index);
    total += sum;
  }
  // A barrier must separate this from the last use of `buffer`, as DistanceTile's do.
  __device__ __forceinline__ void take_distances(Quadrant quadrant, unsigned mask,
                                                 const Real (&distances)[THREAD_PAIRS]) {
    Real row_sums[TILE_EACH] = {}, point_sums[TILE_EACH] = {};
#pragma unroll
    for (int pair = 0; pair < THREAD_PAIRS; ++pair) {
      const Real distance = mask >> pair & 1 ? distances[pair] : Real(0);
      row_sums[pair / TILE_EACH] += distance;
      point_sums[pair % TILE_EACH] += distance;
    }
#pragma unroll
    for (int i = 0; i < TILE_EACH; ++i) {
      get_row_partial<Real>(i) = row_sums[i];
      get_point_partial<Real>(i) = point_sums[i];
    }
    add_partials<Real>(quadrant);
  }
  template <class Measure>
  __device__ __forceinline__ void take_single_pairs(Quadrant quadrant, unsigned mask,
                                                    Measure measure) {
    if (block_sum(__popc(mask)) == 0) return;
#pragma unroll
    for (int i = 0; i < TILE_EACH; ++i)
      get_row_partial<double>(i) = get_point_partial<double>(i) = 0;
    for (; mask; mask &= mask - 1) {
      const int pair = __ffs(mask) - 1;
      const double distance = measure(quadrant.get_row(pair), quadrant.get_point(pair));
      get_row_partial<double>(pair / TILE_EACH) += distance;
      get_point_partial<double>(pair % TILE_EACH) += distance;
    }
    add_partials<double>(quadrant);
  }
};

// Measures the pairs in `mask`: all of the quadrant at once if `is_dense`, and otherwise one by
// one, with the same bits. Sums that are out of range are repeated in float64. All threads must
// call it with the same `is_dense`.
template <class Real, class Output>
__device__ __forceinline__ void measure_quadrant(const TilePair<Real>& pair, Quadrant quadrant,
                                                 unsigned mask, bool is_dense, Output& output) {
  __shared__ typename DistanceTile<Real>::Shared shared;
  if (is_dense) {
    DistanceTile<Real> tile;
    // These read `pair` anew for each slab, so the tile keeps no addresses in registers.
    auto get_row = [&](int index) {
      return Consecutive<Real>{pair.rows, quadrant.first_row, pair.row_count, pair.d}(index);
    };
    auto get_point = [&](int index) {
      return Consecutive<Real>{pair.points, quadrant.first_point, pair.point_count, pair.d}(index);
    };
    tile.compute(shared, get_row, get_point, pair.d, false, pair.metric == MANHATTAN);
    Real distances[THREAD_PAIRS];
    unsigned in_range_mask = 0;
#pragma unroll
    for (int index = 0; index < THREAD_PAIRS; ++index) {
      const Real sum = tile.sums[index / TILE_EACH][index % TILE_EACH];
      distances[index] = finish_distance(sum, pair.metric);
      if (is_in_range(sum)) in_range_mask |= 1u << index;
    }
    output.take_distances(quadrant, mask & in_range_mask, distances);
    mask &= ~in_range_mask;
  }
  if (sizeof(Real) == sizeof(double) && is_dense) return;
  output.take_single_pairs(quadrant, mask, [&](i64 row, i64 point) -> double {
    const Real *left = pair.rows + row * pair.d, *right = pair.points + point * pair.d;
    if (!is_dense) {
      const Real sum = sum_differences<Real>(left, right, pair.d, pair.metric);
      if (is_in_range(sum)) return finish_distance(sum, pair.metric);
    }
    return finish_distance(sum_differences<double>(left, right, pair.d, pair.metric), pair.metric);
  });
}

// Calls visit(quadrant, mask of valid pairs) for each quadrant that is not empty.
template <class Real, class Visit>
__device__ __forceinline__ void visit_quadrants(const TilePair<Real>& pair, Visit visit) {
#pragma unroll 1
  for (int first_row = 0; first_row < pair.row_count; first_row += TILE_SIDE) {
#pragma unroll 1
    for (int first_point = 0; first_point < pair.point_count; first_point += TILE_SIDE) {
      const Quadrant quadrant = {first_row, first_point};
      visit(quadrant, quadrant.mask_valid_pairs(pair.row_count, pair.point_count));
    }
  }
}

template <class Real>
struct Operands {
  const Real* x;
  i64 row_count;
  const Real* points;
  i64 point_count;
  int d, metric;
  bool is_symmetric;  // The points are the rows, and each pair of tiles is measured only once.

  // Returns the pair in shared memory, where it takes no registers from the loops. All threads must
  // call it.
  __device__ __forceinline__ const TilePair<Real>& share_pair(Span rows, Span columns) const {
    __shared__ TilePair<Real> pair;
    __syncthreads();
    if (threadIdx.x == 0)
      pair = {x + rows.start * d,
              points + columns.start * d,
              rows.start,
              columns.start,
              rows.count,
              columns.count,
              d,
              metric};
    __syncthreads();
    return pair;
  }
};

// A block writes one tile pair of the (row_count, point_count) matrix, which
// measure(pair, row tile, point tile, output) fills.
template <class Real, class Measure>
__device__ __forceinline__ void fill_matrix_block(const Operands<Real>& operands, i64 block,
                                                  Real* matrix, Measure measure) {
  const i64 height = (operands.row_count + PAIR_SIDE - 1) / PAIR_SIDE, pitch = operands.point_count;
  const GridPosition tiles = locate_block(block, height, (pitch + PAIR_SIDE - 1) / PAIR_SIDE);
  if (tiles.down >= height || (operands.is_symmetric && tiles.down > tiles.across)) return;
  const Span rows = get_tile_span(nullptr, tiles.down, operands.row_count);
  const Span points = get_tile_span(nullptr, tiles.across, pitch);
  const bool is_mirrored = operands.is_symmetric && tiles.down < tiles.across;
  MatrixOutput<Real> output = {matrix + rows.start * pitch + points.start,
                               is_mirrored ? matrix + points.start * pitch + rows.start : nullptr,
                               pitch};
  measure(operands.share_pair(rows, points), tiles.down, tiles.across, output);
}

// Piece p is the row tiles piece_starts[p] to piece_starts[p + 1], all of one cluster. A block adds
// the distances from one piece to one tile of points or, if symmetric, to a second piece, to the
// zeroed `piece_sums`, which is (piece_count, point_count). No two blocks share an entry.
template <class Real, class Measure>
__device__ __forceinline__ void add_piece_block(const Operands<Real>& operands, i64 block,
                                                const i64* tile_starts, const i64* piece_starts,
                                                int piece_count, double* piece_sums,
                                                Measure measure) {
  __shared__ double buffer[TILE_LANES * SumOutput<Real>::PITCH], totals[TILE_THREADS];
  const bool is_symmetric = operands.is_symmetric;
  const i64 pitch = operands.point_count;
  const i64 width = is_symmetric ? piece_count : (pitch + PAIR_SIDE - 1) / PAIR_SIDE;
  const GridPosition position = locate_block(block, piece_count, width);
  const int piece = position.down, other = position.across;
  if (piece >= piece_count || (is_symmetric && piece > other)) return;
  // The loop's state is in shared memory, where it takes no registers from the tiles.
  __shared__ int first_row_tile, row_tile_count, first_point_tile, step_count;
  __shared__ double* targets[2];  // Of the sums by point, and by row if mirrored.
  if (threadIdx.x == 0) {
    first_row_tile = piece_starts[piece];
    row_tile_count = piece_starts[piece + 1] - first_row_tile;
    first_point_tile = is_symmetric ? piece_starts[other] : other;
    step_count = row_tile_count * (is_symmetric ? piece_starts[other + 1] - first_point_tile : 1);
    targets[0] = piece_sums + piece * pitch;
    targets[1] = is_symmetric && piece < other ? piece_sums + other * pitch : nullptr;
  }
  __syncthreads();
  for (int step = 0; step < step_count; ++step) {
    const int row_tile = first_row_tile + step % row_tile_count;
    const int point_tile = first_point_tile + step / row_tile_count;
    const TilePair<Real>& pair =
        operands.share_pair(get_tile_span(tile_starts, row_tile, 0),
                            get_tile_span(is_symmetric ? tile_starts : nullptr, point_tile, pitch));
    SumOutput<Real> output = {totals[threadIdx.x], buffer};
    output.total = 0;
    measure(pair, row_tile, point_tile, output);
    const int side = threadIdx.x / PAIR_SIDE, index = threadIdx.x % PAIR_SIDE;
    if (targets[side] && index < (side ? pair.row_count : pair.point_count))
      targets[side][(side ? pair.first_row : pair.first_point) + index] += output.total;
  }
}

#endif
