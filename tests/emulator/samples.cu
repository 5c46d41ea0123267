// Kernels that test the emulator: right ones, and one planted bug per value of `bug`.
#include "distance_tile.cuh"

extern "C" __global__ void __launch_bounds__(64) reverse(const float* in, float* out, int bug) {
  __shared__ float tile[64];
  int lane = threadIdx.x, first = blockIdx.x * 64;
  if (bug != 1 || lane) tile[lane + (bug == 2)] = in[first + lane + (bug == 3)];
  if (bug == 4) __syncwarp();
  else if (bug != 5 || lane < 32) __syncthreads();
  out[(bug == 6 ? 0 : first) + lane] = tile[63 - lane];
  if (bug == 7) tile[lane] = 0;
  if (bug == 8) out[first + lane] = load_pack<4>(in + 1).at[0];
  if (bug == 9 && lane % 2) out[first + lane] = __shfl_xor_sync(ALL_LANES, 1.0f, 1);
  if (bug == 10) dynamic_shared<float>()[lane] = 0;
  if (bug == 11) out[first + lane] = (lane + 1) * (bug << 27);
  if (bug == 12) const_cast<float*>(in)[first + lane] = 0;
  if (bug == 13) out[first] = 0;
}

extern "C" __global__ void collectives(const int* in, int* out, u64* total, double* sums) {
  int value = in[threadIdx.x];
  out += threadIdx.x * 7;
  out[0] = __shfl_sync(ALL_LANES, value, 3, 8);
  out[1] = __shfl_up_sync(ALL_LANES, value, 2);
  out[2] = __shfl_down_sync(ALL_LANES, value, 2, 16);
  out[3] = __popc(__ballot_sync(ALL_LANES, value % 2));
  out[4] = __popc(__match_any_sync(ALL_LANES, value));
  out[5] = __syncthreads_count(value > 4);
  out[6] = warp_max(value);
  atomicAdd(total, static_cast<u64>(value));
  sums[threadIdx.x] = block_sum(sqrt(static_cast<double>(value)));
}

extern "C" __global__ void strided(const float* in, float* out, int stride) {
  float* tile = dynamic_shared<float>();
  tile[threadIdx.x * stride] = in[threadIdx.x * stride];
  __syncwarp();
  out[threadIdx.x] = tile[0];
}

extern "C" __global__ void through_half(const float* in, half* narrow, float* wide) {
  narrow[global_thread()] = float_to_half(in[global_thread()]);
  wide[global_thread()] = half_to_float(narrow[global_thread()]);
}

// out (16 x 16) = a (16 x 16) times the transpose of b (16 x 16), on one warp.
extern "C" __global__ void product(const half* a, const half* b, float* out, int bug) {
  __shared__ __align__(16) half tiles[2][256];
  int lane = threadIdx.x;
  copy_async_16(tiles[0] + lane * 8, a + lane * 8);
  copy_async_16(tiles[1] + lane * 8, b + lane * 8);
  copy_async_commit();
  if (bug != 1) copy_async_wait<0>();
  if (bug != 2) __syncwarp();
  unsigned left[4], right[4];
  load_matrices(left, tiles[0] + lane % 16 * 16 + lane / 16 * 8);
  load_matrices(right, tiles[1] + lane % 16 * 16 + lane / 16 * 8);
  for (int side = 0; side < 2; ++side) {
    float sums[4] = {};
    multiply_16x8x16(sums, left, right[side], right[side + 2]);
    for (int i = 0; i < 4; ++i)
      out[(lane / 4 + i / 2 * 8) * 16 + side * 8 + lane % 4 * 2 + i % 2] = sums[i];
  }
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
    tile_distances(const float* x, int n, int d, float* out) {
  __shared__ DistanceTile<float>::Shared shared;
  DistanceTile<float> tile;
  tile.compute(shared, Consecutive<float>{x, 0, n, d}, Consecutive<float>{x, 0, n, d}, d, false);
  for (int i = 0; i < TILE_EACH; ++i)
    for (int j = 0; j < TILE_EACH; ++j)
      if (tile.row(i) < n && tile.column(j) < n)
        out[tile.row(i) * n + tile.column(j)] = tile.sums[i][j];
}
