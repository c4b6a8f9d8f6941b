#include "tools/analyze/results_folder.h"

#include <utility>

#include "core/error.h"
#include "io/checkpoint/checkpoint.h"
#include "io/file/atomic_output.h"
#include "io/run/run_directory.h"

namespace cinch::tools {
namespace {

namespace fs = io::fs;

constexpr std::string_view kResultsMark = R"({"format":"cinch-)";

bool is_among_checkpoints(const fs::path& folder) {
  std::error_code unknown;
  fs::path path = fs::weakly_canonical(fs::absolute(folder), unknown);
  const bool is_checkpoint = io::is_present(path / io::kManifestName) && io::is_present(path / "rank-00000.h5");
  for (; path.has_relative_path(); path = path.parent_path()) {
    if (path.filename() == "checkpoints" && io::is_present(path.parent_path() / "plan.json")) return true;
  }
  return is_checkpoint;
}

fs::path folder_for(const AnalyzeRequest& request, std::optional<int64_t> step) {
  if (!request.output.empty()) return expand_home(request.output);
  if (!step) return fs::path(request.run) / "analysis";
  const std::optional<fs::path> run = io::run_of(io::find_checkpoint(request.run));
  if (!run) throw InputError("the checkpoint {} lies in no run; name a folder for the results with -o", request.run);
  return *run / "analysis" / io::checkpoint_name(*step);
}

}  // namespace

ResultsFolder::ResultsFolder(const AnalyzeRequest& request, std::optional<int64_t> step, std::string json_name,
                             const std::vector<std::string>& picture_names)
    : path_(folder_for(request, step)), names_{std::move(json_name)} {
  for (const std::string& name : picture_names) names_.push_back(name + ".svg");
  if (is_among_checkpoints(path_)) throw InputError("-o {}: that is for checkpoints; choose another", path_.string());
  for (const std::string& name : names_) {
    if (!io::is_present(path_ / name)) continue;
    if (!io::has_mark(path_ / names_.front(), kResultsMark)) {
      throw InputError("{} is not from cinch analyze; move it, or name another folder with -o",
                       (path_ / name).string());
    }
    if (request.force) return;
    throw InputError("{} exists; name another folder with -o, or replace these results with --force",
                     (path_ / name).string());
  }
}

void ResultsFolder::create() const {
  const std::error_code error = io::create_durably(path_);
  if (error) throw InputError("cannot write to {}: {}; name another folder with -o", path_.string(), error.message());
}

void ResultsFolder::write(const std::string& json, const std::vector<Picture>& pictures) {
  if (!std::exchange(has_written_, true)) {
    std::error_code ignored;
    for (size_t i = names_.size(); i-- > 0;) fs::remove(path_ / names_[i], ignored);
  }
  io::write_atomically(path_ / names_.front(), json);
  for (const auto& [name, svg] : pictures) {
    if (!io::is_present(path_ / (name + ".svg"))) io::write_atomically(path_ / (name + ".svg"), svg);
  }
}

}  // namespace cinch::tools
