// The order of a query's candidate neighbours, which every search for one shares.
#ifndef GPUKM_NEIGHBOR_CUH
#define GPUKM_NEIGHBOR_CUH

#include "common.cuh"

struct Neighbor {
  double cost;
  int slot;

  static __device__ __forceinline__ Neighbor none() { return {Limits<double>::infinity(), -1}; }

  // Of equal costs the least slot ^ query wins, so the result does not depend on the order.
  __device__ __forceinline__ void consider(Neighbor other, int query) {
    const bool wins_tie = unsigned(other.slot ^ query) < unsigned(slot ^ query);
    if (other.cost < cost || (other.cost == cost && wins_tie)) *this = other;
  }

  __device__ __forceinline__ void agree_across_warp(int query) {
#pragma unroll
    for (int step = WARP / 2; step > 0; step /= 2)
      consider({__shfl_xor_sync(ALL_LANES, cost, step), __shfl_xor_sync(ALL_LANES, slot, step)},
               query);
  }

  // Both go as float64, so that the host reads them in one copy.
  __device__ __forceinline__ void write(double* pair) const {
    store_pack<2>(pair, Pack<double, 2>{{double(slot), cost}});
  }
  static __device__ __forceinline__ Neighbor read(const double* pair) {
    const Pack<double, 2> both = load_pack<2>(pair);
    return {both.at[1], int(both.at[0])};
  }
};

#endif
