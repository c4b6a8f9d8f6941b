#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/random.h"
#include "core/settings.h"
#include "io/token_file.h"

namespace cinch::io {

struct DataSettings {
  fs::path train;
  fs::path valid;
  double split = 0;  // The share at the end of `train` that is held out.
  int64_t sequence = 0;
  bool shuffle = true;

  static Keys keys();
  static DataSettings read(Settings& settings);
};

// A stretch of a token file, cut into sequences. Sequence i is the tokens i * S to (i + 1) * S inclusive.
class Sequences {
 public:
  Sequences() = default;
  Sequences(std::shared_ptr<const TokenFile> file, Range tokens, int64_t length, int64_t vocab);

  int64_t count() const { return tokens_.empty() ? 0 : (tokens_.size() - 1) / length_; }
  int64_t tokens() const { return tokens_.size(); }
  const TokenFile& file() const { return *file_; }

  // Fills S + 1 ids.
  void read(int64_t index, std::span<int32_t> ids) const;

  // Checks the ids and returns a checksum of them, whatever format holds them. Up to kFullScanTokens it reads all;
  // beyond, evenly spaced samples, so that start-up does not grow with the data. Stored runs rely on the result.
  std::string scan() const;
  static constexpr int64_t kFullScanTokens = int64_t{1} << 28;

 private:
  std::shared_ptr<const TokenFile> file_;
  Range tokens_;
  int64_t length_ = 1;
  int64_t vocab_ = 0;
};

// The training and validation sequences, and the order of training.
class Dataset {
 public:
  Dataset(const DataSettings& settings, int64_t vocab, uint64_t seed);

  const Sequences& train() const { return train_; }
  const Sequences& valid() const { return valid_; }

  // The sequence that a run reads after `position` others. Each epoch is a permutation of its own, which depends on
  // nothing but the seed and the number of sequences.
  int64_t sequence_at(int64_t position) const;

 private:
  Sequences train_;
  Sequences valid_;
  bool shuffle_;
  Random random_;
};

}  // namespace cinch::io
