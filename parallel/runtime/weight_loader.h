#pragma once

#include "parallel/runtime/eager_runner.h"
#include "parallel/runtime/executor.h"

namespace cinch::parallel {

// Cuts a whole tensor into boxes of a few MiB, from the top down.
std::vector<Box> row_blocks(const Box& whole);

// Brings an eager runner's weights to the device, in f32, when their unit runs. So a model need not fit the memory.
class WeightLoader {
 public:
  // Without `keeps_all`, it holds one unit's weights at a time.
  WeightLoader(device::Backend& backend, bool keeps_all) : backend_(backend), keeps_all_(keeps_all) {}

  // Forgets what was loaded.
  void set_source(ReadWeights source);
  // Returns where each of the unit's weights lies. With `only_rows`, the others of an embedding stay undefined.
  std::vector<std::byte*> load(const model::Unit& unit, std::span<const int32_t> only_rows = {});

 private:
  struct Slot {
    Scratch memory;
    std::string loaded_unit;
  };

  void upload(const model::Weight& weight, std::span<const int32_t> only_rows, std::byte* place);

  device::Backend& backend_;
  bool keeps_all_;
  ReadWeights source_;
  std::map<std::string, Slot> slots_;
};

}  // namespace cinch::parallel
