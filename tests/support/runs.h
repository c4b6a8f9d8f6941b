#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/support/files.h"
#include "tests/support/reference_model.h"
#include "train/trainer.h"

namespace cinch::test {

using Overrides = std::vector<std::string>;
Overrides operator+(Overrides a, const Overrides& b);

// A tiny bowtie with awkward sizes, on seeded random tokens that it writes to `scratch`.
SettingsNode tiny_run(const Scratch& scratch, const Overrides& overrides = {});

// For that model. Branches of unit size would drown its embedding, and leave all tokens so alike that attention's
// gradients are little but rounding. The multipliers keep the stream near unit size instead.
Overrides norm_after();

// The settings, or the plan, of a preset, or with no preset of the tiny bowtie.
train::RunSettings settings_of(const std::string& preset, const Overrides& overrides,
                               std::optional<int> ranks = std::nullopt);
parallel::Plan plan_of(const std::string& preset, const Overrides& overrides, std::optional<int> ranks = std::nullopt);

// A seeded draw of a tiny model, batch and layout on at most `most_ranks` ranks.
struct DrawnRun {
  Overrides recipe;
  Overrides layout;
  int ranks = 1;
  std::string refusal;  // The rule that it breaks, if any.
};
DrawnRun draw_run(uint64_t seed, int most_ranks);
// The plan of the first draw from a seed on that breaks no rule.
parallel::Plan drawn_plan(uint64_t seed, const Overrides& overrides = {});

// An initialized trainer with all that it needs, on the device that the settings name. Without a world, it is one rank.
struct Rig {
  explicit Rig(const SettingsNode& tree, distributed::World* shared_world = nullptr);

  io::StepMetrics step();
  const parallel::Executor& executor() const { return trainer.executor(); }
  const std::vector<parallel::Block>& blocks() const { return executor().blocks(); }
  const Parameter& parameter_of(const parallel::Block& block) const { return plan.parameters[block.parameter]; }
  const std::string& name_of(const parallel::Block& block) const { return parameter_of(block).shape.name; }
  int64_t tensor_bytes() const { return device.backend->allocated_bytes() - scratch_bytes; }
  Matrix download(const cinch::device::Tensor& tensor) const;
  void fill(const cinch::device::Tensor& tensor, float value) const;
  // On one rank: every parameter's weights or gradient, or as kStates its f32 weights, whole.
  Tensors whole(parallel::Region region) const;

  std::unique_ptr<distributed::World> solo = distributed::solo_world();
  distributed::World& world;
  train::RunSettings run;
  parallel::Plan plan;
  io::Dataset data;
  train::Device device;
  std::unique_ptr<distributed::Communicator> connected = device.connect(world, plan);  // Until the trainer takes it.
  int64_t scratch_bytes = device.backend->allocated_bytes();                           // Of connecting.
  train::Trainer trainer;
};

}  // namespace cinch::test
