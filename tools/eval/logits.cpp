#include "tools/eval/logits.h"

#include <algorithm>

#include "io/file/atomic_output.h"
#include "io/file/files.h"
#include "parallel/runtime/kv_cache.h"

namespace cinch::tools {
namespace {

// Version 1.0, padded so that the values are aligned.
std::string npy_header(int64_t sequences, int64_t tokens, int64_t vocab) {
  constexpr int kLength = 118;
  const std::string fields =
      fmt::format("{{'descr': '<f4', 'fortran_order': False, 'shape': ({}, {}, {}), }}", sequences, tokens, vocab);
  return std::string("\x93NUMPY\x01\x00", 8) + char{kLength} + '\0' + fmt::format("{:<{}}\n", fields, kLength - 1);
}

}  // namespace

void check_logits_file(const std::filesystem::path& file, int ranks) {
  if (ranks > 1) throw InputError("--logits takes one rank, and this job has {}; run it without a launcher", ranks);
  if (file.extension() != ".npy") throw InputError("--logits {}: name a file that ends in .npy", file.string());
  if (io::is_present(file)) throw InputError("--logits {}: it exists; remove it, or name another", file.string());
  if (file.has_parent_path() && !io::is_folder(file.parent_path())) {
    throw InputError("--logits {}: there is no folder {}; create it first", file.string(), file.parent_path().string());
  }
}

void write_logits(const std::filesystem::path& file, int64_t sequences, TokenSet& set, inference::Inference& model) {
  const int64_t length = set.longest();
  constexpr int64_t kUsualTokens = 1024;
  sequences = std::min(sequences > 0 ? sequences : std::max<int64_t>(1, kUsualTokens / length), set.sequences());
  model.load({.cached_tokens = length});
  std::vector<int32_t> tokens(length), targets(length), positions(length);
  const train::PackedRow row{tokens, targets, positions};
  io::AtomicFile output(file);
  output.write(npy_header(sequences, length, model.settings().model.vocab));
  for (int64_t index = 0; index < sequences; ++index) {
    row.clear();
    set.fill(index, row);
    // A pass ends with its document, since the next one takes the same rows of the cache.
    for (int64_t at = 0; at < length;) {
      std::vector<parallel::Extension> each;
      do {
        each.push_back({0, positions[at], row.tokens.subspan(at, 1)});
      } while (++at < length && positions[at] > 0 && std::ssize(each) < device::kFewRows);
      for (const std::vector<float>& logits : parallel::extend_cache(model.executor(), each)) {
        output.write({reinterpret_cast<const char*>(logits.data()), logits.size() * sizeof(float)});
      }
    }
  }
  output.commit();
}

}  // namespace cinch::tools
