#include "tools/analyze/depth/forward_pass.h"

#include <algorithm>

namespace cinch::tools::depth {

void ForwardPass::run(const std::vector<model::ProbedUnit>& units, const Visit& visit) {
  for (const auto& [unit, probes] : units) {
    std::vector<std::byte*> weights;
    for (const model::Weight& weight : unit.weights) {
      const std::string& name = weight.parts.front().parameter.shape.name;
      weights.push_back(model_.weights.at(swapped_.contains(name) ? swapped_.at(name) : name));
    }
    model_.runner.forward(unit, std::move(weights), slices_);
    if (visit) visit(probes);
    model_.count(static_cast<double>(unit.flops) * static_cast<double>(unit.placement.tokens));
  }
}

void ForwardPass::start(const parallel::TokenBatch& window) {
  model_.runner.set_batch(window);
  model_.runner.clear(slices_);
  intervention_ = {};
  swapped_.clear();
  cut_ = 0;
  run(builder().start());
}

void ForwardPass::follow(const ForwardPass& other, const model::Intervention& intervention) {
  model_.runner.copy(slices_, other.slices_);
  intervention_ = intervention;
  swapped_.clear();
  if (intervention.first >= 0) swapped_ = model::swapped_names(model_.settings, model_.tensors, intervention);
  cut_ = other.cut_;
}

void ForwardPass::run_rest(const Visit& visit) {
  while (!is_at_end()) run_layer(visit);
}

HostMatrix ForwardPass::state() {
  HostMatrix whole{.rows = model_.runner.placement().tokens};
  run(builder().state(cut_), [&](const model::Probes& probes) {
    const int64_t width = probes.state.front().width();
    whole.cols = width * std::ssize(probes.state);
    whole.values.resize(whole.rows * whole.cols);
    for (int64_t index = 0; index < std::ssize(probes.state); ++index) {
      const HostMatrix piece = model_.runner.read(probes.state[index]);
      for (int64_t t = 0; t < whole.rows; ++t) {
        std::ranges::copy(piece.row(t), &whole.values[t * whole.cols + index * width]);
      }
    }
  });
  return whole;
}

HostMatrix ForwardPass::logits() {
  HostMatrix logits;
  read_out();
  run(builder().logits(), [&](const model::Probes& probes) { logits = model_.runner.read(*probes.logits); });
  return logits;
}

double ForwardPass::summed_loss() {
  read_out();
  run(builder().head());
  return model_.runner.summed_loss();
}

}  // namespace cinch::tools::depth
