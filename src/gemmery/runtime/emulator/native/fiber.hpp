// Fibers: stacks, and the switch between them. The only code here that depends on the processor.

#include <sys/mman.h>

#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = unsigned long long;
using i64 = long long;

// Pushes the registers that a call must preserve, saves the stack pointer, and pops them from `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** from, void* to) asm("gemmery_switch_stack");

#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
.text
.globl gemmery_switch_stack
gemmery_switch_stack:
  pushq %rbp; pushq %rbx; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbx; popq %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
.text
.p2align 2
.globl gemmery_switch_stack
gemmery_switch_stack:
  stp x19, x20, [sp, #-160]!
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x19, x20, [sp], #160
  ret
)");
#else
#error "gemmery's emulator runs on x86-64 and arm64"
#endif

// Readies the `index`th stack so that switching to it calls `entry`, which must never return.
// Stacks are kept for the next launch. Gives null if there is no memory.
inline void* prepare_stack(size_t index, void (*entry)()) {
  constexpr size_t STACK_BYTES = 512 << 10;
  static std::vector<char*> stacks;
  while (stacks.size() <= index) {
    void* memory = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (memory == MAP_FAILED) return nullptr;
    stacks.push_back(static_cast<char*>(memory));
  }
  // Staggered, or the tops of all stacks would compete for one set of the cache.
  void** frame = reinterpret_cast<void**>(stacks[index] + STACK_BYTES - index % 256 * 192) - FRAME_WORDS;
  std::fill_n(frame, FRAME_WORDS, nullptr);
  frame[RETURN_WORD] = reinterpret_cast<void*>(entry);
  return frame;
}
