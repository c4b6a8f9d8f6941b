#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "io/data/record_packing.h"

namespace cinch::io {

// The sequences that a loss is measured on, each once. They come in parts, one for each validation set.
class HeldOut {
 public:
  // Which tokens of the streams the sequences are.
  struct Selection {
    std::vector<double> weights;
    int64_t length = 1;
    std::vector<int64_t> starts{0};       // The index of each part's first sequence, and then the count.
    std::vector<RecordPacking> packings;  // Of each part.
    std::vector<int64_t> chosen;          // With a cap, each sequence's index among those of its stream.
    std::vector<Range> documents;         // In place of that with data.valid_documents: its tokens there.

    auto fields() { return std::tie(weights, length, starts, packings, chosen, documents); }
  };

  HeldOut() = default;
  // Of the files of data.valid, as the rest of the settings describe them. `most` caps the sequences, unless it is
  // zero.
  HeldOut(std::span<const SourceFiles> files, const DataSettings& settings, int64_t vocab, int64_t most);
  // A part for each stream. `weights` is empty, or has one for each. The parts share a cap in proportion to their
  // weights, or else their sizes, with at least one sequence each. A part's files give their first sequences, in
  // proportion to their sizes. With data.valid_documents, this reads as far as those go.
  HeldOut(std::vector<TokenStream> streams, std::vector<double> weights, const DataSettings& settings, int64_t most);
  // With the selection() of another process. It reads nothing.
  HeldOut(std::vector<TokenStream> streams, Selection selection)
      : streams_(std::move(streams)), selection_(std::move(selection)) {}

  const Selection& selection() const { return selection_; }
  bool packs_records() const { return std::ranges::any_of(selection_.packings, &RecordPacking::is_used); }
  int64_t count() const { return selection_.starts.back(); }
  std::span<const TokenStream> parts() const { return streams_; }
  size_t part_of(int64_t index) const;
  void read(int64_t index, Samples& samples, int64_t row) const;

  // Given each part's summed loss and its targets that count: the loss per target, or where the parts have weights,
  // the weighted mean of theirs. Zero if no target counts.
  double mean(std::span<const double> losses, std::span<const double> targets) const;

 private:
  std::vector<int64_t> quotas(int64_t most) const;

  std::vector<TokenStream> streams_;
  Selection selection_;
};

// A different name for each: its path below the folder that they all lie in. They are printable UTF-8.
std::vector<std::string> short_names(const DataSources& sources);

// Refuses a stream that is too short for one sequence.
void check_holds_a_sequence(const TokenStream& stream, const RecordPacking& packing, const std::string& name,
                            int64_t length);

// Empty unless there are several sources, and they have weights.
std::vector<double> weights_of(const DataSources& sources);

}  // namespace cinch::io
