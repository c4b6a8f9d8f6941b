#include "tests/emulator/launch.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <set>
#include <string_view>

#include "tests/emulator/block.h"
#include "tests/emulator/contract.h"
#include "tests/emulator/counts.h"
#include "tests/emulator/faults.h"
#include "tests/emulator/memory.h"
#include "tests/emulator/streams.h"

namespace cinch::emulator {
namespace {

constexpr size_t kMaxSharedBytes = 48 << 10;

enum class Order { kAscending, kDescending, kShuffled };

std::string_view variable(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? "" : text;
}

Order choose_order(std::mt19937& random) {
  const std::string_view name = variable("CINCH_EMULATED_ORDER");
  if (name.empty()) return static_cast<Order>(random() % 3);
  if (name == "ascending") return Order::kAscending;
  if (name == "descending") return Order::kDescending;
  require(name == "shuffled", "CINCH_EMULATED_ORDER must be ascending, descending or shuffled");
  return Order::kShuffled;
}

void arrange(std::vector<int>& indices, Order order, std::mt19937& random) {
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kDescending) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random);
}

// One allocation for each size, so that each ends at a guard.
float* shared_memory_of(size_t bytes) {
  static std::map<size_t, void*> by_size;
  void*& memory = by_size[bytes];
  if (memory == nullptr) memory = allocate(Space::kShared, bytes);
  return static_cast<float*>(memory);
}

void run_grid(const std::function<void()>& body, size_t shared_bytes, Order order, std::mt19937& random,
              bool loses_block) {
  dynamic_shared_memory = shared_memory_of(shared_bytes);
  std::vector<int> blocks(size_t{gridDim.x} * gridDim.y);
  std::vector<int> warps((blockDim.x * blockDim.y + kWarpSize - 1) / kWarpSize);
  arrange(blocks, order, random);
  if (loses_block) std::erase(blocks, 0);
  for (const unsigned index : blocks) {
    blockIdx = {index % gridDim.x, index / gridDim.x, 0};
    std::memset(dynamic_shared_memory, kNanByte, shared_bytes);
    arrange(warps, order, random);
    run_block(body, warps, order == Order::kShuffled ? random() % 2 == 0 : order == Order::kDescending);
  }
  check_margins(dynamic_shared_memory);
}

}  // namespace

void load_kernel(const void* kernel) {
  static std::set<const void*> loaded;
  if (loaded.insert(kernel).second && variable("CUDA_MODULE_LOADING") != "EAGER") {
    require_no_transfers("the first launch of a kernel");
  }
}

void enqueue_kernel(const void* kernel, dim3 blocks, dim3 threads, size_t shared_bytes, cudaStream_t stream,
                    std::function<void()> body) {
  const uint64_t block_size = uint64_t{threads.x} * threads.y;
  require(block_size >= 1 && block_size <= kMaxThreads && threads.z == 1, "launch of {} x {} x {} threads", threads.x,
          threads.y, threads.z);
  require(blocks.x >= 1 && std::in_range<int>(blocks.x) && blocks.y >= 1 && blocks.y <= 65535 && blocks.z == 1,
          "launch of {} x {} x {} blocks", blocks.x, blocks.y, blocks.z);
  require(shared_bytes <= kMaxSharedBytes, "launch with {} bytes of shared memory", shared_bytes);
  load_kernel(kernel);
  ++counts.launches;
  const bool loses_block =
      has_fault("kernel") && setting("CINCH_EMULATED_FAULTY_LAUNCH", counts.launches) == counts.launches;
  static std::mt19937 random;
  enqueue(stream, [=, order = choose_order(random), body = std::move(body)] {
    gridDim = blocks;
    blockDim = threads;
    run_grid(body, shared_bytes, order, random, loses_block);
  });
}

void check_kernel_argument(const void* address) {
  require(address == nullptr || lies_in(Space::kDevice, address, 0) || lies_in(Space::kPinned, address, 0),
          "a kernel's argument points to neither device nor pinned memory");
}

}  // namespace cinch::emulator
