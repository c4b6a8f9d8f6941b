#include <atomic>
#include <cstdlib>

#include "device/cpu/backend.h"
#include "tests/support/runs.h"

namespace {

std::atomic<size_t> largest_allocation = 0;

}  // namespace

[[gnu::noinline]] void* operator new(size_t bytes) {
  if (bytes > largest_allocation) largest_allocation = bytes;
  return std::malloc(bytes);
}
[[gnu::noinline]] void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::noinline]] void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace cinch::test {
namespace {

TEST(Allocation, NoTensorMemoryAfterTheFirstStep) {
  constexpr size_t kSequence = 512;
  const Scratch scratch;
  const Rig rig(tiny_run(
      scratch, {fmt::format("data.sequence={}", kSequence), "data.split=0.3", "train.batch=2", "train.micro_batch=1"}));
  train::Device counted{.backend = device::cpu::make_backend()};
  device::cpu::use_threads(2);
  train::Trainer trainer(rig.run, rig.plan, rig.data, counted, rig.world);
  trainer.initialize();
  const int64_t planned = counted.backend->allocated_bytes();
  const auto step = [&] {
    trainer.compute_gradients();
    trainer.update();
  };

  largest_allocation = 0;
  step();
  // The kernels' workspace is all that the first step adds, and it is far from one head's scores.
  EXPECT_LT(largest_allocation, kSequence * kSequence * sizeof(float) / 2);
  largest_allocation = 0;
  step();
  trainer.validate();
  step();
  EXPECT_EQ(counted.backend->allocated_bytes(), planned);
  EXPECT_LE(largest_allocation, (kSequence + 1) * sizeof(int32_t));  // The ids of one sequence.
}

}  // namespace
}  // namespace cinch::test
