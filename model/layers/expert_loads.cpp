#include "model/layers/expert_loads.h"

namespace cinch::model {
namespace {

using device::Tensor;

auto counter(const ExpertLoads& loads, const Pass& pass, const Tensor& counts) {
  const std::vector<float>* known =
      pass.read_backs != nullptr && loads.reads_back(pass) ? &pass.read_backs->at(counts.data) : nullptr;
  return [known, &loads](int64_t expert_rank, int64_t expert) {
    return known != nullptr ? static_cast<int64_t>((*known)[expert_rank * loads.experts + expert])
                            : shard(loads.assignments, loads.experts, expert).size();
  };
}

}  // namespace

std::vector<int64_t> ExpertLoads::rows(const Pass& pass, const Tensor& counts) const {
  const auto count = counter(*this, pass, counts);
  const Range own = wave_of(expert_rank);
  std::vector<int64_t> sums(own.size());
  for (int64_t expert = own.begin; expert < own.end; ++expert) {
    for (int sender = 0; sender < expert_size; ++sender) sums[expert - own.begin] += count(sender, expert);
  }
  return sums;
}

// Between two expert-parallel ranks, both ends list the parts in the order of the experts.
void ExpertLoads::list_parts(const Pass& pass, const Tensor& counts, const Tensor& local, const Tensor& remote,
                             bool is_combine, std::vector<device::AllToAllPart>& parts) const {
  const auto count = counter(*this, pass, counts);
  Range rows;
  for (int holder = 0; holder < expert_size; ++holder) {
    const Range held = held_by(holder);
    const Range in_wave = wave_of(holder);
    for (int64_t expert = held.begin; expert < held.end; ++expert) {
      rows = {rows.end, rows.end + count(expert_rank, expert)};
      if (!rows.empty() && in_wave.contains(expert)) parts.push_back({holder, local.row_range(rows), !is_combine});
    }
  }
  rows = {};
  const Range own = wave_of(expert_rank);
  for (int64_t expert = own.begin; expert < own.end; ++expert) {
    for (int sender = 0; sender < expert_size; ++sender) {
      rows = {rows.end, rows.end + count(sender, expert)};
      if (!rows.empty()) parts.push_back({sender, remote.row_range(rows), is_combine});
    }
  }
}

}  // namespace cinch::model
