#pragma once

#include <optional>
#include <string>

#include "core/text_file.h"
#include "io/file/decompressed_file.h"

namespace cinch::io {

// Whole lines of a file.
struct Lines {
  std::string file;
  int64_t first = 1;
  std::string text;
};

// A text file or pipe of any size, perhaps compressed, as TextDecoder gives it. Read it by blocks or by lines.
class TextInput {
 public:
  // Part of a file must be whole lines, and the decoder's `line` the first of them.
  explicit TextInput(TextDecoder decoder, OnRead on_read = {}, Range bytes = kWholeFile);

  // Where the next block starts.
  int64_t line() const { return decoder_.line; }
  // About 64 KiB of whole characters; none only at the end.
  std::string next_block();
  // More than `least_bytes`, if the file has them. A line of over 1 GiB is an InputError.
  std::optional<Lines> next_lines(size_t least_bytes);

 private:
  DecompressedFile file_;
  TextDecoder decoder_;
  std::string held_;        // The start of a character or of a CRLF, which the next block completes.
  std::string line_start_;  // Of the line that the last block did not end.
};

// The bytes of the lines that start within `bytes`, in a regular file that is not compressed.
Range lines_starting_in(const fs::path& path, Range bytes);

}  // namespace cinch::io
