#pragma once

#include <cstdint>
#include <vector>

#include "model/unit.h"

namespace cinch::model {

// Where an expert layer's rows lie, which only the counts of a micro-batch tell. On their own rank, the T K rows are
// sorted by expert. Where they are computed, a wave's rows are sorted by expert, and then by the rank that sent them.
struct ExpertLoads {
  int64_t experts = 1;
  int64_t assignments = 1;  // T K, on every rank.
  int expert_rank = 0;
  int expert_size = 1;
  // A rank's experts run in this many waves, so that the rows of one travel while another computes.
  int waves = 1;
  int wave = 0;

  Range held_by(int holder) const { return shard(experts, expert_size, holder); }
  Range wave_of(int holder) const { return shard(held_by(holder).size(), waves, wave).shifted(held_by(holder).begin); }

  // These take `counts` [expert ranks, E] as it was read back. A pass that reads nothing back gets even counts.

  // For each expert of this rank's wave.
  std::vector<int64_t> rows(const Pass& pass, const device::Tensor& counts) const;
  // What takes the wave's rows from `local` to `remote`, or back.
  void list_parts(const Pass& pass, const device::Tensor& counts, const device::Tensor& local,
                  const device::Tensor& remote, bool is_combine, std::vector<device::AllToAllPart>& parts) const;
};

}  // namespace cinch::model
