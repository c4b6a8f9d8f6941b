#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "core/box.h"
#include "io/data/token_formats.h"

namespace cinch::io {

// Of the tokens in Megatron's .bin file, which has `data_bytes`, as its .idx file describes them.
TokenLayout megatron_layout(const MappedFile& index, const fs::path& index_path, int64_t data_bytes);

// Where the documents of a Megatron pair lie, looked up in its .idx file. Its memory does not grow with them.
class DocumentIndex {
 public:
  // For a .bin file, with what megatron_layout() gave.
  DocumentIndex(const fs::path& bin, const TokenLayout& layout);

  int64_t count() const { return documents_; }
  // The first token of a document. That of count() is the end of all.
  int64_t start_of(int64_t document) const;
  // For each token from `first` on, sets whether it is the last of its document.
  void find_ends(int64_t first, std::span<uint8_t> ends) const;
  // Each document that holds any of these tokens, whole. Together they hold all of them.
  std::vector<Range> documents_over(Range tokens) const;

 private:
  int64_t load(int64_t offset) const;
  // As start_of(), in two reads.
  std::vector<int64_t> starts_of(Range documents) const;

  fs::path path_;
  int64_t tokens_;
  int width_;
  int64_t sequences_ = 0;
  int64_t documents_ = 0;
  std::optional<InputFile> file_;
};

}  // namespace cinch::io
