#pragma once

#include <map>

#include "tools/analyze/criticality/batches.h"
#include "tools/analyze/criticality/estimate.h"
#include "train/setup/device.h"

namespace cinch::tools::criticality {

// How far a few steps of training move a model's values, at three sizes. Where a parametrization transfers its rate,
// the sizes agree.
struct CoordinateCheck {
  struct Size {
    int64_t factor = 1;
    int64_t width = 0, layers = 0, parameters = 0;
  };
  struct Line {
    std::string name;
    std::vector<Estimate> changes;  // RMS, by size.

    // The largest change over the least. It is not finite if training diverged.
    double spread() const;
    // Of the size, from the first to the last.
    double exponent() const;
    bool is_flat() const;
  };
  static constexpr double kFlat = 1.5;

  std::string axis;  // width, depth or both
  int64_t steps = 0, draws = 0;
  double rate = 0;
  std::vector<Size> sizes;
  std::vector<Line> lines;
};

struct CoordinateRequest {
  Stack::Shape shape;
  int64_t steps = 0, draws = 0;
  uint64_t seed = 0;
  std::function<void()> progress;  // Called after each step.
};

class CoordinateChecker {
 public:
  // Refuses sizes that the settings cannot take, or the memory. All arguments but the first two must outlive it.
  CoordinateChecker(const SettingsNode& given, std::string axis, const CoordinateRequest& request,
                    const Batches& batches, train::Device& device, distributed::World& world);

  CoordinateCheck run();

  static constexpr std::array<int64_t, 3> kFactors{1, 2, 4};

 private:
  // RMS changes, by name.
  std::map<std::string, double> train_once(size_t size, int64_t draw);

  std::string axis_;
  const CoordinateRequest& request_;
  const Batches& batches_;
  train::Device& device_;
  distributed::World& world_;
  std::vector<train::RunSettings> runs_;
  std::vector<parallel::Plan> plans_;
};

}  // namespace cinch::tools::criticality
