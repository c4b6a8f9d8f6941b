#pragma once

#include <cstdio>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "io/file/files.h"

// From text and JSON Lines to Megatron's token files.
namespace cinch::io::corpus {

// Is told the size of each piece of a file as it is read from the disk. It may throw.
using Progress = std::function<void(int64_t bytes)>;

class Codec;

// The bytes of a file or a pipe, from start to end, inflated if they are gzip or zstd. Faults are InputErrors.
class Source {
 public:
  Source(fs::path path, Progress progress);
  Source(const Source&) = delete;
  Source& operator=(const Source&) = delete;
  ~Source();

  // Fills `bytes`, or returns a lower count at the end.
  size_t read(std::span<char> bytes);

 private:
  void refill();

  fs::path path_;
  Progress progress_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_;
  std::string stored_;
  std::string_view unread_;  // Of stored_.
  std::unique_ptr<Codec> codec_;
};

}  // namespace cinch::io::corpus
