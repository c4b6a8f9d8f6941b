#pragma once

#include <optional>
#include <string>

#include "io/data/dataset.h"
#include "tools/analyze/criticality/stack_runner.h"
#include "train/setup/settings.h"

namespace cinch::tools::criticality {

// What a model without a run is measured on: the named files, or else its training data, or else random tokens.
class Batches {
 public:
  Batches(const train::RunSettings& run, const std::vector<std::string>& files, const Stack::Shape& shape,
          uint64_t seed);

  const std::string& name() const { return name_; }
  const io::DataSettings& settings() const { return settings_; }
  // Null for random tokens.
  const io::Dataset* dataset() const { return dataset_ ? &*dataset_ : nullptr; }

  // That of training step `index` + 1.
  parallel::TokenBatch read(int64_t index) const;

 private:
  io::DataSettings settings_;
  int64_t windows_, vocab_;
  uint64_t seed_;
  std::string name_ = "random tokens";
  std::optional<io::Dataset> dataset_;
};

}  // namespace cinch::tools::criticality
