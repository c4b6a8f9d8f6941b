#include "tools/checkpoint/average.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "core/transformed.h"
#include "core/yaml.h"
#include "inference/stored_model.h"
#include "io/file/atomic_output.h"
#include "io/run/run_directory.h"
#include "train/setup/config_file.h"
#include "train/setup/initial_weights.h"
#include "train/setup/resume.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/run_tokens.h"

namespace cinch::tools {
namespace {

using inference::StoredModel;

constexpr const char* kAveragedWeights = "weights.safetensors";

// A run's checkpoints come oldest first.
Keys models_in(const AverageRequest& request) {
  Keys paths;
  for (const std::string& source : request.sources) {
    const std::vector<io::fs::path> saved = io::list_checkpoints(source);
    if (saved.empty()) {
      paths.push_back(source);
    } else if (std::ssize(saved) >= request.last) {
      paths.insert(paths.end(), saved.end() - request.last, saved.end());
    } else {
      throw InputError("--last {}: {} has only {}; lower it, or train with a higher checkpoint.keep", request.last,
                       source, counted(std::ssize(saved), "checkpoint"));
    }
  }
  if (paths.size() < 2) throw InputError("that is one model; name more, or take a run's newest N with --last N");
  return paths;
}

// They sum to one.
std::vector<double> shares_of(std::vector<double> weights, size_t models) {
  if (weights.empty()) weights.assign(models, 1);
  if (weights.size() != models) {
    throw InputError("--weights has {} for {}; give one for each", counted(std::ssize(weights), "number"),
                     counted(static_cast<int64_t>(models), "model"));
  }
  const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
  if (std::ranges::min(weights) < 0 || !std::isnormal(sum))
    throw InputError("--weights takes finite numbers of at least 0, and not all 0");
  return transformed(weights, [&](double weight) { return weight / sum; });
}

void check_alike(const StoredModel& one, const StoredModel& last, const std::string& names) {
  const auto [own, other] = std::ranges::mismatch(one.tensors(), last.tensors());
  if (own != one.tensors().end() || other != last.tensors().end()) {
    throw InputError("{} differ in their tensors, first in {}; name checkpoints of one model", names,
                     (own != one.tensors().end() ? own : other)->name);
  }
  const io::Metadata before = train::weights_metadata(one.model());
  std::vector<train::Difference> changes;
  for (const auto& [key, value] : train::weights_metadata(last.model())) {
    const std::string was = before.contains(key) ? before.at(key) : "not set";
    if (was != value) changes.push_back({key, fmt::format("{} and {}", was, value)});
  }
  if (changes.empty()) return;
  throw InputError("{} compute different things:{}\nName checkpoints of one model.", names, train::as_lines(changes));
}

// What a stored model's commands go by.
ResolvedSettings averaged_settings(const StoredModel& model) {
  const SettingsNode tree = train::only_keys(model.settings(), {"model", "data"});
  const train::RunSettings run = train::RunSettings::read(tree, std::nullopt, train::Purpose::Plan);
  ResolvedSettings settings;
  for (const auto& [key, value] : run.resolved.entries()) {
    if ((key.starts_with("model.") || key.starts_with("data.")) && key != "model.init_checksum")
      settings.set(key, value);
  }
  settings.set("model.init_from", kAveragedWeights);
  const SettingsNode* precision = model.settings().find("train.precision");
  if (precision != nullptr && precision->text == "fp32") settings.set("train.precision", "fp32");
  return settings;
}

void copy_tokens(const StoredModel& model, const io::fs::path& folder, ResolvedSettings& settings) {
  io::write_hf_files(model.hf_files(), folder / train::kHfFolder);
  if (model.data().tokenizer.empty()) return;
  const io::Tokenizer tokenizer = model.tokenizer();
  train::keep_tokenizer(tokenizer, folder);
  settings.set("data.tokenizer", tokenizer.is_bytes() ? "bytes" : train::kTokenizerFolder);
  const std::optional<int32_t> bos = model.tokens(tokenizer, model.data()).bos;
  settings.set("data.bos", bos ? std::to_string(*bos) : "none");
}

}  // namespace

void average_command(const AverageRequest& request) {
  let_writes_fail();
  const Keys paths = models_in(request);
  const std::vector<double> shares = shares_of(request.weights, paths.size());
  std::deque<StoredModel> models(paths.begin(), paths.end());
  const StoredModel& last = models.back();
  for (size_t i = 0; i + 1 < models.size(); ++i) check_alike(models[i], last, paths[i] + " and " + paths.back());

  ResolvedSettings settings = averaged_settings(last);
  io::AtomicFolder folder(request.output, io::AtomicFolder::Place::Anywhere);
  copy_tokens(last, folder.partial(), settings);
  std::vector<double> sums;
  const auto fill = [&](const TensorShape& tensor, const Box& box, std::span<float> values) {
    sums.assign(values.size(), 0);
    for (size_t i = 0; i < models.size(); ++i) {
      models[i].read(tensor, box, values);
      for (size_t at = 0; at < values.size(); ++at) sums[at] += shares[i] * values[at];
    }
    std::ranges::copy(sums, values.begin());
  };
  io::write_safetensors(folder.partial() / kAveragedWeights, last.tensors(), fill, io::StoredAs::F32,
                        train::weights_metadata(last.model()), stderr);
  std::string header = "# The average of these models, each after its share:\n";
  for (size_t i = 0; i < paths.size(); ++i) header += fmt::format("#   {:.6g} {}\n", shares[i], quote_yaml(paths[i]));
  io::write_atomically(folder.partial() / "config.yaml", header + settings.yaml());
  folder.commit();
  fmt::print(stderr, "wrote the average of {} to {}\n", counted(std::ssize(models), "model"), request.output);
}

}  // namespace cinch::tools
