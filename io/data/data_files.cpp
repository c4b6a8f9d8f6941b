#include "io/data/data_files.h"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <set>

#include "core/text.h"
#include "io/data/token_file.h"
#include "io/file/checksum.h"
#include "io/file/glob.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

constexpr std::string_view kHeldOutSuffix = "-valid";
constexpr std::string_view kTrainingSuffix = "-train";

fs::path behind_links(const fs::path& path) {
  std::error_code error;
  fs::path target = is_link(path) ? fs::canonical(path, error) : path;
  if (error) fail_to_read("open", path, error.value());
  return target;
}

using Names = std::set<fs::path>;

// Whether the file is PREFIX + `own`, and PREFIX + `other` lies beside it, or is among the names found with it.
bool has_partner(const fs::path& file, const Names& found, std::string_view own, std::string_view other) {
  std::string stem = file.stem();
  if (!stem.ends_with(own)) return false;
  const std::string name = stem.replace(stem.size() - own.size(), own.size(), other) + file.extension().string();
  return found.contains(name) || is_present(file.parent_path() / name);
}

bool is_held_out_half(const fs::path& file, const Names& found) {
  return has_partner(file, found, kHeldOutSuffix, "") || has_partner(file, found, kHeldOutSuffix, kTrainingSuffix);
}

bool is_training_half(const fs::path& file, const Names& found) {
  return has_partner(file, found, "", kHeldOutSuffix) || has_partner(file, found, kTrainingSuffix, kHeldOutSuffix);
}

// The name that found a file. Of two lists that have the file, the one with the narrower name keeps it.
struct Selector {
  size_t breadth = 0;  // The files that a folder or a pattern found. Zero for a file's own name.
  uint64_t files = 0;  // A checksum of those that it kept, in any order.

  auto operator<=>(const Selector&) const = default;
};

struct FoundFile {
  SourceFiles::File file;
  FileIdentity identity;
  Selector selector;
  bool is_others_half = false;
};
using Candidates = std::vector<FoundFile>;
using HalfTest = bool (*)(const fs::path&, const Names&);

Candidates candidates_of(const fs::path& name, HalfTest is_others_half) {
  std::vector<fs::path> paths = find_token_files(name);
  const bool is_named = paths.front() == name;
  Names names;
  for (fs::path& path : paths) {
    path = tokens_path(path);
    names.insert(path.filename());
  }
  Candidates found;
  for (const fs::path& file : paths) {
    found.push_back(
        {.file = {file},
         .identity = identity_of(file),
         .is_others_half = !is_named && (is_others_half(file, names) || is_others_half(behind_links(file), names))});
  }
  if (is_named) return found;
  // A pattern that finds nothing else means them.
  const bool means_them = std::ranges::all_of(found, &FoundFile::is_others_half);
  Selector selector{found.size()};
  for (FoundFile& one : found) {
    one.is_others_half = one.is_others_half && !means_them;
    if (!one.is_others_half) selector.files += checksum(std::as_bytes(std::span(&one.identity, 1)));
  }
  for (FoundFile& one : found) one.selector = selector;
  return found;
}

void add_masks(const DataSource& source, Candidates& candidates) {
  std::vector<fs::path> masks;
  for (const fs::path& name : source.masks) {
    for (fs::path& mask : is_pattern(name) ? glob(name) : std::vector{name}) masks.push_back(std::move(mask));
  }
  if (masks.size() != candidates.size()) {
    throw InputError("{} is {}, but its mask {} is {}; they pair up in the order of their names", source.name(),
                     counted(std::ssize(candidates), "file"), source.masks.front().string(),
                     counted(std::ssize(masks), "file"));
  }
  for (size_t i = 0; i < masks.size(); ++i) candidates[i].file.mask = masks[i];
}

// All that data.train or data.valid finds.
class FoundFiles {
 public:
  FoundFiles(const DataSources& sources, HalfTest is_others_half) : sources_(sources) {
    for (const DataSource& source : sources) {
      Candidates& all = candidates_.emplace_back();
      for (const fs::path& name : source.paths) {
        for (FoundFile& one : candidates_of(name, is_others_half)) all.push_back(std::move(one));
      }
      if (!source.masks.empty()) add_masks(source, all);
      for (const FoundFile& one : all) {
        if (one.is_others_half) continue;
        Selector& narrowest = narrowest_.emplace(one.identity, one.selector).first->second;
        narrowest = std::min(narrowest, one.selector);
      }
    }
  }

  // Two names for the very same files were given on purpose.
  bool keeps(const FoundFile& one, const FoundFiles& other, bool refuses_ties) const {
    if (one.is_others_half) return false;
    const auto found = other.narrowest_.find(one.identity);
    if (found == other.narrowest_.end()) return true;
    const Selector& own = narrowest_.at(one.identity);
    const Selector& rival = found->second;
    if (own == rival) return one.selector == own;
    if (own.breadth == rival.breadth && refuses_ties) {
      throw InputError("data.train and data.valid both take in {}; name it by itself in the one that it belongs to",
                       one.file.path.string());
    }
    return own.breadth < rival.breadth;
  }

  template <typename Test>
  std::vector<SourceFiles> files(const Test& is_kept) const {
    std::vector<SourceFiles> found;
    for (size_t i = 0; i < sources_.size(); ++i) {
      SourceFiles& source = found.emplace_back(SourceFiles{sources_[i]});
      for (const FoundFile& one : candidates_[i]) {
        is_kept(one) ? source.files.push_back(one.file) : source.left_out.push_back(one.file.path);
      }
    }
    return found;
  }

 private:
  const DataSources& sources_;
  std::vector<Candidates> candidates_;  // Of each source.
  std::map<FileIdentity, Selector> narrowest_;
};

bool can_be_found(const fs::path& name) {
  try {
    candidates_of(name, is_held_out_half);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

FileIdentity identity_of(const fs::path& path) {
  FileProgress::report();
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) fail_to_read("open", path, errno);
  return {status.st_dev, status.st_ino};
}

fs::path held_out_prefix(const fs::path& prefix) { return prefix.string().append(kHeldOutSuffix); }

std::vector<fs::path> left_out_of(std::span<const SourceFiles> sources) {
  std::vector<fs::path> paths;
  for (const SourceFiles& source : sources) paths.insert(paths.end(), source.left_out.begin(), source.left_out.end());
  return paths;
}

DataFiles find_data_files(const DataSettings& settings) {
  const FoundFiles train = naming("data.train", [&] { return FoundFiles(settings.train, is_held_out_half); });
  const FoundFiles valid = naming("data.valid", [&] { return FoundFiles(settings.valid, is_training_half); });
  const bool screens = !settings.is_unscreened;
  return {train.files([&](const FoundFile& one) { return !screens || train.keeps(one, valid, true); }),
          valid.files([&](const FoundFile& one) { return valid.keeps(one, train, screens); })};
}

std::vector<SourceFiles> find_valid_files(const DataSettings& settings) {
  DataSources still_there = settings.train;
  for (DataSource& source : still_there) {
    source.masks.clear();
    std::erase_if(source.paths, [](const fs::path& name) { return !can_be_found(name); });
  }
  const FoundFiles train(still_there, is_held_out_half);
  const FoundFiles valid(settings.valid, is_training_half);
  return valid.files([&](const FoundFile& one) { return valid.keeps(one, train, !settings.is_unscreened); });
}

}  // namespace cinch::io
