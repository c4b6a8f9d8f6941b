#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "io/data/data_files.h"
#include "io/data/token_file.h"

namespace cinch::io {

// Stretches of token files, read end to end. However many they are, few are open at a time. For one thread at a time.
class TokenStream {
 public:
  struct FileRange {
    std::shared_ptr<const TokenFile> file;
    Range tokens;
  };

  // The streams of one list, for another process.
  struct Description {
    int64_t vocab = 0;
    std::vector<std::vector<std::pair<TokenFile::Description, Range>>> streams;

    auto fields() { return std::tie(vocab, streams); }
  };

  int64_t size() const { return starts_.back(); }
  const std::vector<FileRange>& file_ranges() const { return ranges_; }
  // Where one of those lies in the stream.
  Range tokens_of(size_t file) const { return {starts_[file], starts_[file + 1]}; }
  bool has_masks() const;
  bool has_records() const;
  // Sequence i is the tokens i * length to (i + 1) * length inclusive.
  int64_t sequences(int64_t length) const { return size() == 0 ? 0 : (size() - 1) / length; }

  TokenStream slice(Range tokens) const;
  friend TokenStream joined(std::span<const TokenStream> streams);

  // An id that a mask does not count as a target comes as its complement, which is negative.
  void read(int64_t first, std::span<int32_t> ids) const;
  // Given those ids, sets for each whether it is the last of its document.
  void find_ends(int64_t first, std::span<const int32_t> ids, const Boundaries& rule, std::vector<uint8_t>& ends) const;
  // As TokenFile::records_over, for tokens of one file. The first and the last may reach beyond the stream.
  std::vector<Range> records_over(Range tokens) const;

  // Checks the ids and masks, and returns a checksum of them, whatever files hold them. Up to kFullScanTokens it reads
  // all; beyond, evenly spaced samples, so that start-up does not grow with the data. The `streams` of a mix share that
  // effort. Stored runs rely on the result.
  uint64_t scan(int64_t streams = 1) const;
  static constexpr int64_t kFullScanTokens = int64_t{1} << 28;
  // Of the size and the ids at both ends, which scan() reads too. Stored runs rely on the result.
  uint64_t fingerprint() const { return fingerprint({0, size()}); }
  uint64_t fingerprint(Range tokens) const;

  // A stream for each source. It reads the files' headers alone.
  static std::vector<TokenStream> open(std::span<const SourceFiles> sources, const DataSettings& settings,
                                       int64_t vocab);
  static Description describe(std::span<const TokenStream> streams);
  // It checks one file alone, so that data that a machine cannot see is refused at once. Neighbouring `readers` take
  // different streams, and then different files. The others are checked when they are first read.
  static std::vector<TokenStream> open(const Description& described, size_t reader);

 private:
  // What the streams of one list have in common.
  struct Shared {
    int64_t vocab = 0;
    std::deque<std::shared_ptr<const TokenFile>> open_files;  // Oldest first.
  };

  void add(FileRange range);
  // Calls `visit` with each file that holds some of the tokens, their offset in it, and their range among those.
  template <typename Visit>
  void for_each_file(Range tokens, const Visit& visit) const;
  void make_room_for(const std::shared_ptr<const TokenFile>& file) const;

  std::shared_ptr<Shared> shared_;
  std::vector<FileRange> ranges_;
  std::vector<int64_t> starts_{0};  // Of each range, and then the end.
};

// Checks the ids as TokenStream::scan does, and returns a checksum of them.
std::string scan_streams(std::span<const TokenStream> parts);

// All the streams, end to end.
TokenStream joined(std::span<const TokenStream> streams);

}  // namespace cinch::io
