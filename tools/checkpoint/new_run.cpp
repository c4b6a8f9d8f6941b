#include "tools/checkpoint/new_run.h"

#include <array>

#include "core/error.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/run_tokens.h"

namespace cinch::tools {
namespace {

namespace fs = io::fs;

constexpr const char* kStagedName = "run";
// In the order in which they appear, so that a checkpoint is never there without the rest.
constexpr std::array kEntries{"config.yaml",           "plan.json",      "metrics.jsonl",
                              train::kTokenizerFolder, train::kHfFolder, "checkpoints"};

// Whether commit() began to move the entries up, and did not finish.
bool is_half_published(const fs::path& path) {
  const fs::path partial = io::partial_in_run(path / kStagedName);
  return !io::is_present(partial / kEntries.front()) && io::is_present(partial / kEntries.back()) &&
         !io::is_present(path / kEntries.back());
}

void undo_half_published(const fs::path& path) {
  if (!is_half_published(path)) return;
  std::error_code ignored;
  for (const char* name : {train::kTokenizerFolder, train::kHfFolder}) fs::remove_all(path / name, ignored);
  for (const char* name : kEntries) fs::remove(path / name, ignored);
}

void check_vacant(const fs::path& path) {
  if (io::is_present(path) && !io::is_folder(path)) throw InputError("{} is a file; name a new folder", path.string());
  if (is_half_published(path)) return;
  for (const char* name : kEntries) {
    if (io::is_present(path / name)) {
      throw InputError("{} already holds a run ({} is there); name a new folder", path.string(), name);
    }
  }
}

}  // namespace

NewRun::NewFolders::~NewFolders() {
  std::error_code ignored;
  for (const fs::path& folder : paths) {
    if (fs::is_directory(folder, ignored)) fs::remove(folder, ignored);
  }
}

NewRun::NewRun(fs::path path) : path_(std::move(path)) {
  check_vacant(path_);
  created_.paths = io::absent_folders(path_);
  if (const std::error_code error = io::create_durably(path_)) {
    throw InputError("cannot write to {}: {}; name another folder", path_.string(), error.message());
  }
  lock_.emplace(path_);
  check_vacant(path_);  // Another process may have finished one meanwhile.
  // The partial run's lease shows another machine's attempt where locks do not reach.
  if (!is_half_published(path_)) const io::RunDirectory abandoned(io::partial_in_run(path_ / kStagedName));
  undo_half_published(path_);
  try {
    folder_.emplace(path_ / kStagedName, io::AtomicFolder::Place::InRun);
  } catch (const RunError& error) {
    throw InputError("{}; name another folder", error.what());
  }
  partial_.emplace(folder_->partial());
}

NewRun::~NewRun() {
  partial_.reset();
  undo_half_published(path_);
  std::error_code ignored;
  fs::remove_all(folder_->partial(), ignored);
}

void NewRun::commit() {
  check_vacant(path_);  // Where locks do not reach, a job may have started here.
  partial_.reset();
  folder_->commit_entries(kEntries);
  created_.paths.clear();
}

}  // namespace cinch::tools
