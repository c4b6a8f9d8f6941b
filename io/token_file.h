#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "io/files.h"
#include "io/input_file.h"
#include "io/token_formats.h"

namespace cinch::io {

// The file that holds the tokens: the name itself, or the .bin file of a Megatron pair.
fs::path tokens_path(const fs::path& name);

// A run of token ids: text as bytes, a .npy array, raw ids, an llm.c shard, or a Megatron pair named by its prefix or
// either file. For one thread at a time.
class TokenFile {
 public:
  // Without a `mask`, token files take the one beside them, PREFIX.mask, if it is there.
  explicit TokenFile(const fs::path& name, const RawIds& raw = {}, const fs::path& mask = {});

  const fs::path& path() const { return path_; }
  int64_t size() const { return layout_.count; }
  const TokenLayout& layout() const { return layout_; }
  // Empty if there is none.
  const fs::path& mask_path() const { return mask_path_; }

  // Reads the ids from position `first` on. One outside the vocabulary is an InputError.
  void read(int64_t first, std::span<int32_t> ids, int64_t vocab) const;
  // Given those ids, turns each that the mask does not count as a target into its complement, which is negative.
  void apply_mask(int64_t first, std::span<int32_t> ids) const;

  // Reading takes a descriptor, or two with a mask, and keeps it until close().
  bool is_open() const { return file_ != nullptr; }
  void close() const;

 private:
  template <typename Stored>
  void read_as(int64_t first, std::span<int32_t> ids, int64_t vocab) const;
  void find_mask(const fs::path& named);

  fs::path path_;
  TokenLayout layout_;
  fs::path mask_path_;
  int64_t mask_offset_ = 0;
  mutable std::unique_ptr<InputFile> file_;
  mutable std::unique_ptr<InputFile> mask_;
};

}  // namespace cinch::io
