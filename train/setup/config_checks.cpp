#include "train/setup/config_checks.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

namespace cinch::train {
namespace {

using FileRange = io::TokenStream::FileRange;

void check_files(const RunSettings& run, const std::vector<FileRange>& pieces, std::vector<std::string>& warnings) {
  const auto any_file = [&](const auto& holds) {
    return std::any_of(pieces.begin(), pieces.end(), [&](const FileRange& piece) { return holds(*piece.file); });
  };
  if (run.model.vocab > 1 << 16 && any_file([](const io::TokenFile& file) { return file.layout().width == 2; })) {
    warnings.emplace_back("data.train holds 16-bit ids, but model.vocab is over 65,536; larger ids may have wrapped");
  }
  if (run.model.vocab > 512 && any_file([](const io::TokenFile& file) { return file.layout().is_text; })) {
    warnings.push_back(
        fmt::format("text is read as bytes, so all but 256 of model.vocab = {} are wasted", run.model.vocab));
  }
}

// Either both keys name the file, or the run began before folders and patterns left such files out.
void check_apart(const std::vector<FileRange>& train, const std::vector<FileRange>& valid,
                 std::vector<std::string>& warnings) {
  if (train.size() == 1 || valid.empty()) return;
  std::set<io::FileIdentity> held_out;
  for (const FileRange& piece : valid) held_out.insert(io::identity_of(piece.file->path()));
  const auto shared = std::find_if(train.begin(), train.end(), [&](const FileRange& piece) {
    return held_out.contains(io::identity_of(piece.file->path()));
  });
  if (shared == train.end()) return;
  warnings.push_back(fmt::format("{} is in data.valid, but also in data.train", shared->file->path().string()));
}

}  // namespace

std::vector<std::string> check_configuration(const RunSettings& run, const io::Dataset& data) {
  std::vector<std::string> warnings;
  const io::TokenStream train = io::joined(data.sources());
  check_files(run, train.file_ranges(), warnings);
  const io::TokenStream valid = run.data.valid.empty() ? io::TokenStream() : io::joined(data.valid().parts());
  check_apart(train.file_ranges(), valid.file_ranges(), warnings);
  if (run.data.pad && run.data.pad == run.data.eos) {
    warnings.emplace_back("data.pad is also the id that ends a document, so the model will not learn to end one");
  }
  if (run.data.split > 0.5) {
    warnings.push_back(fmt::format("data.split = {} is the share that is held out, not trained on", run.data.split));
  }
  if (run.schedule.warmup > run.loop.steps) {
    warnings.push_back(
        fmt::format("the run ends within its {} warm-up steps, before the learning rate peaks", run.schedule.warmup));
  }
  return warnings;
}

}  // namespace cinch::train
