#pragma once

#include <string>
#include <vector>

#include "io/file/decompressed_file.h"
#include "tools/prepare/command.h"

// Which files make a corpus, and how they are cut into chunks of work.
namespace cinch::tools::data {

Format format_of(const PrepareRequest& request, const io::fs::path& path);

// The request's files, with those of its folders and patterns in their place.
std::vector<std::string> corpus_files(const PrepareRequest& request);

// Zero if one of them is a pipe.
int64_t size_of(const std::vector<std::string>& files);

// Documents that can be tokenized without any others: some whole files, or part of one.
struct Chunk {
  std::vector<std::string> files;
  Range part = io::kWholeFile;  // Otherwise the lines or row groups that start within these bytes.
  int64_t bytes = 0;
  uint64_t stamp = 0;  // A checksum of the above, and of the files' sizes and times.
};

// They depend on the files alone. A corpus with a pipe is one chunk.
std::vector<Chunk> cut_into_chunks(const PrepareRequest& request);

}  // namespace cinch::tools::data
