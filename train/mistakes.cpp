#include "train/mistakes.h"

#include <fmt/core.h>

namespace cinch::train {

std::vector<std::string> likely_mistakes(const RunSettings& run, const io::TokenFile& data) {
  std::vector<std::string> warnings;
  const io::TokenLayout& layout = data.layout();
  if (layout.width == 2 && run.model.vocab > 1 << 16) {
    warnings.emplace_back("data.train holds 16-bit ids, but model.vocab is over 65,536; larger ids may have wrapped");
  }
  if (layout.is_text && run.model.vocab > 512) {
    warnings.push_back(
        fmt::format("text is read as bytes, so all but 256 of model.vocab = {} are wasted", run.model.vocab));
  }
  if (layout.is_text && (data.path().extension() == ".jsonl" || data.path().extension() == ".json")) {
    warnings.emplace_back("data.train is read as plain text, with its JSON syntax");
  }
  if (run.data.split > 0.5) {
    warnings.push_back(fmt::format("data.split = {} is the share that is held out, not trained on", run.data.split));
  }
  if (run.schedule.warmup > run.loop.steps) {
    warnings.push_back(
        fmt::format("the run ends within its {} warm-up steps, before the rate peaks", run.schedule.warmup));
  }
  return warnings;
}

}  // namespace cinch::train
