// Checks every access for bounds, alignment, uninitialised shared memory and races, and counts
// sectors and bank conflicts. g++ calls these hooks because kernels are built with -fsanitize.
#pragma once
#include <algorithm>
#include <cstdlib>
#include <map>
#include <tuple>

#include "machine.h"

enum Access { READ, WRITE, ATOMIC };

// Who touched a location: a thread, several threads of one warp, or several warps.
constexpr uint16_t SEVERAL_LANES = 0x400, SEVERAL_WARPS = 0x800;
struct Touch {
  uint32_t time;
  uint16_t who;
  bool other_block;
};
struct Cell {
  Touch last[3];
};

struct Region {
  const char* start;
  size_t bytes;
  Cell* cells;
  bool holds(const char* address, size_t size) const {
    return size <= bytes && size_t(address - start) <= bytes - size;
  }
};

static Region static_shared, dynamic_shared, image;
static std::vector<Region> global_regions;

inline bool is_ordered(Touch earlier, int id) {
  if (earlier.time < last_barrier || earlier.who == id) return true;
  return (earlier.who & ~SEVERAL_LANES) / 32 == id / 32 &&
         earlier.time < last_warp_barrier[id / 32];
}

template <Access access, bool shared>
inline void touch(Cell& cell, const void* site) {
  int id = current->id;
  if (shared && access != WRITE && cell.last[WRITE].time < block_start)
    fault(site, "uninitialised read of shared memory");
  for (Access other : {READ, WRITE, ATOMIC}) {
    Touch earlier = cell.last[other];
    if (other == access && access != WRITE) continue;
    if (!shared && earlier.time && (earlier.time < block_start || earlier.other_block))
      fault(site, "race with another block in global memory");
    if (!is_ordered(earlier, id))
      fault(site, "race with thread %d in %s memory", earlier.who % 1024,
            shared ? "shared" : "global");
  }
  Touch& mine = cell.last[access];
  if (!shared && mine.time && mine.time < block_start) mine.other_block = true;
  bool same_warp = (mine.who & ~SEVERAL_LANES) / 32 == id / 32;
  mine.who = is_ordered(mine, id) ? id : id | (same_warp ? SEVERAL_LANES : SEVERAL_WARPS);
  mine.time = now;
}

// Lanes run one after another, so a warp's request is rebuilt from each lane's nth visit to an
// instruction since the warp last met.
struct Request {
  uintptr_t address[32];
  size_t size;
  bool shared, write;
};
static std::map<std::pair<const void*, int>, Request> requests;
static std::map<std::pair<const void*, int>, int> visits;

static void record(const void* site, const char* address, size_t size, bool shared, bool write) {
  int lane = current->id % 32;
  Request& request = requests[{site, visits[{site, lane}]++}];
  request.address[lane] = uintptr_t(address);
  request.size = size, request.shared = shared, request.write = write;
}

// The distinct units of `unit` bytes that some lanes touch.
static std::vector<uintptr_t> units(const Request& request, int first, int lanes, size_t unit) {
  std::vector<uintptr_t> found;
  for (int lane = first; lane < first + lanes; ++lane)
    if (uintptr_t start = request.address[lane])
      for (uintptr_t at = start / unit; at * unit < start + request.size; ++at) found.push_back(at);
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

static void count_requests() {
  if (!launch->count_requests) return;
  Counters& counters = launch->counters;
  for (auto& [key, request] : requests) {
    if (!request.shared) {
      (request.write ? counters.sectors_written : counters.sectors_read) +=
          units(request, 0, 32, 32).size();
      continue;
    }
    ++counters.shared_requests;
    int lanes = request.size >= 16 ? 8 : request.size == 8 ? 16 : 32;  // 128 bytes at a time.
    for (int first = 0; first < 32; first += lanes) {
      int words[32] = {}, deepest = 1;
      for (uintptr_t word : units(request, first, lanes, 4))
        deepest = std::max(deepest, ++words[word % 32]);
      counters.bank_conflicts += deepest - 1;
    }
  }
  requests.clear();
  visits.clear();
}

template <Access access>
static void check(const void* pointer, size_t size, size_t alignment, const void* site) {
  const char* address = static_cast<const char*>(pointer);
  if (size_t(address - stacks) < sizeof stacks || !current) return;
  if (uintptr_t(address) & (alignment - 1)) fault(site, "misaligned access of %zu bytes", size);
  for (const Region* region : {&static_shared, &dynamic_shared}) {
    if (!region->holds(address, size)) continue;
    Cell* cells = region->cells + (address - region->start);
    for (size_t byte = 0; byte < size; ++byte) touch<access, true>(cells[byte], site);
    if (launch->count_requests && site) record(site, address, size, true, access != READ);
    return;
  }
  bool read_only = false;
  for (size_t index = 0; index < global_regions.size(); ++index) {
    const Region& region = global_regions[index];
    if (!region.holds(address, size)) continue;
    if (!region.cells && access != READ) {
      read_only = true;
      continue;
    }
    Array& array = launch->arrays[index];
    if (access == READ) array.bytes_read += size;
    if (region.cells) {
      size_t offset = address - region.start;
      for (size_t item = offset / array.item_bytes; item * array.item_bytes < offset + size; ++item)
        touch<access, false>(region.cells[item], site);
    }
    if (launch->count_requests) record(site, address, size, false, access != READ);
    return;
  }
  if (access == READ && image.holds(address, size)) return;  // A constant.
  fault(site, "%s %s of %zu bytes", read_only ? "read-only" : "out-of-bounds",
        access == READ ? "read" : "write", size);
}

#define CALLER __builtin_return_address(0)
#define HOOKS(size)                                                                \
  void __tsan_read##size(void* at) { check<READ>(at, size, size, CALLER); }        \
  void __tsan_write##size(void* at) { check<WRITE>(at, size, size, CALLER); }      \
  void __tsan_unaligned_read##size(void* at) { check<READ>(at, size, 1, CALLER); } \
  void __tsan_unaligned_write##size(void* at) { check<WRITE>(at, size, 1, CALLER); }
#define UNDEFINED(name, what) \
  void __ubsan_handle_##name() { fault(CALLER, what); }

extern "C" {
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16);
void __tsan_init() {}
void __tsan_read_range(void* at, size_t size) { check<READ>(at, size, 1, CALLER); }
void __tsan_write_range(void* at, size_t size) { check<WRITE>(at, size, 1, CALLER); }
void emu_atomic_access(const void* at, unsigned size) { check<ATOMIC>(at, size, size, CALLER); }
UNDEFINED(type_mismatch_v1, "misaligned access")
UNDEFINED(out_of_bounds, "out-of-bounds array index")
UNDEFINED(add_overflow, "signed overflow")
UNDEFINED(sub_overflow, "signed overflow")
UNDEFINED(mul_overflow, "signed overflow")
UNDEFINED(negate_overflow, "signed overflow")
UNDEFINED(divrem_overflow, "integer division by zero")
UNDEFINED(shift_out_of_bounds, "shift past the width of the type")
}
