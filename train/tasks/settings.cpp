#include "train/tasks/settings.h"

#include <fmt/core.h>

#include <set>

#include "core/text.h"
#include "io/file/files.h"

namespace cinch::train {
namespace {

std::string without_suffixes(io::fs::path path) {
  const std::set<io::fs::path> suffixes{".gz", ".zst", ".json", ".jsonl", ".yaml", ".yml"};
  while (suffixes.contains(path.extension())) path = path.stem();
  return path.filename();
}

TaskSource with_absolute_paths(const SettingsNode& word) {
  const auto absolute = [&](const std::string& path) { return io::fs::absolute(word.folder / expand_home(path)); };
  TaskSource source = TaskSource::parse(word.text, word.folder);
  if (!source.file.empty()) source.file = absolute(source.file);
  if (source.format.find_first_of("./") != std::string::npos) source.format = absolute(source.format);
  return source;
}

}  // namespace

TaskSource TaskSource::parse(const std::string& word, const io::fs::path& folder) {
  const size_t equals = word.find('=');
  if (equals == std::string::npos || io::is_present(folder / word)) return {"", word};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

std::string TaskSource::name() const {
  const std::string of_format = without_suffixes(format);
  const std::string of_file = without_suffixes(file);
  return of_file.find(of_format) != std::string::npos ? of_file : of_format + "-" + of_file;
}

Keys TaskSettings::keys() { return {"train.tasks", "train.tasks_every", "train.task_examples"}; }

TaskSettings TaskSettings::read(Settings& settings) {
  TaskSettings tasks;
  settings.words("train.tasks", [&](const SettingsNode& word) {
    return tasks.sources.emplace_back(with_absolute_paths(word)).word();
  });
  std::set<std::string> names;
  for (const TaskSource& source : tasks.sources) {
    if (source.file.empty()) settings.refuse("train.tasks", "expected FILE or FORMAT=FILE for each task");
    if (names.insert(source.name()).second) continue;
    settings.refuse("train.tasks", fmt::format("two tasks would be named {} in the metrics; rename one of the files",
                                               printable(source.name())));
  }
  if (settings.has("train.tasks_every")) tasks.every = settings.integer("train.tasks_every", {.min = 0});
  if (settings.has("train.task_examples")) tasks.examples = settings.integer("train.task_examples", {});
  return tasks;
}

}  // namespace cinch::train
