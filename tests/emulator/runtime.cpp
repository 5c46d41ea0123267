// Runs a grid: one block at a time, one fiber per thread, each until it meets the others.
#include <dlfcn.h>
#include <link.h>

#include "memory.h"
#include "tensor.h"

static void park(State state, int line, const void* site) {
  current->state = state, current->line = line, current->site = site;
  emu_switch(&current->stack_pointer, scheduler_stack);
}

static void run_thread() {
  launch->entry(launch->slots);
  if (!current->copies.empty()) fault(nullptr, "thread ended with a cp.async in flight");
  park(State::finished, 0, nullptr);
}

static uint16_t half_of(const unsigned* registers, int i) {
  return registers[i / 2] >> 16 * (i % 2);
}

static void multiply(Thread* warp) {
  float a[16][16], b[8][16];
  for (int lane = 0; lane < 32; ++lane) {
    const unsigned b_registers[] = {unsigned(warp[lane].value), unsigned(warp[lane].value >> 32)};
    for (int i = 0; i < 8; ++i) {
      Place at = place_a(lane, i);
      a[at.row][at.column] = decode_half(half_of((const unsigned*)warp[lane].operand, i));
    }
    for (int i = 0; i < 4; ++i) {
      Place at = place_b(lane, i);
      b[at.column][at.row] = decode_half(half_of(b_registers, i));
    }
  }
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) {
      Place at = place_c(lane, i);
      float& sum = static_cast<float*>(warp[lane].result)[i];
      for (int k : {0, 8}) sum = truncated_dot_8(a[at.row] + k, b[at.column] + k, sum);
    }
  ++launch->counters.multiplies;
}

static void load_matrices(Thread* warp) {
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 8; i += 2) {
      Place at = place_loaded(lane, i);
      memcpy((uint16_t*)warp[lane].result + i, (const uint16_t*)warp[at.row].operand + at.column,
             4);
    }
}

#define EACH_LANE(lane, mask) \
  for (unsigned rest = mask, lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

// Completes the operation that `leader` waits at, if all the lanes it names wait there too.
static bool resolve(Thread* warp, unsigned present, const Thread& leader) {
  unsigned mask = leader.mask, votes = 0;
  uint64_t values[32];
  if (mask & ~present) return false;
  EACH_LANE(lane, mask) {
    const Thread& thread = warp[lane];
    if (thread.state != State::at_warp_operation || thread.line != leader.line ||
        thread.operation != leader.operation || thread.mask != mask)
      return false;
    values[lane] = thread.value;
    votes |= unsigned(thread.value != 0) << lane;
  }
  if (leader.operation == WarpOperation::sync) last_warp_barrier[leader.id / 32] = ++now;
  if (leader.operation == WarpOperation::multiply) multiply(warp);
  if (leader.operation == WarpOperation::load_matrices) load_matrices(warp);
  EACH_LANE(lane, mask) {
    Thread& thread = warp[lane];
    thread.state = State::ready;
    if (thread.operation == WarpOperation::ballot) thread.value = votes;
    if (thread.operation == WarpOperation::shuffle)  // A lane outside the mask gives poison.
      thread.value = mask >> thread.source_lane & 1 ? values[thread.source_lane] : ~0ull;
    if (thread.operation == WarpOperation::match) {
      thread.value = 0;
      EACH_LANE(other, mask) thread.value |= uint64_t(values[other] == values[lane]) << other;
    }
  }
  return true;
}

// Runs a warp until each of its lanes has finished or waits for the block.
static bool run_warp(Thread* warp, int lanes) {
  unsigned present = lanes == 32 ? ~0u : (1u << lanes) - 1;
  for (bool progress = true; progress;) {
    for (Thread* thread = warp; thread < warp + lanes; ++thread) {
      if (thread->state != State::ready) continue;
      current = thread;
      emu_switch(&scheduler_stack, thread->stack_pointer);
      current = nullptr;
      if (launch->fault[0]) return false;
    }
    count_requests();
    progress = false;
    const Thread* stuck = nullptr;
    for (Thread* thread = warp; thread < warp + lanes; ++thread) {
      if (thread->state != State::at_warp_operation) continue;
      if (resolve(warp, present, *thread))
        progress = true;
      else
        stuck = thread;
    }
    if (stuck && !progress) {
      fault(stuck->site, "divergent warp operation at line %d", stuck->line);
      return false;
    }
  }
  return true;
}

static bool run_block() {
  uint3 size = launch->block;
  int count = size.x * size.y * size.z;
  block_start = last_barrier = ++now;
  memset((void*)static_shared.start, 0xff, static_shared.bytes);
  memset(dynamic_memory, 0xff, dynamic_shared.bytes);
  for (int id = 0; id < count; ++id) {
    Thread& thread = threads[id];
    thread.id = id, thread.state = State::ready, thread.committed_groups = 0;
    thread.index = {id % size.x, id / size.x % size.y, id / size.x / size.y};
    thread.stack_pointer = new_fiber(stacks + (id + 1) * STACK_BYTES, run_thread);
    thread.copies.clear();
  }
  while (true) {
    for (int first = 0; first < count; first += 32)
      if (!run_warp(threads + first, std::min(32, count - first))) return false;
    Thread* end = threads + count;
    Thread* waiting =
        std::find_if(threads, end, [](auto& t) { return t.state == State::at_barrier; });
    if (waiting == end) return true;
    int votes = 0;
    for (Thread* thread = threads; thread < end; ++thread) {
      if (thread->state != State::at_barrier || thread->line != waiting->line) {
        fault(waiting->site, "divergent barrier: thread %d misses line %d", thread->id,
              waiting->line);
        return false;
      }
      votes += thread->value != 0;
    }
    for (Thread* thread = threads; thread < end; ++thread)
      thread->state = State::ready, thread->value = votes;
    last_barrier = ++now;
  }
}

static int find_segments(dl_phdr_info* info, size_t, void* base) {
  if (info->dlpi_addr != *static_cast<ElfW(Addr)*>(base)) return 0;
  image = {(const char*)info->dlpi_addr, 0, nullptr};
  for (const ElfW(Phdr)* part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum;
       ++part) {
    if (part->p_type == PT_LOAD) image.bytes = part->p_vaddr + part->p_memsz;
    if (part->p_type == PT_TLS) static_shared.bytes = part->p_memsz;
  }
  return 1;
}

static Cell* new_cells(size_t count) { return static_cast<Cell*>(calloc(count + 1, sizeof(Cell))); }

static void map_memory() {
  link_map* map;
  dlinfo(launch->library, RTLD_DI_LINKMAP, &map);
  dl_iterate_phdr(find_segments, &map->l_addr);
  reinterpret_cast<char* (*)()>(dlsym(launch->library, "emu_touch_shared"))();
  dlinfo(launch->library, RTLD_DI_TLS_DATA, &static_shared.start);
  static_shared.cells = new_cells(static_shared.bytes);
  dynamic_shared = {dynamic_memory, size_t(launch->dynamic_bytes),
                    new_cells(launch->dynamic_bytes)};
  global_regions.clear();
  for (Array* array = launch->arrays; array < launch->arrays + launch->array_count; ++array)
    global_regions.push_back(
        {array->start, size_t(array->bytes),
         array->writable ? new_cells(array->bytes / array->item_bytes) : nullptr});
}

static void run_grid() {
  uint3& at = block_index;
  for (at.z = 0; at.z < launch->grid.z; ++at.z)
    for (at.y = 0; at.y < launch->grid.y; ++at.y)
      for (at.x = 0; at.x < launch->grid.x; ++at.x)
        if (!run_block()) return;
}

static uint64_t meet_warp(WarpOperation operation, unsigned mask, uint64_t value, int line,
                          const void* site) {
  if (!(mask >> current->id % 32 & 1)) fault(site, "a lane is missing from its own mask");
  current->operation = operation, current->mask = mask, current->value = value;
  park(State::at_warp_operation, line, site);
  return current->value;
}

static void require_shared(const void* address, const void* site) {
  if (!static_shared.holds((const char*)address, 16) &&
      !dynamic_shared.holds((const char*)address, 16))
    fault(site, "out-of-bounds shared address");
}

extern "C" {

// Not reentrant: the caller holds a lock.
void emu_launch(Launch* request) {
  launch = request;
  now = 0;
  memset(last_warp_barrier, 0, sizeof last_warp_barrier);
  requests.clear();
  visits.clear();
  map_memory();
  uint64_t mode = float_mode();
  set_float_mode(mode | FLUSH_TO_ZERO);
  run_grid();
  set_float_mode(mode);
  free(static_shared.cells);
  free(dynamic_shared.cells);
  for (Region& region : global_regions) free(region.cells);
  if (launch->fault_site)  // As an offset into the library, for addr2line.
    launch->fault_site = (const void*)((const char*)launch->fault_site - image.start - 1);
}

uint3 emu_thread_index() { return current->index; }
uint3 emu_block_index() { return block_index; }
uint3 emu_block_size() { return launch->block; }
uint3 emu_grid_size() { return launch->grid; }
void* emu_dynamic_shared() { return dynamic_memory; }
float emu_half_to_float(unsigned short bits) { return decode_half(bits); }
unsigned short emu_float_to_half(float value) { return encode_half(value); }

int emu_block_barrier(int predicate, int line) {
  current->value = predicate;
  park(State::at_barrier, line, CALLER);
  return current->value;
}

unsigned long long emu_warp(WarpOperation operation, unsigned mask, unsigned long long value,
                            int source_lane, int line) {
  current->source_lane = source_lane;
  return meet_warp(operation, mask, value, line, CALLER);
}

void emu_load_matrices(unsigned* fragment, const void* row, int line) {
  require_shared(row, CALLER);
  check<READ>(row, 16, 16, CALLER);
  current->operand = row, current->result = fragment;
  meet_warp(WarpOperation::load_matrices, ~0u, 0, line, CALLER);
}

void emu_multiply(float* sums, const unsigned* a, unsigned b0, unsigned b1, int line) {
  current->operand = a, current->result = sums;
  meet_warp(WarpOperation::multiply, ~0u, uint64_t(b1) << 32 | b0, line, CALLER);
}

// The target is poison from the start of the copy until the wait that covers it.
void emu_copy_async(void* target, const void* source) {
  require_shared(target, CALLER);
  check<READ>(source, 16, 16, (const char*)CALLER - 1);
  check<WRITE>(target, 16, 16, CALLER);
  memset(target, 0xff, 16);
  current->copies.push_back({target, source, current->committed_groups});
}

void emu_copy_commit() { ++current->committed_groups; }

void emu_copy_wait(int pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->committed_groups - pending; ++copy) {
    check<WRITE>(copy->target, 16, 16, nullptr);
    memcpy(copy->target, copy->source, 16);
  }
  copies.erase(copies.begin(), copy);
}
}
