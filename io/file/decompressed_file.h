#pragma once

#include <cstdio>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "io/file/files.h"

namespace cinch::io {

// Is told the size of each piece of a file as it is read from the disk. It may throw, or be empty.
using OnRead = std::function<void(int64_t bytes)>;

inline constexpr Range kWholeFile{0, INT64_MAX};

class Codec;

// The bytes of a file or a pipe, from start to end, inflated if they are gzip or zstd. Faults are InputErrors.
class DecompressedFile {
 public:
  // Only a regular file that is not compressed can be read in part.
  DecompressedFile(fs::path path, OnRead on_read, Range bytes = kWholeFile);
  ~DecompressedFile();

  // Fills `bytes`, or returns a lower count at the end.
  size_t read(std::span<char> bytes);

 private:
  void refill();

  fs::path path_;
  OnRead on_read_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  int64_t left_;
  std::string stored_;
  std::string_view unread_;  // Of stored_.
  std::unique_ptr<Codec> codec_;
};

bool is_compressed(std::string_view start);

}  // namespace cinch::io
