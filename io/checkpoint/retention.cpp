#include "io/checkpoint/retention.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "core/settings_tree.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/checkpoint/checkpoint.h"
#include "io/file/json.h"
#include "io/run/metrics.h"

namespace cinch::io {
namespace {

KeepRule rule_of(const fs::path& checkpoint) {
  const SettingsNode settings = parse_settings(read_manifest(checkpoint).settings, kManifestName);
  const auto count = [&](const char* key) -> int64_t {
    const SettingsNode* node = settings.find(key);
    return node == nullptr ? 0 : std::strtoll(node->text.c_str(), nullptr, 10);
  };
  return {count("checkpoint.keep"), count("checkpoint.keep_every")};
}

// A step's loss is that of the weights before it, so it vouches only for earlier checkpoints. Where there is none, the
// first is the least harmed.
std::set<int64_t> last_before(const std::vector<Range>& blow_ups, const std::vector<int64_t>& saved) {
  std::set<int64_t> steps;
  for (const Range& blow_up : blow_ups) {
    const auto after = std::ranges::lower_bound(saved, blow_up.begin);
    if (after != saved.begin()) steps.insert(*std::prev(after));
    if (after == saved.end()) continue;
    if (*after == blow_up.begin || (after == saved.begin() && *after < blow_up.end)) steps.insert(*after);
  }
  return steps;
}

}  // namespace

Retention::Retention(RunDirectory& run, KeepRule rule, int64_t step) : run_(run), rule_(rule) {
  // Now, as a long history would delay a save that is in a hurry.
  if (rule_.newest > 0 && step > 0) read_losses(step);
}

void Retention::read_losses(int64_t last_step) {
  const auto add = [&](int64_t step, const Json& line) {
    const Json& loss = line.at("loss");
    if (!line.contains("empty")) blow_ups_.add(step, loss.is_null() ? HUGE_VAL : loss.get<double>());
  };
  metrics_bytes_read_ = read_metrics(run_.metrics_path(), metrics_bytes_read_, last_step, add);
}

bool Retention::is_under_own_rule(const fs::path& checkpoint) {
  const int64_t step = checkpoint_step(checkpoint);
  try {
    if (!saved_under_.contains(step)) saved_under_.emplace(step, rule_of(checkpoint));
    return saved_under_.at(step) == rule_;
  } catch (const Error&) {
    return false;  // It cannot be read, perhaps only for the moment.
  }
}

std::vector<std::string> Retention::prune(int64_t step) {
  if (rule_.newest == 0) return {};
  saved_under_[step] = rule_;
  read_losses(std::numeric_limits<int64_t>::max());
  const std::vector<fs::path> all = list_checkpoints(run_.path());
  const std::vector<int64_t> steps = transformed(all, checkpoint_step);
  const std::set<int64_t> good = last_before(blow_ups_.steps(), steps);
  std::vector<std::string> removed;
  std::vector<std::string> spared;
  for (int64_t i = 0; i < std::ssize(all) - rule_.newest; ++i) {
    if ((rule_.every > 0 && steps[i] % rule_.every == 0) || !is_under_own_rule(all[i])) continue;
    if (good.contains(steps[i])) {
      spared.push_back(all[i].filename());
    } else if (run_.remove_checkpoint(all[i])) {
      removed.push_back(all[i].filename());
    }
  }
  std::vector<std::string> clauses;
  if (!removed.empty()) clauses.push_back("removed " + join(removed, ", "));
  if (!spared.empty()) clauses.push_back(fmt::format("kept {}, from before the loss rose", join(spared, ", ")));
  return clauses;
}

}  // namespace cinch::io
