#pragma once

#include <cstdint>
#include <vector>

#include "model/unit.h"

namespace cinch::model {

// Where an expert layer's rows lie, which only the counts of a micro-batch tell. On their own rank, the T K rows are
// sorted by expert. Where they are computed, a wave's rows are sorted by expert, and then by the rank that sent them.
struct ExpertLoads {
  int64_t experts = 1;
  int64_t assignments = 1;  // T K
  int expert_rank = 0;
  int expert_size = 1;
  device::DType dtype = device::DType::F32;  // Of the experts' matrices.
  bool is_aligned = false;                   // Their sides are multiples of 8.
  // A rank's experts run in this many waves, so that the rows of one travel while another computes.
  int waves = 1;
  int wave = 0;

  Range held_by(int holder) const { return shard(experts, expert_size, holder); }
  Range wave_of(int holder) const { return shard(held_by(holder).size(), waves, wave).shifted(held_by(holder).begin); }

  bool multiplies_by_device_counts(const Pass& pass) const {
    return is_aligned && pass.stream.takes_device_counts(dtype);
  }
  // The host sizes the all-to-alls, and the matmuls of a stream that cannot.
  bool reads_back(const Pass& pass) const { return expert_size > 1 || !multiplies_by_device_counts(pass); }

  // These take `counts` [expert ranks, E] as it was read back. A pass that reads nothing back gets even counts.

  // For each expert of this rank's wave.
  std::vector<int64_t> rows(const Pass& pass, const device::Tensor& counts) const;
  // What takes the wave's rows from `local` to `remote`, or back.
  void list_parts(const Pass& pass, const device::Tensor& counts, const device::Tensor& local,
                  const device::Tensor& remote, bool is_combine, std::vector<device::AllToAllPart>& parts) const;
};

}  // namespace cinch::model
