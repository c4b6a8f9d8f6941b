#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "io/file/files.h"

// The headers of the data formats. Each parser checks its header against the file's size, and throws an InputError.
namespace cinch::io {

// Where a file's tokens lie, and how each is stored.
struct TokenLayout {
  int64_t offset = 0;  // In bytes.
  int64_t count = 0;
  int width = 1;  // In bytes: 1, 2, 4 or 8.
  bool is_signed = false;
  bool big_endian = false;
  bool is_text = false;
  bool is_indexed = false;   // A Megatron index lists its documents.
  bool is_inferred = false;  // The file has no header, and no type was named.

  std::string type_name() const;  // As in NumPy: uint16.
};

// What is known of the ids in a file that has no header.
struct RawIds {
  std::string dtype;                   // One of raw_types(), or empty.
  int64_t vocab = 0;                   // Or zero.
  std::string option = "data.dtype=";  // How the user names the type, for messages.
};

std::vector<std::string> raw_types();

// A .npy array, an llm.c shard for GPT-2 or Llama 3, raw ids, or text.
TokenLayout unindexed_layout(const MappedFile& file, const fs::path& path, const RawIds& raw);
// A .npy array, or bare bytes.
TokenLayout mask_layout(const MappedFile& file, const fs::path& path);

// Refuses a file that starts like an archive, UTF-16 text or a Git LFS pointer.
void refuse_wrapped(std::string_view start, const fs::path& path);

// In either case, and also if it is compressed.
bool is_named_json_lines(const fs::path& path);
bool is_named_parquet(const fs::path& path);
bool is_named_text(const fs::path& path);
bool is_named_table(const fs::path& path);
// An object, or an array of them.
bool starts_like_json(std::string_view text);

// Refuses a file without a header whose bytes would be read as text or ids, but are records or an archive.
void refuse_structured(const fs::path& path, const TokenLayout& layout);

}  // namespace cinch::io
