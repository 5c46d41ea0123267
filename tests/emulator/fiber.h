// A switch between stacks that saves only what the calling convention asks.
#pragma once
#include <cstdint>
#include <cstring>

extern "C" __attribute__((visibility("hidden"))) void emu_switch(void** save, void* resume);

#if defined(__x86_64__)

asm(R"(
  .text
  .type emu_switch, @function
emu_switch:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
)");
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;

// CuPy compiles with -ftz=true.
constexpr uint64_t FLUSH_TO_ZERO = 0x8040;
inline uint64_t float_mode() { return __builtin_ia32_stmxcsr(); }
inline void set_float_mode(uint64_t mode) { __builtin_ia32_ldmxcsr(mode); }

#elif defined(__aarch64__)

asm(R"(
  .text
  .p2align 2
  .type emu_switch, %function
emu_switch:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]; stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]; ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;

constexpr uint64_t FLUSH_TO_ZERO = 1 << 24;
inline uint64_t float_mode() { return __builtin_aarch64_get_fpcr(); }
inline void set_float_mode(uint64_t mode) { __builtin_aarch64_set_fpcr(mode); }

#else
#error "The emulator runs on x86-64 and aarch64."
#endif

// A stack pointer that emu_switch resumes into `entry`, which must never return.
inline void* new_fiber(char* stack_top, void (*entry)()) {
  void** frame = reinterpret_cast<void**>(stack_top) - FRAME_WORDS;
  memset(frame, 0, FRAME_WORDS * sizeof(void*));
  frame[RETURN_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}
