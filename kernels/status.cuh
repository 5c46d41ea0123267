// The record that the kernels of consecutive Lloyd iterations pass on, so that the host need not
// wait between them. gpukm/backends/cuda/kmeans/center_state.py mirrors its layout.
#ifndef GPUKM_STATUS_CUH
#define GPUKM_STATUS_CUH

#include "common.cuh"

// After any reason but RUNNING, every kernel returns at once.
enum StopReason { RUNNING, CONVERGED, EMPTY_CLUSTER, FILTER_REJECTED };

struct Status {
  int stop_reason;
  int step_count;        // Center updates completed since the host last supplied centers.
  int has_labels;        // Whether labels, slacks and sums describe the previous centers.
  float max_shift;       // The longest move of a center, in scaled units.
  float scaled_error;    // The error of the scaled centers: see write_center_forms in centers.cu.
  float rounding_error;  // The longest move of a center by rounding to float32, unscaled.
  double gain;           // Of the last completed update.
};

// Rows are assigned in segments, each with these counters. update_centers resets them.
enum Counter { STALE_ROW_COUNT, RECHECK_COUNT, COUNTERS_PER_SEGMENT };

__device__ __forceinline__ const Status& get_status(const void* address) {
  return *static_cast<const Status*>(address);
}

// The rows of a segment that need a search: all of them, or those that list_stale_rows listed.
struct StaleRows {
  const int* list;
  int count;

  __device__ __forceinline__ StaleRows(const Status& status, const int* stale_rows,
                                       const u64* counters, int n)
      : list(status.has_labels ? stale_rows : nullptr),
        count(status.has_labels ? static_cast<int>(counters[STALE_ROW_COUNT]) : n) {}

  // Positions past the end repeat the last row.
  __device__ __forceinline__ int get_row(int position) const {
    position = min(position, count - 1);
    return list ? list[position] : position;
  }
};

#endif
