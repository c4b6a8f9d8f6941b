#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "core/error.h"
#include "io/data/data_settings.h"
#include "io/file/files.h"

// Which files data.train and data.valid stand for, with held-out data kept apart from training data.
namespace cinch::io {

// The device and the inode, which are equal for all paths to one file, on one machine.
using FileIdentity = std::pair<uint64_t, uint64_t>;
FileIdentity identity_of(const fs::path& path);

// What `cinch data prepare --split` writes beside a prefix.
fs::path held_out_prefix(const fs::path& prefix);

struct SourceFiles {
  struct File {
    fs::path path;
    fs::path mask;  // Empty unless the source names masks.
  };

  DataSource source;
  std::vector<File> files;
  std::vector<fs::path> left_out;  // They belong to the other list.
};

std::vector<fs::path> left_out_of(std::span<const SourceFiles> sources);

struct DataFiles {
  std::vector<SourceFiles> train;
  std::vector<SourceFiles> valid;
};

// A file that is named by itself always stays. A folder or a pattern leaves out the other list's half of a pair
// PREFIX and PREFIX-valid, and any file that the other list names more narrowly. Errors name the key.
DataFiles find_data_files(const DataSettings& settings);

// Those of data.valid, for a model whose training data may be gone. Errors name no key.
std::vector<SourceFiles> find_valid_files(const DataSettings& settings);

// Runs `work`, and starts any InputError's message with the key.
template <typename Work>
auto naming(const char* key, const Work& work) {
  try {
    return work();
  } catch (const InputError& error) {
    throw InputError("{}: {}", key, error.what());
  }
}

}  // namespace cinch::io
