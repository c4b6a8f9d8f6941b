#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/settings.h"

namespace cinch::io {

// Files that are read end to end. Each path is a file, a Megatron prefix, a folder or a pattern.
struct DataSource {
  std::vector<std::filesystem::path> paths;
  double weight = 0;                         // Zero in a list without weights.
  std::string dtype;                         // In place of DataSettings::dtype.
  std::vector<std::filesystem::path> masks;  // Files or patterns that give one mask for each file, in its order.

  std::string name() const;
};
using DataSources = std::vector<DataSource>;

inline constexpr int64_t kLongestSequence = 1 << 24;

struct DataSettings {
  DataSources train;
  DataSources valid;
  double split = 0;  // The share at the end of each source of `train` that is held out.
  int64_t sequence = 0;
  int64_t context = 0;  // The longest sequence of earlier training, or zero.
  bool shuffle = true;
  std::string dtype;                // Of files without a header, if it is given.
  std::filesystem::path tokenizer;  // Empty for bytes.
  std::optional<int32_t> eos;       // Where it is not given, a job fills in the tokenizer's.
  std::optional<int32_t> bos;
  bool names_bos = false;  // As an id, or as none.
  std::optional<int32_t> pad;
  bool documents = false;
  bool valid_documents = false;
  bool cuts_at_eos = false;   // Every `eos` ends a document, whatever an index says.
  bool cuts_records = false;  // They are read as one stream of tokens, as text is, and not packed whole.
  // No key sets this. A run that began before files were screened keeps its batches, even if they hold JSON or
  // held-out files.
  bool is_unscreened = false;
  // Nor this: whoever opens the files sets it, if they give packed records. Those never attend to each other.
  bool packs_records = false;

  bool has_positions() const { return documents || packs_records; }

  static Keys keys();
  // Settings has no reader for lists of sources. So it is made from without_lists(tree), read() takes them from the
  // tree itself, and record_lists() adds them to what was resolved.
  static SettingsNode without_lists(SettingsNode tree);
  static DataSettings read(Settings& settings, const SettingsNode& tree, int64_t vocab);
  void record_lists(ResolvedSettings& resolved) const;
};

}  // namespace cinch::io
