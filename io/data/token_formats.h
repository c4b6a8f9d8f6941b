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

bool is_npy(const MappedFile& file);
// With `is_mask`, booleans count as bytes.
TokenLayout npy_layout(const MappedFile& file, const fs::path& path, bool is_mask = false);

// llm.c's shards, for GPT-2 or Llama 3.
bool is_llmc(const MappedFile& file);
TokenLayout llmc_layout(const MappedFile& file, const fs::path& path);

// Little-endian ids and nothing else. Without a dtype, it takes the only type that both holds the vocabulary and reads
// the file's start as ids within it. If there are several, or none, it asks.
TokenLayout raw_layout(const MappedFile& file, const fs::path& path, const RawIds& raw);

// Of the tokens in Megatron's .bin file, which has `data_bytes`, as its .idx file describes them.
TokenLayout megatron_layout(const MappedFile& index, const fs::path& index_path, int64_t data_bytes);
// For an index that megatron_layout() has accepted.
int64_t megatron_documents(const MappedFile& index, const fs::path& index_path);

// Refuses a file that starts like an archive, UTF-16 text or a Git LFS pointer.
void refuse_wrapped(std::string_view start, const fs::path& path);

// In either case, and also if it is compressed.
bool is_named_json_lines(const fs::path& path);
bool is_named_table(const fs::path& path);
// An object, or an array of them.
bool starts_like_json(std::string_view text);

// Refuses a file without a header whose bytes would be read as text or ids, but are records or an archive.
void refuse_structured(const fs::path& path, const TokenLayout& layout);

// Every byte after any UTF-8 byte-order mark. Refuses what is compressed, binary or in UTF-16.
TokenLayout text_layout(const MappedFile& file, const fs::path& path);

}  // namespace cinch::io
