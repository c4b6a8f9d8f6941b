#include "parallel/runtime/weight_loader.h"

#include <algorithm>

namespace cinch::parallel {

std::vector<Box> row_blocks(const Box& whole) {
  const int64_t rows = std::max<int64_t>(1, device::kCpuTraits.block_values / whole.cols.size());
  std::vector<Box> blocks(ceil_div(whole.rows.size(), rows), whole);
  for (int64_t i = 0; i < std::ssize(blocks); ++i) blocks[i].rows = intersect(whole.rows, Range{i, i + 1}.scaled(rows));
  return blocks;
}

void WeightLoader::set_source(ReadWeights source) {
  source_ = std::move(source);
  for (auto& [name, slot] : slots_) slot.loaded_unit.clear();
}

// In f32 no weight is padded.
void WeightLoader::upload(const model::Weight& weight, std::span<const int32_t> only_rows, std::byte* place) {
  std::vector<float> values;
  for (const auto& [parameter, whole] : weight.parts) {
    std::vector<Box> boxes = only_rows.empty() ? row_blocks(whole) : std::vector<Box>();
    for (const int32_t row : only_rows) boxes.push_back({{row, row + 1}, whole.cols});
    const auto part = device::Tensor::packed(place, whole.rows.size(), whole.cols.size());
    for (const Box& box : boxes) {
      values.resize(box.size());
      source_(parameter, box, values);
      backend_.stream().upload(part.view(box), values.data());
    }
    place += part.bytes();
  }
}

std::vector<std::byte*> WeightLoader::load(const model::Unit& unit, std::span<const int32_t> only_rows) {
  const auto bytes_of = [](const model::Weight& weight) {
    return round_up(weight.rows() * weight.cols() * device::kF32Bytes, device::kAlignment);
  };
  int64_t bytes = 0;
  for (const model::Weight& weight : unit.weights) bytes += bytes_of(weight);
  Slot& slot = slots_[keeps_all_ ? unit.name : ""];
  std::byte* next = slot.memory.reserve(backend_, bytes, "the weights");
  std::vector<std::byte*> places;
  for (const model::Weight& weight : unit.weights) {
    places.push_back(std::exchange(next, next + bytes_of(weight)));
    if (slot.loaded_unit != unit.name) upload(weight, only_rows, places.back());
  }
  slot.loaded_unit = only_rows.empty() ? unit.name : "";
  return places;
}

}  // namespace cinch::parallel
