#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "device/backend.h"
#include "model/unit.h"

namespace cinch::parallel {

// Sequences, end to end. Only the loss needs targets, and only documents have positions.
struct TokenBatch {
  std::vector<int32_t> tokens, targets, positions;
};

struct HostMatrix {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<float> values;

  std::span<const float> row(int64_t index) const { return std::span(values).subspan(index * cols, cols); }
};

// Device memory that grows to the most that is asked of it, and then loses its content.
class Scratch {
 public:
  std::byte* reserve(device::Backend& backend, int64_t bytes, const char* purpose);

 private:
  device::Memory memory_;
  int64_t bytes_ = 0;
};

// Runs units one at a time, in any order, on one rank. An executor cannot: its program is fixed, and its buffers die as
// soon as they can.
class EagerRunner {
 public:
  struct OwnedTensor {
    device::Memory memory;
    device::Tensor tensor;
  };
  // What units share, or its gradient. Each slice grows to the columns that are named, with zeros.
  using Slices = std::map<int, OwnedTensor>;

  // For units that were built for `placement`.
  EagerRunner(device::Backend& backend, const model::Placement& placement, bool with_backward = false);

  const model::Placement& placement() const { return placement_; }
  void set_batch(const TokenBatch& batch);

  device::Tensor columns(Slices& slices, int slice, Range cols, device::DType dtype = device::DType::F32);
  void clear(Slices& slices);
  void copy(Slices& to, const Slices& from);

  // `weights` says where each of the unit's lies. The unit and the slices must outlive any read() or backward().
  void forward(const model::Unit& unit, std::vector<std::byte*> weights, Slices& slices,
               const std::function<void(const model::Phase&)>& after_phase = {});
  // The input gradients of the unit that ran last, whose values it uses up. The routers' own loss is left out.
  void backward(Slices& gradients);

  // A value of the unit that ran last.
  HostMatrix read(const model::Ref& ref) { return download(tensor(ref)); }
  HostMatrix download(const device::Tensor& from);
  // Over the batch, after the head. A masked target adds nothing.
  double summed_loss();

 private:
  using Space = model::Ref::Space;

  OwnedTensor allocate(int64_t rows, int64_t cols, int64_t stride, device::DType dtype, const char* purpose);
  void place_temporaries();
  device::Tensor tensor(const model::Ref& ref);
  void run(const std::vector<model::Phase>& phases, const std::function<void(const model::Phase&)>& after_phase);

  device::Backend& backend_;
  device::Stream& stream_;
  model::Placement placement_;
  bool with_backward_;
  std::map<Space, OwnedTensor> per_token_;
  std::vector<int32_t> positions_;
  std::map<std::string, OwnedTensor> tables_;
  Scratch scratch_;
  model::ReadBacks read_backs_;

  // Of the unit that ran last.
  const model::Unit* unit_ = nullptr;
  std::vector<std::byte*> weights_;
  Slices* slices_ = nullptr;
  Slices* gradients_ = nullptr;
  std::map<std::pair<Space, int>, device::Tensor> temporaries_;
};

}  // namespace cinch::parallel
