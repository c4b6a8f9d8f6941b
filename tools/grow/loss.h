#pragma once

#include <optional>
#include <string>
#include <vector>

#include "io/checkpoint/manifest.h"
#include "io/data/dataset.h"
#include "tools/grow/remapping.h"
#include "train/setup/settings.h"

namespace cinch::tools::grow {

// The sequences that the loss is measured on.
class LossCheck {
 public:
  // Enough for `tokens`: the first of `files`, or else of the run's held-out data, or else those that it would train on
  // next. The run's own data must be that of `manifest`. `run.data` must name the id that ends documents, if it has
  // any.
  LossCheck(const train::RunSettings& run, const std::vector<std::string>& files, int64_t tokens,
            const io::Manifest& manifest);

  const std::string& name() const { return name_; }
  int64_t sequences() const { return sequences_; }

  // On the CPU, in f32. It holds one sublayer's weights, or a few rows of the vocabulary, and the streams of a
  // bounded batch of sequences.
  double loss(const SourceModel& source) const;

 private:
  const io::HeldOut& held_out() const { return training_ ? training_->valid() : own_; }

  io::DataSettings settings_;
  int64_t position_;
  std::optional<io::Dataset> training_;  // Only if the sequences come from data.train.
  io::HeldOut own_;
  std::string name_;
  int64_t sequences_ = 0;
};

}  // namespace cinch::tools::grow
