#pragma once

#include <array>
#include <map>

#include "core/progress_bar.h"
#include "io/file/json.h"
#include "tools/analyze/criticality/batches.h"
#include "train/setup/device.h"

namespace cinch::tools::criticality {

// How far a few steps of training move a model's values, at three sizes. Where a parametrization transfers its learning
// rate, the sizes agree.
class CoordinateCheck {
 public:
  static constexpr std::array<int64_t, 3> kFactors{1, 2, 4};

  // What the checks along all axes share.
  struct Setup {
    Stack::Shape shape;
    int64_t steps = 0, draws = 0;
    uint64_t seed = 0;
    const Batches& batches;
    train::Device& device;
    distributed::World& world;
  };

  // `axis` is width, depth or both. Refuses sizes that the settings cannot take, or the memory.
  CoordinateCheck(const SettingsNode& given, std::string axis, const Setup& setup);

  // Returns an entry of the results' `coordinates`. `progress` counts steps.
  io::Json run(ProgressBar& progress);

 private:
  // RMS changes, by name.
  std::map<std::string, double> train_once(size_t size, int64_t draw, ProgressBar& progress);

  std::string axis_;
  Setup setup_;
  std::vector<train::RunSettings> runs_;
  std::vector<parallel::Plan> plans_;
};

}  // namespace cinch::tools::criticality
