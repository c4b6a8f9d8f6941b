#pragma once

#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "model/steps.h"
#include "tools/analyze/depth/held.h"

namespace cinch::tools::depth {

// One sequence, as a model takes it.
struct Passage {
  std::span<const int32_t> tokens, targets;
  std::span<const int32_t> positions;  // Empty without documents.
};

// Values on the host, row by row.
struct Values {
  int64_t rows = 0;
  int64_t cols = 0;
  std::vector<float> all;

  std::span<const float> row(int64_t index) const { return std::span(all).subspan(index * cols, cols); }
};

// A model whose weights are on a device.
struct Subject {
  const model::ModelSettings& model;
  std::span<const TensorShape> tensors;
  model::Execution execution;
  device::Backend& backend;
  std::map<std::string, std::byte*> weights;  // Each tensor's first value.
};

// Runs the forward phases of units one unit at a time, in any order, on one rank. An executor cannot: its program is
// fixed, and its buffers die as soon as they can.
class Runner {
 public:
  // What units share. Each grows to what they name, with zeros.
  using Slices = std::map<int, Held>;
  using Names = std::map<std::string, std::string>;
  // Called after each unit, while read() can reach its values.
  using Visit = std::function<void(const model::Probes&)>;

  // `count` hears of the FLOPs of each unit that runs. The subject must outlive the runner.
  Runner(const Subject& subject, int64_t length, std::function<void(double)> count);
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;

  const Subject& subject() const { return subject_; }
  const model::Placement& placement() const { return placement_; }

  void set_passage(const Passage& passage);
  void clear(Slices& slices);
  void copy(Slices& to, const Slices& from);
  // A weight whose name is in `names` is read from the tensor that it maps to.
  void run(const std::vector<model::ProbedUnit>& steps, Slices& slices, const Names& names, const Visit& visit);
  Values read(const model::Ref& ref);
  // Of all the tokens, after the head. A masked target adds nothing.
  double summed_loss();

 private:
  device::Tensor slice(Slices& slices, int index, int64_t cols, device::DType dtype);
  void place_buffers(const model::Unit& unit);
  device::Tensor tensor(const model::Ref& ref);
  Values download(const device::Tensor& from);

  const Subject& subject_;
  device::Stream& stream_;
  model::Placement placement_;
  std::function<void(double)> count_;
  Held tokens_, targets_, positions_, losses_;
  int64_t documents_ = 0;
  Tables tables_;
  device::Memory scratch_;
  int64_t scratch_bytes_ = 0;
  model::ReadBacks read_backs_;

  // Of the unit that is running.
  const model::Unit* unit_ = nullptr;
  Slices* slices_ = nullptr;
  const Names* names_ = nullptr;
  std::vector<device::Tensor> buffers_;
};

}  // namespace cinch::tools::depth
