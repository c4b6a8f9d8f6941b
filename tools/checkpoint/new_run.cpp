#include "tools/checkpoint/new_run.h"

#include <array>

#include "core/error.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/run_tokens.h"

namespace cinch::tools {
namespace {

namespace fs = io::fs;

constexpr const char* kDraftName = "partial-run";
// In the order in which they appear, so that a checkpoint is never there without the rest.
constexpr std::array kEntries{"config.yaml",           "plan.json",      "metrics.jsonl",
                              train::kTokenizerFolder, train::kHfFolder, "checkpoints"};

// Whether publish() began to move the entries up, and did not finish.
bool is_half_published(const fs::path& path) {
  return !io::is_present(path / kDraftName / kEntries.front()) && io::is_present(path / kDraftName / kEntries.back()) &&
         !io::is_present(path / kEntries.back());
}

void remove_entries(const fs::path& path) {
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

NewRun::NewRun(fs::path path) : path_(std::move(path)), draft_path_(path_ / kDraftName) {
  check_vacant(path_);
  try {
    claim();
  } catch (const Error&) {
    clean_up();
    throw;
  }
}

NewRun::~NewRun() { clean_up(); }

void NewRun::claim() {
  for (fs::path folder = fs::absolute(path_); folder.has_relative_path() && !io::is_present(folder);
       folder = folder.parent_path()) {
    created_.push_back(folder);
  }
  const auto check = [&](const std::error_code& error) {
    if (error) throw InputError("cannot write to {}: {}; name another folder", path_.string(), error.message());
  };
  std::error_code error;
  fs::create_directories(path_, error);
  check(error);
  claim_.emplace(path_);
  check_vacant(path_);  // Another process may have finished one meanwhile.
  // The draft's lease shows another machine's attempt where locks do not reach.
  if (!is_half_published(path_)) const io::RunDirectory abandoned(draft_path_);
  owns_draft_ = true;
  if (is_half_published(path_)) remove_entries(path_);
  fs::remove_all(draft_path_, error);
  check(error);
  fs::create_directory(draft_path_, error);
  check(error);
  draft_.emplace(draft_path_);
}

void NewRun::publish() {
  check_vacant(path_);  // Where locks do not reach, a job may have started here.
  draft_.reset();
  for (const char* name : kEntries) {
    if (io::is_present(draft_path_ / name)) io::rename_durably(draft_path_ / name, path_ / name);
  }
  for (const fs::path& folder : created_) io::sync_path(folder.parent_path());
  created_.clear();
}

void NewRun::clean_up() {
  std::error_code ignored;
  draft_.reset();
  if (owns_draft_) {
    if (is_half_published(path_)) remove_entries(path_);
    fs::remove_all(draft_path_, ignored);
  }
  claim_.reset();
  for (const fs::path& folder : created_) {
    if (io::is_folder(folder)) fs::remove(folder, ignored);  // Only if it is empty.
  }
}

}  // namespace cinch::tools
