#pragma once

#include <cstdint>

#include "io/files.h"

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
};

bool is_npy(const MappedFile& file);
TokenLayout npy_layout(const MappedFile& file, const fs::path& path);

// Of the tokens in Megatron's .bin file, which has `data_bytes`, as its .idx file describes them.
TokenLayout megatron_layout(const MappedFile& index, const fs::path& index_path, int64_t data_bytes);

// Every byte after any UTF-8 byte-order mark. Refuses what is compressed, binary or in UTF-16.
TokenLayout text_layout(const MappedFile& file, const fs::path& path);

}  // namespace cinch::io
