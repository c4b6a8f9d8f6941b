#include "io/run/run_directory.h"

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <utility>

#include "core/error.h"
#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/pin.h"
#include "io/run/divergence.h"
#include "io/run/events.h"

namespace cinch::io {
namespace {

// The first line of config.yaml marks the folder as a run, and gives the version of its files.
constexpr std::string_view kRunMark = "# cinch run, format ";
constexpr int kRunFormat = 1;
constexpr std::string_view kStepPrefix = "step-";

// A checkpoint that is write-protected, or open elsewhere over NFS, is no reason to end the run.
bool discard(const fs::path& folder) {
  try {
    // Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
    const bool is_whole = checkpoint_step(folder) >= 0;
    if (is_whole && !unless_pinned(folder, [&] { rename_durably(folder, partial_in_run(folder)); })) return false;
    remove_folder(is_whole ? partial_in_run(folder) : folder);
    return true;
  } catch (const RunError& error) {
    std::fprintf(stderr, "warning: %s; it is no longer needed, so remove it yourself\n", error.what());
    return false;
  }
}

// Nothing for a file that is not a run's config.yaml.
std::optional<int64_t> run_format_of(const fs::path& config) {
  if (!is_present(config)) return std::nullopt;
  const std::string first_line(MappedFile(config).bytes().substr(0, kRunMark.size() + 20));
  if (!first_line.starts_with(kRunMark)) return std::nullopt;
  return std::strtoll(first_line.c_str() + kRunMark.size(), nullptr, 10);
}

// Returns the path, if that is a run or can become one.
fs::path as_run(fs::path path) {
  if (!is_present(path)) return path;
  if (!is_folder(path)) throw InputError("output: {} is a file; name a folder", path.string());
  if (const std::optional<int64_t> format = run_format_of(path / "config.yaml")) {
    if (*format <= kRunFormat) return path;
    throw InputError("output: {} was written by a newer cinch; use that one", path.string());
  }
  if (is_present(path / kManifestName) && checkpoint_step(path) >= 0) {
    throw InputError("output: {} is a checkpoint; name its run, two folders up", path.string());
  }
  for (const fs::path& entry : list_folder(path)) {
    if (checkpoint_step(entry) < 0 || !is_present(entry / kManifestName)) continue;
    throw InputError("output: {} holds a run's checkpoints; name the run, one folder up", path.string());
  }
  // Checkpoints vouch for the rest of a run that has lost its config.yaml, but not for another file of that name.
  if (!is_present(path / "config.yaml") && !list_checkpoints(path).empty()) return path;
  for (const char* name : {"config.yaml", "plan.json", "metrics.jsonl", kDivergenceName}) {
    if (!is_present(path / name)) continue;
    throw InputError(
        "output: {} holds a {} that is not from a cinch run, and training would overwrite it; move it, or "
        "choose another output",
        path.string(), name);
  }
  return path;
}

}  // namespace

std::string checkpoint_name(int64_t step) { return fmt::format("{}{:08}", kStepPrefix, step); }

int64_t checkpoint_step(const fs::path& checkpoint) {
  const std::string name = checkpoint.filename();
  int64_t step = -1;
  if (name.starts_with(kStepPrefix)) std::from_chars(name.data() + kStepPrefix.size(), name.data() + name.size(), step);
  return name == checkpoint_name(step) ? step : -1;
}

std::vector<fs::path> list_checkpoints(const fs::path& run) {
  std::vector<fs::path> checkpoints = list_folder(run / "checkpoints");
  std::erase_if(checkpoints, [](const fs::path& entry) { return checkpoint_step(entry) < 0; });
  std::ranges::sort(checkpoints, {}, checkpoint_step);
  return checkpoints;
}

fs::path find_checkpoint(const fs::path& run_or_checkpoint) {
  const std::vector<fs::path> checkpoints = list_checkpoints(run_or_checkpoint);
  if (!checkpoints.empty()) return checkpoints.back();
  if (is_present(run_or_checkpoint / kManifestName)) return run_or_checkpoint;
  if (is_present(run_or_checkpoint / "weights.safetensors") && is_present(run_or_checkpoint / "config.yaml")) {
    throw InputError("{} is an imported model, with no checkpoint; to train on from it, run `cinch train {}`",
                     run_or_checkpoint.string(), (run_or_checkpoint / "config.yaml").string());
  }
  throw InputError("{} {}; name a run (the `output` of cinch train) or one of its checkpoints/step-* folders",
                   run_or_checkpoint.string(),
                   is_present(run_or_checkpoint) ? "holds no checkpoint" : "does not exist");
}

std::optional<fs::path> run_of_config(const fs::path& file) {
  const fs::path folder = fs::absolute(file).parent_path();
  const bool is_run = file.filename() == "config.yaml" && is_folder(folder / "checkpoints") && run_format_of(file);
  return is_run ? std::optional(folder) : std::nullopt;
}

RunDirectory::RunDirectory(fs::path path)
    : path_(as_run(std::move(path))),
      is_new_(!is_present(path_ / "config.yaml")),
      lock_(path_),
      found_(list_checkpoints(path_)) {}

std::vector<std::string> RunDirectory::start(const std::string& settings_yaml, const std::string& plan_json) {
  const fs::path checkpoints = path_ / "checkpoints";
  std::error_code error = create_durably(checkpoints);
  if (error) throw InputError("output: cannot write to {}: {}; choose another output", path_.string(), error.message());
  lock_.take();
  // Another job may have come and gone since the checkpoints were listed.
  if (is_new_ ? is_present(path_ / "config.yaml") : list_checkpoints(path_) != found_) {
    throw InputError(
        "output: another job wrote to {} while this one was starting; run again to resume it, or choose another "
        "output",
        path_.string());
  }
  std::vector<std::string> lines;
  if (found_.empty() && is_present(metrics_path()) && MappedFile(metrics_path()).size() > 0) {
    lines.push_back(fmt::format("an earlier job left no checkpoint; its metrics are kept in {}", set_aside_attempt()));
  }
  write_atomically(path_ / "config.yaml", fmt::format("{}{}\n{}", kRunMark, kRunFormat, settings_yaml));
  write_atomically(path_ / "plan.json", plan_json);
  fs::remove(path_ / kDivergenceName, error);

  for (const fs::path& entry : list_folder(checkpoints)) {
    const std::string name = entry.filename();
    if (!name.starts_with(kPartialPrefix) || checkpoint_step(name.substr(kPartialPrefix.size())) < 0) continue;
    if (discard(entry)) lines.push_back(fmt::format("removed {}, which an earlier job left unfinished", name));
  }
  return lines;
}

// Nothing records the data that it trained on, so even one with the same settings may have been another recipe.
std::string RunDirectory::set_aside_attempt() {
  fs::path attempt;
  for (int count = 1; attempt.empty() || is_present(attempt); ++count)
    attempt = path_ / fmt::format("attempt-{}", count);
  if (const std::error_code error = create_durably(attempt)) {
    throw RunError("cannot create {}: {}", attempt.string(), error.message());
  }
  // A copy, and the metrics last, so that a kill leaves a folder that is still a run.
  write_atomically(attempt / "config.yaml", MappedFile(path_ / "config.yaml").bytes());
  std::vector<fs::path> files = event_files(path_);
  files.insert(files.end(), {path_ / "plan.json", path_ / kDivergenceName, metrics_path()});
  for (const fs::path& file : files) {
    if (is_present(file)) rename_durably(file, attempt / file.filename());
  }
  return attempt;
}

std::string RunDirectory::set_aside(const fs::path& checkpoint) {
  const std::string name = "damaged-" + checkpoint.filename().string();
  std::string unused = name;
  for (int count = 2; is_present(checkpoint.parent_path() / unused); ++count)
    unused = fmt::format("{}-{}", name, count);
  rename_durably(checkpoint, checkpoint.parent_path() / unused);
  return unused;
}

fs::path RunDirectory::begin_checkpoint(int64_t step) {
  lock_.check();
  return saving_.emplace(path_ / "checkpoints" / checkpoint_name(step), AtomicFolder::Place::InRun).partial();
}

fs::path RunDirectory::commit_checkpoint(const Manifest& manifest) {
  lock_.check();
  write_atomically(saving_.value().partial() / kManifestName, to_json(manifest));
  sync_path(path_);  // For the name of metrics.jsonl.
  saving_->commit();
  return path_ / "checkpoints" / checkpoint_name(manifest.position.step);
}

bool RunDirectory::remove_checkpoint(const fs::path& checkpoint) {
  lock_.check();
  return discard(checkpoint);
}

}  // namespace cinch::io
