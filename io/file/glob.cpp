#include "io/file/glob.h"

#include <fnmatch.h>

#include <algorithm>

#include "core/error.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

using Paths = std::vector<fs::path>;

Paths matches_in(const fs::path& folder, const std::string& pattern) {
  Paths found;
  for (const fs::path& entry : list_folder(folder.empty() ? "." : folder)) {
    const fs::path name = entry.filename();
    if (fnmatch(pattern.c_str(), name.c_str(), FNM_PERIOD) == 0) found.push_back(folder / name);
  }
  return found;
}

// With all that lies below it. Links are not entered, since they may form a circle.
Paths tree_of(const fs::path& folder) {
  Paths found{folder};
  for (size_t i = 0; i < found.size(); ++i) {
    if (i > 0 && is_link(found[i])) continue;
    for (fs::path& entry : matches_in(found[i], "*")) found.push_back(std::move(entry));
  }
  return found;
}

Paths expand(const fs::path& folder, const fs::path& part) {
  if (is_present(folder / part)) return {folder / part};
  if (part == "**") return tree_of(folder);
  return is_pattern(folder / part) ? matches_in(folder, part) : Paths{};
}

void sort_once(Paths& paths) {
  std::sort(paths.begin(), paths.end(), [](const fs::path& a, const fs::path& b) { return a.native() < b.native(); });
  paths.erase(std::unique(paths.begin(), paths.end()), paths.end());
}

// An index stands for its .bin file, so that one whose tokens are missing is not overlooked.
Paths binary_files(const Paths& paths) {
  Paths files;
  for (const fs::path& path : paths) {
    if (path.extension() == ".npy" || path.extension() == ".bin") files.push_back(path);
    if (path.extension() == ".idx") files.push_back(fs::path(path).replace_extension(".bin"));
  }
  sort_once(files);
  return files;
}

Paths files_of_folder(const fs::path& folder) {
  Paths files = binary_files(matches_in(folder, "*"));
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
    for (const fs::path& folder : found) {
      for (fs::path& path : expand(folder, part)) next.push_back(std::move(path));
    }
    found = std::move(next);
    sort_once(found);
  }
  std::erase_if(found, [](const fs::path& path) { return path.empty() || is_folder(path); });
  return found;
}

std::vector<fs::path> find_token_files(const fs::path& name) {
  if (is_present(name.string() + ".bin") || is_present(name.string() + ".idx")) return {name};
  if (is_folder(name)) return files_of_folder(name);
  if (!is_pattern(name)) return {name};
  Paths matches = glob(name);
  if (matches.empty()) matches = glob(name.string() + ".bin");
  if (matches.empty()) throw InputError("no file matches {}", name.string());
  const Paths files = binary_files(matches);
  return files.empty() ? matches : files;
}

}  // namespace cinch::io
