#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/settings.h"

namespace cinch::train {

struct TaskSource {
  std::string format;  // A preset or a YAML file. Empty for records that need none.
  std::string file;

  // FILE or FORMAT=FILE. A path may hold '=', as in split=test/part.jsonl, if it exists in `folder`.
  static TaskSource parse(const std::string& word, const std::filesystem::path& folder = {});
  std::string word() const { return format.empty() ? file : format + "=" + file; }
  // In the metrics: the file's name without its suffixes, after the format's unless it holds that.
  std::string name() const;
};

// The tasks that a run scores as it trains.
struct TaskSettings {
  std::vector<TaskSource> sources;
  std::optional<int64_t> every;  // Nothing for as often as it validates.
  int64_t examples = 0;          // Of each. Zero for all.

  static Keys keys();
  static TaskSettings read(Settings& settings);
};

}  // namespace cinch::train
