#pragma once

#include <cstdint>
#include <span>

#include "io/files.h"
#include "io/token_formats.h"

namespace cinch::io {

// A memory-mapped run of token ids: text as bytes, a .npy array, or a Megatron pair named by its prefix or either file.
class TokenFile {
 public:
  explicit TokenFile(const fs::path& name);

  const fs::path& path() const { return path_; }
  int64_t size() const { return layout_.count; }
  const TokenLayout& layout() const { return layout_; }

  // Reads the ids from position `first` on. One outside the vocabulary is an InputError.
  void read(int64_t first, std::span<int32_t> ids, int64_t vocab) const;
  void release_pages() const { file_.release_pages(); }

 private:
  template <typename Stored>
  void read_as(int64_t first, std::span<int32_t> ids, int64_t vocab) const;

  fs::path path_;
  MappedFile file_;
  TokenLayout layout_;
};

}  // namespace cinch::io
