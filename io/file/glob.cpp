#include "io/file/glob.h"

#include <fnmatch.h>

#include <set>

#include "core/error.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

struct ByBytes {
  bool operator()(const fs::path& a, const fs::path& b) const { return a.native() < b.native(); }
};
using Paths = std::set<fs::path, ByBytes>;

Paths matches_in(const fs::path& folder, const std::string& pattern) {
  Paths found;
  for (const fs::path& entry : list_folder(folder.empty() ? "." : folder)) {
    const fs::path name = entry.filename();
    if (fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0) found.insert(folder / name);
  }
  return found;
}

// With all that lies below it. Links are not entered, since they may form a cycle.
Paths tree_of(const fs::path& folder) {
  Paths found{folder};
  for (const fs::path& entry : matches_in(folder, "*")) found.merge(is_link(entry) ? Paths{entry} : tree_of(entry));
  return found;
}

Paths expand(const fs::path& folder, const fs::path& part) {
  if (is_present(folder / part)) return {folder / part};
  if (part == "**") return tree_of(folder);
  return is_pattern(folder / part) ? matches_in(folder, part) : Paths{};
}

// An index stands for its .bin file, so that one whose tokens are missing is not overlooked.
std::vector<fs::path> binary_files(const auto& paths) {
  Paths files;
  for (const fs::path& path : paths) {
    if (path.extension() == ".npy" || path.extension() == ".bin") files.insert(path);
    if (path.extension() == ".idx") files.insert(fs::path(path).replace_extension(".bin"));
  }
  return {files.begin(), files.end()};
}

std::vector<fs::path> files_of_folder(const fs::path& folder) {
  std::vector<fs::path> files = binary_files(matches_in(folder, "*"));
  std::erase_if(files, is_folder);
  if (files.empty()) files = glob(folder / "*.txt");
  if (!files.empty()) return files;
  throw InputError("{} is a folder with no .npy, .bin or .txt file; name a file, or a pattern such as '{}'",
                   folder.string(), (folder / "**/*.npy").string());
}

}  // namespace

bool is_link(const fs::path& path) {
  std::error_code error;
  const bool found = fs::is_symlink(path, error);
  if (error && error != std::errc::no_such_file_or_directory) fail_to_read("read", path, error.value());
  return found;
}

bool is_pattern(const fs::path& name) {
  return name.native().find_first_of("*?[") != std::string::npos && !is_present(name);
}

std::vector<fs::path> glob(const fs::path& pattern) {
  Paths found{fs::path()};
  for (const fs::path& part : pattern) {
    Paths next;
    for (const fs::path& folder : found) next.merge(expand(folder, part));
    found = std::move(next);
  }
  std::erase_if(found, [](const fs::path& path) { return path.empty() || is_folder(path); });
  return {found.begin(), found.end()};
}

std::vector<fs::path> find_token_files(const fs::path& name) {
  if (is_present(name.string() + ".bin") || is_present(name.string() + ".idx")) return {name};
  if (is_folder(name)) return files_of_folder(name);
  if (!is_pattern(name)) return {name};
  std::vector<fs::path> matches = glob(name);
  if (matches.empty()) matches = glob(name.string() + ".bin");
  if (matches.empty()) throw InputError("no file matches {}", name.string());
  const std::vector<fs::path> files = binary_files(matches);
  return files.empty() ? matches : files;
}

}  // namespace cinch::io
