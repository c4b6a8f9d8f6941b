#pragma once

#include "tools/analyze/depth/runner.h"

namespace cinch::tools::depth {

// A forward pass that stands between two layers. It can be looked at, and another can carry on from it differently.
class Walk {
 public:
  explicit Walk(Runner& runner) : runner_(runner) {}

  // Embeds a passage, which becomes that of all the runner's walks.
  void start(const Passage& passage);
  // Goes to where `other` stands. The surgery must concern only later layers.
  void follow(const Walk& other, const model::Intervention& surgery = {});

  // The layers that are behind it.
  int64_t cut() const { return cut_; }
  bool is_at_end() const { return cut_ == runner_.subject().model.layers(); }
  void pass_layer(const Runner::Visit& visit = {});
  void pass_rest(const Runner::Visit& visit = {});
  // [T, pieces * widest]
  Values state();

  // These end the walk where it stands.
  void read_out(const Runner::Visit& visit = {});
  Values logits();
  double summed_loss();

 private:
  model::UnitBuilder steps() const { return {runner_.subject().model, runner_.placement(), surgery_}; }
  void run(const std::vector<model::ProbedUnit>& some, const Runner::Visit& visit = {});

  Runner& runner_;
  Runner::Slices slices_;
  model::Intervention surgery_;
  Runner::Names names_;
  int64_t cut_ = 0;
};

}  // namespace cinch::tools::depth
