#pragma once

#include <string>
#include <string_view>

#include "io/file/decompressed_file.h"

namespace cinch::io::corpus {

// A file as valid UTF-8, a block at a time, without its byte-order mark and with LF for CRLF and CR.
class TextInput {
 public:
  // With `repairs`, what is not Unicode becomes U+FFFD; without, it is an error.
  TextInput(const fs::path& path, bool repairs, Progress progress);

  // Some whole characters of what is unread; none only at the end.
  std::string_view peek() {
    if (at_ == block_.size()) refill();
    return std::string_view(block_).substr(at_);
  }
  void skip(size_t bytes) { at_ += bytes; }

  bool repairs() const { return repairs_; }
  // Of the first unread byte, as "FILE, line N".
  std::string place() const;
  // Throws an InputError that starts with the place.
  [[noreturn]] void fail(std::string_view problem) const;

 private:
  void refill();
  void check_start();
  void check_characters();

  fs::path path_;
  bool repairs_;
  Source source_;
  std::string block_;
  std::string held_;  // The start of a character or of a CRLF, which the next block completes.
  size_t at_ = 0;
  int64_t first_line_ = 1;  // Of the block.
  bool has_started_ = false;
};

}  // namespace cinch::io::corpus
