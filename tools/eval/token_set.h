#pragma once

#include <optional>
#include <tuple>
#include <vector>

#include "io/data/held_out.h"
#include "tools/eval/scores.h"
#include "tools/eval/token_sources.h"
#include "train/tasks/rows.h"

namespace cinch::tools {

// Token files, cut into the sequences of validation and a last, shorter one for each source.
class TokenSet {
 public:
  // All that another rank needs to score the same sequences.
  struct Description {
    io::TokenStream::Description streams;
    std::vector<io::HeldOut::Selection> selections;
    std::vector<SourceScore> sources;
    std::vector<int64_t> starts;
    std::vector<int32_t> bytes;
    int64_t sequence = 0;
    std::optional<int32_t> eos;

    auto fields() { return std::tie(streams, selections, sources, starts, bytes, sequence, eos); }
  };

  // `limit` caps each source's sequences. Without a tokenizer, no bytes are counted.
  TokenSet(const TokenSources& data, const std::optional<io::Tokenizer>& tokenizer, int64_t limit);
  TokenSet(const Description& described, const inference::Inference& model);

  Description describe() const;

  int64_t sequences() const { return starts_.back(); }
  int64_t context() const { return settings_.sequence; }
  // The most inputs that one has.
  int64_t longest() const;
  bool has_documents() const { return settings_.has_positions(); }
  // Of records that are too long to be scored.
  std::vector<std::string> warnings() const;
  // Reads the ids once, or samples of them if they are many, to refuse bad ones early.
  void scan() const;

  // Into a cleared row, of at least longest().
  void fill(int64_t index, const train::PackedRow& row);
  // Collective.
  std::vector<SourceScore> score(inference::Inference& model, ProgressBar& progress);

 private:
  void make_sample();
  size_t source_of(int64_t index) const;

  io::DataSettings settings_;
  io::Samples sample_;
  std::vector<SourceScore> sources_;
  std::vector<io::HeldOut> parts_;  // One for each source.
  std::vector<int64_t> starts_{0};  // The index of each source's first sequence, and then the count.
  std::vector<int32_t> bytes_;      // By id.
};

}  // namespace cinch::tools
