#include "tests/emulator/block.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <bit>
#include <boost/context/detail/fcontext.hpp>

#include "tests/emulator/contract.h"

// Null unless AddressSanitizer is linked.
#pragma weak __sanitizer_start_switch_fiber
#pragma weak __sanitizer_finish_switch_fiber

namespace cinch::emulator {
namespace {

// The layer beneath boost::context::fiber, which would switch stacks behind AddressSanitizer's back.
namespace context = boost::context::detail;

constexpr size_t kStackBytes = 256 << 10;  // With room for a sanitizer's report.
constexpr size_t kStackGuardBytes = 64 << 10;

struct Fiber {
  context::fcontext_t context = nullptr;
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  Fiber* next_idle = nullptr;
};

// A barrier or shuffle at which threads are gathering.
struct Meeting {
  const char* file = nullptr;
  int line = 0;
  unsigned mask = 0;     // The lanes that a shuffle names.
  unsigned arrived = 0;  // A set of lanes for a shuffle, a count of threads for a barrier.
};

struct Block {
  const std::function<void()>* kernel = nullptr;
  std::span<const int> warps;
  bool lanes_descend = false;
  int threads = 0;
  int turn = -1;          // The running warp's place in `warps`.
  unsigned runnable = 0;  // Its lanes that have yet to run up to their next meeting.
  int thread = 0;
  Meeting barrier;
  Meeting shuffle;
  int parity = 0;
};

Block block;
// Two sets, as a lane may post its next value before its partner has read the last.
std::array<std::array<float, kWarpSize>, 2> posted;
std::array<Fiber*, kMaxThreads> parked;  // Null for a thread that has not started, or has ended.

std::array<Fiber, kMaxThreads> pool;
int pool_size = 0;
Fiber* idle = nullptr;
Fiber host;
Fiber* running = &host;

[[gnu::always_inline]] inline void arrive(context::transfer_t from, void* fake_stack) {
  auto* previous = static_cast<Fiber*>(from.data);
  previous->context = from.fctx;
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(fake_stack, &previous->stack, &previous->stack_bytes);
  }
}

// Inlined, as is `park`: the processor mispredicts every return from a call that spans a switch.
[[gnu::always_inline]] inline void switch_to(Fiber* next) {
  if (next == running) return;
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->stack_bytes);
  }
  const context::transfer_t from = context::jump_fcontext(next->context, std::exchange(running, next));
  arrive(from, fake_stack);
}

// Called when the warp has no runnable lane. False once the block has ended.
bool release_lanes() {
  if (Meeting& shuffle = block.shuffle; shuffle.arrived != 0) {
    require(shuffle.arrived == shuffle.mask, "the shuffle at {}:{} names lanes {:#x}, but lanes {:#x} came",
            shuffle.file, shuffle.line, shuffle.mask, shuffle.arrived);
    block.runnable = std::exchange(shuffle.arrived, 0);
    block.parity ^= 1;
    return true;
  }
  if (++block.turn == std::ssize(block.warps)) {
    Meeting& barrier = block.barrier;
    if (barrier.arrived == 0) return false;
    require(std::cmp_equal(barrier.arrived, block.threads), "divergent barrier: {} of {} threads came to {}:{}",
            barrier.arrived, block.threads, barrier.file, barrier.line);
    barrier.arrived = 0;
    block.turn = 0;
  }
  block.runnable = ~0U >> std::max(0, (block.warps[block.turn] + 1) * kWarpSize - block.threads);
  return true;
}

[[gnu::always_inline]] inline bool choose_thread() {
  if (block.runnable == 0 && !release_lanes()) return false;
  const int lane = block.lanes_descend ? 31 - std::countl_zero(block.runnable) : std::countr_zero(block.runnable);
  block.runnable &= ~(1U << lane);
  block.thread = block.warps[block.turn] * kWarpSize + lane;
  threadIdx = blockDim.y == 1 ? uint3{static_cast<unsigned>(block.thread), 0, 0}
                              : uint3{block.thread % blockDim.x, block.thread / blockDim.x, 0};
  return true;
}

// A fiber whose thread has ended takes the next new one, so a kernel without meetings never switches.
[[noreturn]] void fiber_main(context::transfer_t from) {
  arrive(from, nullptr);
  for (;;) {
    (*block.kernel)();
    Fiber* next = choose_thread() ? std::exchange(parked[block.thread], nullptr) : &host;
    if (next == nullptr) continue;
    running->next_idle = std::exchange(idle, running);
    switch_to(next);
  }
}

Fiber* idle_fiber() {
  if (idle != nullptr) return std::exchange(idle, idle->next_idle);
  void* mapping =
      mmap(nullptr, kStackGuardBytes + kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(mapping != MAP_FAILED && mprotect(mapping, kStackGuardBytes, PROT_NONE) == 0, "the host cannot map a stack");
  char* stack = static_cast<char*>(mapping) + kStackGuardBytes;
  const size_t used = kStackBytes - pool_size % 64 * 320;  // Staggered, or all tops would share a few cache sets.
  pool[pool_size] = {context::make_fcontext(stack + used, used, fiber_main), stack, kStackBytes};
  return &pool[pool_size++];
}

// Returns when the running thread is chosen again.
[[gnu::always_inline]] inline void park() {
  parked[block.thread] = running;
  choose_thread();
  Fiber* next = std::exchange(parked[block.thread], nullptr);
  switch_to(next != nullptr ? next : idle_fiber());
}

}  // namespace

void run_block(const std::function<void()>& kernel, std::span<const int> warps, bool lanes_descend) {
  block = {&kernel, warps, lanes_descend, static_cast<int>(blockDim.x * blockDim.y)};
  choose_thread();
  switch_to(idle_fiber());
}

void barrier(const char* file, int line) {
  Meeting& meeting = block.barrier;
  if (meeting.arrived == 0) meeting = {file, line};
  require(meeting.line == line, "divergent barrier: threads wait at {}:{} and at {}:{}", meeting.file, meeting.line,
          file, line);
  ++meeting.arrived;
  park();
}

float shuffle_xor(unsigned mask, float value, int lane_mask, const char* file, int line) {
  Meeting& meeting = block.shuffle;
  if (meeting.arrived == 0) meeting = {file, line, mask};
  const unsigned lane = block.thread % kWarpSize;
  const unsigned partner = lane ^ lane_mask;
  if (meeting.line != line || meeting.mask != mask) {
    violation("a warp's lanes differ in shuffle or mask, at {}:{} and {}:{}", meeting.file, meeting.line, file, line);
  }
  if (partner >= kWarpSize || (mask >> partner & 1) == 0) {
    violation("the shuffle at {}:{} reads a lane that its mask does not name", file, line);
  }
  meeting.arrived |= 1U << lane;
  std::array<float, kWarpSize>& values = posted[block.parity];
  values[lane] = value;
  park();
  return values[partner];
}

}  // namespace cinch::emulator
