// The state of the one launch in progress.
#pragma once
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <vector>

#include "fiber.h"
#include "interface.h"

constexpr int MAX_THREADS = 1024;
// The odd cache line keeps the fibers' stacks out of each other's cache sets.
constexpr size_t STACK_BYTES = 96 * 1024 + 64;

// Array, Counters and Launch are mirrored in device.py.
struct Array {
  char* start;
  int64_t bytes, item_bytes, writable, bytes_read;
};

struct Counters {
  int64_t sectors_read, sectors_written, shared_requests, bank_conflicts, multiplies;
};

struct Launch {
  void (*entry)(const long long*);
  const long long* slots;
  void* library;
  Array* arrays;
  int64_t array_count, dynamic_bytes, count_requests;
  uint3 grid, block;
  Counters counters;
  const void* fault_site;
  char fault[256];
};

enum class State { ready, at_barrier, at_warp_operation, finished };

struct AsyncCopy {
  void* target;
  const void* source;
  int group;
};

struct Thread {
  void* stack_pointer;
  State state;
  int id, line;
  uint3 index;
  const void* site;
  WarpOperation operation;
  unsigned mask;
  int source_lane;
  uint64_t value;
  const void* operand;  // A row address, or an A fragment.
  void* result;
  std::vector<AsyncCopy> copies;
  int committed_groups;
};

static Launch* launch;
static Thread threads[MAX_THREADS];
static Thread* current;  // Null while the scheduler runs.
static void* scheduler_stack;
static uint3 block_index;
alignas(64) static char stacks[MAX_THREADS * STACK_BYTES];
alignas(128) static char dynamic_memory[256 * 1024];

// Time advances at every barrier, which is what orders two threads' accesses.
static uint32_t now, block_start, last_barrier, last_warp_barrier[MAX_THREADS / 32];

// Records the first fault. From a fiber it never returns.
__attribute__((cold, format(printf, 2, 3))) static void fault(const void* site, const char* format,
                                                              ...) {
  if (!launch->fault[0]) {
    va_list arguments;
    va_start(arguments, format);
    int used = vsnprintf(launch->fault, 180, format, arguments);
    va_end(arguments);
    snprintf(launch->fault + (used < 179 ? used : 179), 70, " (block %u,%u,%u, thread %d)",
             block_index.x, block_index.y, block_index.z, current ? current->id : -1);
    launch->fault_site = site;
  }
  if (current) emu_switch(&current->stack_pointer, scheduler_stack);
}
