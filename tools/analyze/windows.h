#pragma once

#include <string>
#include <vector>

#include "inference/inference.h"
#include "io/data/samples.h"
#include "parallel/runtime/eager_runner.h"
#include "tools/analyze/command.h"

namespace cinch::tools {

parallel::TokenBatch batch_of(const io::Samples& samples);

// Random windows of the tokens to analyse a stored model on.
class Windows {
 public:
  // Of the named files end to end, or else of the model's held-out data.
  Windows(const inference::Inference& model, const AnalyzeRequest& request);

  const std::string& name() const { return name_; }
  bool has_documents() const { return settings_.documents; }
  // The longest window that leaves its last token a target.
  int64_t most_tokens() const { return stream_.size() - 1; }

  // Where the windows of these numbers start.
  std::vector<int64_t> starts(Range windows, int64_t length) const;
  parallel::TokenBatch read(Range windows, int64_t length) const;

 private:
  io::DataSettings settings_;
  int64_t seed_;
  std::string name_;
  io::TokenStream stream_;
};

}  // namespace cinch::tools
