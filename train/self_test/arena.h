#pragma once

#include <map>
#include <utility>
#include <vector>

#include "device/backend.h"
#include "model/unit.h"

namespace cinch::train {

// Every tensor that a unit's phases name, side by side, with the strides that the executor gives them.
struct ArenaLayout {
  struct Place {
    model::Ref whole;
    device::DType dtype = device::DType::F32;
    int64_t stride = 0;
    int64_t offset = 0;  // In bytes.
  };

  explicit ArenaLayout(const model::Unit& unit);

  std::map<std::pair<model::Ref::Space, int>, Place> places;
  int64_t bytes = 0;
};

// One back end's copy of those. The host sees values of every type as packed floats.
class Arena {
 public:
  // Both must outlive it.
  Arena(device::Backend& backend, const ArenaLayout& layout);

  device::Tensor tensor(const model::Ref& ref) const;
  std::vector<float> read(const model::Ref& ref) const;
  void write(const model::Ref& ref, const std::vector<float>& values);
  // A phase of compute, on a micro-batch with these positions.
  void run(const model::Phase& phase, std::span<const int32_t> positions, float mean_scale);

 private:
  device::Stream& stream_;
  const ArenaLayout& layout_;
  device::Memory memory_;
  model::ReadBacks read_backs_;
};

}  // namespace cinch::train
