#pragma once

#include <optional>
#include <string>
#include <vector>

#include "inference/stored_model.h"
#include "parallel/runtime/executor.h"
#include "train/setup/device.h"
#include "train/setup/settings.h"

namespace cinch::inference {

// A stored model on the ranks of a job, for forward passes: it holds no gradients and no optimizer, and writes no file.
// The constructor and load() are collective, and bad input is a SharedError.
class Inference {
 public:
  // Opens the model and the device. Of the stored settings, only `model`, `data` and a precision of fp32 carry over.
  // `overrides` may set the device, the threads, the precision, the layout and `data`. The world must outlive it.
  Inference(const std::filesystem::path& path, const std::vector<std::string>& overrides, distributed::World& world);
  Inference(const Inference&) = delete;
  Inference& operator=(const Inference&) = delete;

  struct Shape {
    int64_t sequence = 1;
    int64_t sequences = 1;  // In all, to size a pass by. The plan's batch says how many each pass takes.
    bool documents = false;
    // As in model::Execution. `sequence` is then one, and the cache holds as many of `sequences` as memory allows.
    int64_t cached_tokens = 0;
  };
  // Plans, allocates, and reads the weights, in place of any earlier shape's. It comes before plan() and executor().
  void load(const Shape& shape);

  const StoredModel& stored() const { return *stored_; }
  StoredModel& stored() { return *stored_; }
  // As they were given, whatever the shape.
  const train::RunSettings& settings() const { return run_; }
  distributed::World& world() const { return world_; }
  device::Backend& backend() const { return *device_.backend; }
  const parallel::Plan& plan() const { return plan_; }
  // Its train() must not be called.
  parallel::Executor& executor() { return *executor_; }

 private:
  train::RunSettings settings_for(const Shape& shape) const;

  distributed::World& world_;
  std::optional<StoredModel> stored_;
  SettingsNode tree_;
  train::Device device_;
  train::RunSettings run_;
  parallel::Plan plan_;
  std::optional<parallel::Executor> executor_;
};

}  // namespace cinch::inference
