#pragma once

#include <string>
#include <vector>

#include "io/data/samples.h"
#include "tools/analyze/depth/analyze.h"
#include "tools/analyze/depth/runner.h"

namespace cinch::train {
class Inference;
}

namespace cinch::tools::depth {

// Random windows of the tokens to analyse.
class Windows {
 public:
  // Of the named files end to end, or else of the model's held-out data.
  Windows(const inference::Inference& model, const AnalyzeRequest& request);

  const std::string& name() const { return name_; }
  bool has_documents() const { return settings_.documents; }
  // The longest window that leaves its last token a target.
  int64_t most_tokens() const { return stream_.size() - 1; }

  // More windows begin with the same ones.
  std::vector<int64_t> starts(int64_t count, int64_t length) const;
  // Good until the next call.
  Passage read(int64_t start, int64_t length);

 private:
  io::DataSettings settings_;
  int64_t seed_;
  std::string name_;
  io::TokenStream stream_;
  std::optional<io::Samples> sample_;
};

}  // namespace cinch::tools::depth
