#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "io/data/data_order.h"
#include "io/data/held_out.h"
#include "io/data/mix.h"

namespace cinch::io {

// The training and validation sequences, and the order of training. Its size grows with the files, not their tokens.
class Dataset {
 public:
  // All that another process needs to read the same sequences.
  struct Description {
    TokenStream::Description sources, held_out;
    HeldOut::Selection valid;
    Mix mix{};
    std::vector<StreamProgress> orders;
    std::vector<int64_t> offsets;
    std::vector<RecordPacking> packings;

    auto fields() { return std::tie(sources, held_out, valid, mix, orders, offsets, packings); }
  };

  // `most_valid` caps the held-out sequences, unless it is zero.
  Dataset(const DataSettings& settings, int64_t vocab, uint64_t seed, int64_t most_valid = 0);
  // From describe(), with the same settings and seed, and for `reader` as in TokenStream::open. It lists no folder and
  // reads no token. It knows nothing of files() or of earlier runs, so it is only for reading sequences.
  Dataset(const Description& described, const DataSettings& settings, uint64_t seed, size_t reader);

  Description describe() const;

  // What is trained on of each source.
  std::span<const TokenStream> sources() const { return sources_; }
  // The share of the training sequences that a source gives.
  double share_of(size_t source) const;
  // Whether the sources are interleaved, each in epochs of its own.
  bool is_mixed() const { return streams_.size() > 1; }
  int64_t tokens() const { return tokens_; }
  // For each stream: each source of a mix, or else all of them as one.
  std::span<const RecordPacking> packings() const { return packings_; }
  // For training or for validation.
  bool packs_records() const {
    return std::ranges::any_of(packings_, &RecordPacking::is_used) || valid_.packs_records();
  }
  // Those in one epoch of a stream.
  int64_t sequences(size_t stream) const { return orders_[stream].sequences(); }
  // Of all streams together.
  int64_t epoch_sequences() const;
  // Whether any target of training may be masked.
  bool masks_targets() const { return masks_targets_; }
  const HeldOut& valid() const { return valid_; }
  const DataFiles& files() const { return files_; }

  struct Sequence {
    size_t stream = 0;
    int64_t first_token = 0;  // As StreamOrder gives it.
  };
  // That which a run reads after `position` others. Each epoch of a stream is a permutation of its own, which depends
  // on nothing but the seed and the number of sequences.
  Sequence sequence_at(int64_t position) const;
  void read(int64_t position, Samples& samples, int64_t row) const;

  // Has each source that `earlier` knows carry on from there at `position`. The others have their usual order, or
  // a new one if they have files that `earlier` trained on. A list without weights that `earlier` knows only in part
  // becomes a mix, weighted by the sources' sizes. It reads tokens at the sources' ends, and returns whether each
  // stream was known.
  std::vector<bool> carry_on(const DataRecord& earlier, int64_t position);
  // After carry_on(): each stream's, and then what else `earlier` had. It may be called from any thread.
  std::vector<StreamProgress> progress_at(int64_t position) const;
  // The epochs of a stream that lay before carry_on().
  double earlier_epochs(size_t stream) const { return orders_[stream].epochs(); }
  // It reads tokens at every file's ends.
  TrainedFiles trained_files() const;
  // A file with held-out tokens that `earlier` has, unless this run trains on them too, on purpose.
  std::optional<fs::path> held_out_among(const TrainedFiles& earlier) const;

  // Checks the ids of training as TokenStream::scan does, and returns a checksum of them. A mix with weights adds a
  // hyphen and a checksum of those.
  std::string scan() const;
  // Likewise those that are held out.
  std::string scan_valid() const;

 private:
  Dataset(const DataSettings& settings, uint64_t seed);
  void set_streams(bool is_mixed);
  std::string name_of(size_t source) const { return files_.train[source].source.name(); }
  void hold_out_ends(const DataSettings& settings, int64_t most_valid);
  std::vector<SourceIdentity> identities() const;
  void mix_by_size();
  // Calls visit(path, fingerprint, tokens) for each whole file of a stream. It reads each file's ends only once.
  template <typename Visit>
  void for_each_file(const TokenStream& stream, const Visit& visit) const;
  StreamProgress first_progress(size_t stream, const SourceIdentity& identity, const DataRecord& earlier) const;

  DataFiles files_;
  int64_t length_;
  bool has_split_;
  bool has_weights_;
  std::optional<Random> random_;     // Nothing without shuffling.
  std::vector<TokenStream> wholes_;  // The sources before data.split.
  std::vector<TokenStream> sources_;
  std::vector<TokenStream> streams_;  // One for each source of a mix, or else one of them all.
  std::vector<RecordPacking> packings_;
  std::vector<StreamOrder> orders_;
  std::vector<int64_t> offsets_;  // For each stream, the sequences read less those that the mix has drawn.
  std::vector<StreamProgress> unused_;
  Mix mix_;
  int64_t tokens_ = 0;
  bool masks_targets_;
  HeldOut valid_;
  mutable std::map<std::tuple<fs::path, int64_t, int64_t>, std::string> fingerprints_;  // By file and range.
};

}  // namespace cinch::io
