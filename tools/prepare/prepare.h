#pragma once

#include <optional>
#include <vector>

#include "io/tokenizer/token_spec.h"
#include "tools/prepare/documents.h"
#include "tools/prepare/pair_writer.h"

namespace cinch::io::corpus {

// Messages name these by the flags of `cinch data prepare`.
struct Preparation {
  std::vector<fs::path> files;
  fs::path prefix;
  TokenSpec tokens;                   // Its `bos` and `eos` go around each document.
  std::optional<bool> is_json_lines;  // By default, each file's name tells.
  Fields fields;
  Division division = Division::kFile;
  double split = 0;  // The part of the documents to hold out, evenly spaced.
  bool is_wide = false;
  bool repairs = false;
  bool overwrites = false;
  int threads = 1;
};

struct Prepared {
  Counts train;
  Counts valid;
  int64_t empty_records = 0;
  int64_t forced_cuts = 0;
};

// Tokenizes the files, in their order, into a Megatron pair and perhaps a held-out one. The number of threads changes
// no byte of them. After an error, nothing has been added or replaced.
Prepared prepare(const Preparation& job, const Progress& progress);

}  // namespace cinch::io::corpus
