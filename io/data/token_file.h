#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <tuple>

#include "io/data/document_index.h"
#include "io/data/token_formats.h"
#include "io/file/files.h"

namespace cinch::io {

// The file that holds the tokens: the name itself, or the .bin file of a Megatron pair.
fs::path tokens_path(const fs::path& name);

// Where documents end: where a file's index says, unless `cuts_at_eos`, and in any other file with `eos`.
struct Boundaries {
  std::optional<int32_t> eos;
  bool cuts_at_eos = false;
};

// A run of token ids: text as bytes, a .npy array, raw ids, an llm.c shard, or the .bin file of a Megatron pair. For
// one thread at a time.
class TokenFile {
 public:
  // What its headers said, for another process.
  struct Description {
    std::string path;
    TokenLayout layout;
    std::string mask_path;
    int64_t mask_offset = 0;
    uint64_t stamp = 0;

    auto fields() { return std::tie(path, layout, mask_path, mask_offset, stamp); }
  };

  // Without a `mask`, token files take the one beside them, PREFIX.mask, if it is there.
  explicit TokenFile(fs::path path, const RawIds& raw = {}, const fs::path& mask = {});
  // Makes no call to the file system. The first read runs check().
  explicit TokenFile(const Description& described);

  Description describe() const { return {path_, layout_, mask_path_, mask_offset_, stamp_}; }
  // Refuses a described file, index or mask that this process lacks, or finds with another size or start.
  void check() const;

  const fs::path& path() const { return path_; }
  int64_t size() const { return layout_.count; }
  const TokenLayout& layout() const { return layout_; }
  // Empty if there is none.
  const fs::path& mask_path() const { return mask_path_; }
  // Whether its documents are records, such as chats, which mean nothing once they are cut.
  bool has_records() const { return layout_.is_indexed && !mask_path_.empty(); }

  // Reads the ids from position `first` on. One outside the vocabulary is an InputError.
  void read(int64_t first, std::span<int32_t> ids, int64_t vocab) const;
  // Given those ids, turns each that the mask does not count as a target into its complement, which is negative.
  void apply_mask(int64_t first, std::span<int32_t> ids) const;
  // Given those ids, masked or not, sets for each whether it is the last of its document.
  void find_ends(int64_t first, std::span<const int32_t> ids, const Boundaries& rule, std::span<uint8_t> ends) const;
  // Each record that holds any of these tokens, whole.
  std::vector<Range> records_over(Range tokens) const;

  // Reading takes a descriptor, and one more for a mask and for an index, and keeps them until close().
  bool is_open() const { return file_ != nullptr || index_ != nullptr; }
  void close() const;

 private:
  template <typename Stored>
  void read_as(int64_t first, std::span<int32_t> ids, int64_t vocab) const;
  fs::path beside(const char* extension) const { return fs::path(path_).replace_extension(extension); }
  const DocumentIndex& index() const;
  bool lists_chunks(std::optional<int32_t> eos) const;

  fs::path path_;
  TokenLayout layout_;
  fs::path mask_path_;
  int64_t mask_offset_ = 0;
  uint64_t stamp_ = 0;  // A checksum of the size and the start of the file, its index and its mask.
  mutable bool is_checked_ = true;
  mutable std::unique_ptr<InputFile> file_;
  mutable std::unique_ptr<InputFile> mask_;
  mutable std::unique_ptr<DocumentIndex> index_;
  mutable std::optional<bool> lists_documents_;
};

}  // namespace cinch::io
