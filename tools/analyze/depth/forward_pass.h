#pragma once

#include "model/steps.h"
#include "parallel/runtime/eager_runner.h"

namespace cinch::tools::depth {

using parallel::HostMatrix;

// A model whose weights are on a device, with a runner for windows of one length.
struct LoadedModel {
  const model::ModelSettings& settings;
  parallel::EagerRunner runner;
  std::function<void(double flops)> count;  // Hears of each unit that runs.
  std::span<const TensorShape> tensors;
  std::map<std::string, std::byte*> weights;  // Each tensor's first value.
};

// One that stands between two layers. It can be looked at, and another can carry on from it differently.
class ForwardPass {
 public:
  // Called after each unit, while the runner can read its values.
  using Visit = std::function<void(const model::Probes&)>;

  explicit ForwardPass(LoadedModel& model) : model_(model) {}

  // Embeds a window, which becomes that of all the model's passes.
  void start(const parallel::TokenBatch& window);
  // Goes to where `other` stands. The intervention must concern only later layers.
  void follow(const ForwardPass& other, const model::Intervention& intervention = {});

  // The layers that are behind it.
  int64_t cut() const { return cut_; }
  bool is_at_end() const { return cut_ == model_.settings.layers(); }
  void run_layer(const Visit& visit = {}) { run(builder().layer(cut_++), visit); }
  void run_rest(const Visit& visit = {});
  // [T, pieces * widest]
  HostMatrix state();

  // These end the pass where it stands.
  void read_out(const Visit& visit = {}) { run(builder().read_out(cut_), visit); }
  HostMatrix logits();
  double summed_loss();

 private:
  model::UnitBuilder builder() const { return {model_.settings, model_.runner.placement(), intervention_}; }
  void run(const std::vector<model::ProbedUnit>& units, const Visit& visit = {});

  LoadedModel& model_;
  parallel::EagerRunner::Slices slices_;
  model::Intervention intervention_;
  std::map<std::string, std::string> swapped_;  // The tensor that is read in place of each that a swap moves.
  int64_t cut_ = 0;
};

}  // namespace cinch::tools::depth
