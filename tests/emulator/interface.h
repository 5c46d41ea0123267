// What an emulated kernel asks of the runtime.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

enum class WarpOperation { sync, shuffle, ballot, match, load_matrices, multiply };

extern "C" {
// Constant for the life of a fiber, so the compiler may keep them in registers.
__attribute__((const)) uint3 emu_thread_index();
__attribute__((const)) uint3 emu_block_index();
__attribute__((const)) uint3 emu_block_size();
__attribute__((const)) uint3 emu_grid_size();
__attribute__((const)) void* emu_dynamic_shared();

// Returns how many of the block's threads passed a true predicate.
int emu_block_barrier(int predicate, int line);
unsigned long long emu_warp(WarpOperation operation, unsigned mask, unsigned long long value,
                            int source_lane, int line);
void emu_load_matrices(unsigned* fragment, const void* row, int line);
void emu_multiply(float* sums, const unsigned* a, unsigned b0, unsigned b1, int line);
void emu_atomic_access(const void* address, unsigned size);
void emu_copy_async(void* target, const void* source);
void emu_copy_commit();
void emu_copy_wait(int pending);
float emu_half_to_float(unsigned short bits);
unsigned short emu_float_to_half(float value);
}
