#include "io/data/dataset.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/file/checksum.h"

namespace cinch::io {
namespace {

// Takes whole sequences, and at least one, off the stream's end. The two parts share no token.
TokenStream split_off(TokenStream& stream, const std::string& name, const DataSettings& settings) {
  const int64_t length = settings.sequence;
  const double sequences = settings.split * static_cast<double>(stream.size()) / static_cast<double>(length);
  const int64_t end = stream.size() - std::max<int64_t>(1, std::llround(sequences)) * length - 1;
  if (end <= length) {
    throw InputError(
        "data.split = {} leaves no training sequence of {} tokens among the {} of {}; give more data, or "
        "lower data.split or data.sequence",
        settings.split, length + 1, with_commas(stream.size()), name);
  }
  TokenStream held_out = stream.slice({end, stream.size()});
  stream = stream.slice({0, end});
  return held_out;
}

// Sources may share a file, and one may train on what the other holds out.
void check_apart(std::span<const TokenStream> train, std::span<const TokenStream> held_out) {
  std::multimap<FileIdentity, Range> held;
  for (const TokenStream& stream : held_out) {
    for (const auto& [file, tokens] : stream.file_ranges()) held.emplace(identity_of(file->path()), tokens);
  }
  for (const TokenStream& stream : train) {
    for (const auto& [file, tokens] : stream.file_ranges()) {
      for (auto [one, end] = held.equal_range(identity_of(file->path())); one != end; ++one) {
        if (intersect(tokens, one->second).empty()) continue;
        throw InputError(
            "data.train has {} more than once, so what data.split holds out of it would be trained on; name it once, "
            "or hold out other files with data.valid",
            file->path().string());
      }
    }
  }
}

using Progresses = std::vector<StreamProgress>;

bool has_part(const StreamProgress& list, const SourceIdentity& source) {
  return std::ranges::find(list.parts, source) != list.parts.end();
}

// Replaces a list by its sources, each with what is left of it in the list's epoch.
void take_apart(Progresses& all, Progresses::iterator at, int64_t length) {
  const StreamProgress list = std::move(*at);
  all.erase(at);
  JoinedOrder order{list.permutation, std::max<int64_t>(1, (list.identity.tokens - 1) / length), list.read};
  for (size_t i = 0; i < list.parts.size(); ++i) {
    all.push_back({.identity = list.parts[i], .permutation = static_cast<int64_t>(i), .joined = order});
    order.first_token = std::min(order.first_token + list.parts[i].tokens, list.identity.tokens);
  }
}

// Only cut sequences lie end to end in a list, so a packed source is never taken out of one.
std::optional<StreamProgress> take_progress(Progresses& all, const SourceIdentity& source, int64_t packed,
                                            int64_t length) {
  const auto is_it = [&](const StreamProgress& one) { return one.identity == source && one.packed == packed; };
  if (std::ranges::none_of(all, is_it)) {
    const auto list = std::ranges::find_if(all, [&](const StreamProgress& one) { return has_part(one, source); });
    if (list == all.end() || packed > 0) return std::nullopt;
    take_apart(all, list, length);
  }
  const auto found = std::ranges::find_if(all, is_it);
  StreamProgress progress = std::move(*found);
  all.erase(found);
  return progress;
}

int64_t trained_in(const TrainedFiles& files, const std::string& fingerprint) {
  const auto found = files.find(fingerprint);
  return found == files.end() ? 0 : found->second;
}

}  // namespace

Dataset::Dataset(const DataSettings& settings, uint64_t seed)
    : length_(settings.sequence),
      has_split_(settings.split > 0),
      has_weights_(!weights_of(settings.train).empty()),
      mix_(weights_of(settings.train)),
      masks_targets_(settings.pad.has_value()) {
  if (settings.shuffle) random_.emplace(seed, "data order");
}

Dataset::Dataset(const DataSettings& settings, int64_t vocab, uint64_t seed, int64_t most_valid)
    : Dataset(settings, seed) {
  files_ = find_data_files(settings);
  sources_ = wholes_ = naming("data.train", [&] { return TokenStream::open(files_.train, settings, vocab); });
  if (has_split_) hold_out_ends(settings, most_valid);
  set_streams(has_weights_);
  for (size_t i = 0; i < streams_.size(); ++i) {
    naming("data.train", [&] {
      check_holds_a_sequence(streams_[i], packings_.emplace_back(streams_[i], settings), name_of(i), length_);
    });
    const int64_t permutation = has_weights_ ? static_cast<int64_t>(i) : StreamProgress::kUnmixed;
    orders_.emplace_back(
        StreamProgress{
            .identity = {.tokens = streams_[i].size()}, .permutation = permutation, .packed = packings_[i].sequences()},
        length_, random_);
  }
  offsets_.resize(streams_.size());
  if (!settings.valid.empty()) {
    valid_ = naming("data.valid", [&] { return HeldOut(files_.valid, settings, vocab, most_valid); });
  }
}

Dataset::Dataset(const Description& described, const DataSettings& settings, uint64_t seed, size_t reader)
    : Dataset(settings, seed) {
  sources_ = naming("data.train", [&] { return TokenStream::open(described.sources, reader); });
  set_streams(described.orders.size() > 1);
  mix_ = described.mix;
  for (const StreamProgress& progress : described.orders) orders_.emplace_back(progress, length_, random_);
  offsets_ = described.offsets;
  packings_ = described.packings;
  valid_ = naming(has_split_ ? "data.train" : "data.valid",
                  [&] { return HeldOut(TokenStream::open(described.held_out, reader), described.valid); });
}

Dataset::Description Dataset::describe() const {
  return {TokenStream::describe(sources_),
          TokenStream::describe(valid_.parts()),
          valid_.selection(),
          mix_,
          transformed(orders_, [](const StreamOrder& order) { return order.progress(); }),
          offsets_,
          packings_};
}

int64_t Dataset::epoch_sequences() const {
  int64_t sequences = 0;
  for (const StreamOrder& order : orders_) sequences += order.sequences();
  return sequences;
}

void Dataset::set_streams(bool is_mixed) {
  streams_ = is_mixed ? sources_ : std::vector{joined(sources_)};
  for (const TokenStream& stream : streams_) {
    tokens_ += stream.size();
    masks_targets_ = masks_targets_ || stream.has_masks();
  }
}

void Dataset::hold_out_ends(const DataSettings& settings, int64_t most_valid) {
  std::vector<TokenStream> held_out;
  held_out.reserve(sources_.size());
  for (size_t i = 0; i < sources_.size(); ++i) held_out.push_back(split_off(sources_[i], name_of(i), settings));
  if (!settings.is_unscreened) check_apart(sources_, held_out);
  valid_ = naming("data.train", [&] { return HeldOut(held_out, weights_of(settings.train), settings, most_valid); });
  for (size_t i = 0; i < sources_.size(); ++i) {
    const RecordPacking& packing = valid_.selection().packings[i];
    if (packing.is_used()) naming("data.split", [&] { packing.check_any_fits("the end of " + name_of(i)); });
  }
}

double Dataset::share_of(size_t source) const {
  if (!is_mixed()) return static_cast<double>(sources_[source].size()) / static_cast<double>(tokens_);
  const std::span<const int64_t> bounds = mix_.bounds();
  return static_cast<double>(bounds[source + 1] - bounds[source]) / static_cast<double>(bounds.back());
}

Dataset::Sequence Dataset::sequence_at(int64_t position) const {
  const auto [stream, index] = mix_.at(position);
  return {stream, orders_[stream].first_token(index + offsets_[stream])};
}

void Dataset::read(int64_t position, Samples& samples, int64_t row) const {
  const auto [stream, first_token] = sequence_at(position);
  if (packings_[stream].is_used()) return packings_[stream].read(streams_[stream], first_token / length_, samples, row);
  samples.read(row, streams_[stream], Range{0, length_ + 1}.shifted(first_token));
}

std::vector<SourceIdentity> Dataset::identities() const {
  std::vector<SourceIdentity> all;
  all.reserve(sources_.size());
  for (size_t i = 0; i < sources_.size(); ++i)
    all.push_back({hexadecimal(wholes_[i].fingerprint()), sources_[i].size()});
  return all;
}

void Dataset::mix_by_size() {
  std::vector<double> sizes;
  for (size_t i = 0; i < sources_.size(); ++i) {
    check_holds_a_sequence(sources_[i], {}, name_of(i), length_);
    sizes.push_back(static_cast<double>(sources_[i].sequences(length_)));
  }
  mix_ = Mix(sizes);
  streams_ = sources_;
  packings_.resize(streams_.size());
}

template <typename Visit>
void Dataset::for_each_file(const TokenStream& stream, const Visit& visit) const {
  for (size_t i = 0; i < stream.file_ranges().size(); ++i) {
    const auto& [file, tokens] = stream.file_ranges()[i];
    std::string& fingerprint = fingerprints_[{file->path(), tokens.begin, tokens.end}];
    if (fingerprint.empty()) fingerprint = hexadecimal(stream.fingerprint(stream.tokens_of(i)));
    visit(file->path(), fingerprint, stream.tokens_of(i));
  }
}

// Nearly the same tokens under the same permutation would be the same batches again.
StreamProgress Dataset::first_progress(size_t stream, const SourceIdentity& identity, const DataRecord& earlier) const {
  StreamProgress progress{identity, is_mixed() ? static_cast<int64_t>(stream) : StreamProgress::kUnmixed};
  progress.packed = packings_[stream].sequences();
  if (earlier.streams.empty()) return progress;
  fs::path seen;
  for_each_file(is_mixed() ? wholes_[stream] : joined(wholes_),
                [&](const fs::path& path, const std::string& file, Range) {
                  if (seen.empty() && trained_in(earlier.files, file) > 0) seen = path;
                });
  if (seen.empty()) return progress;
  const StreamProgress* resplit = nullptr;
  int64_t unused = std::ssize(sources_);
  for (const StreamProgress& one : earlier.streams) {
    unused = std::max(unused, one.permutation + 1);
    if (one.identity.fingerprint == identity.fingerprint && one.parts.empty() && !one.joined) resplit = &one;
  }
  progress.permutation = unused + static_cast<int64_t>(stream);
  // A place among packed sequences says nothing of any others.
  if (resplit != nullptr && (resplit->packed > 0 || progress.packed > 0)) return progress;
  if (resplit != nullptr) {
    progress.joined = {resplit->permutation, std::max<int64_t>(1, (resplit->identity.tokens - 1) / length_),
                       resplit->read};
  } else if (!random_) {
    throw InputError(
        "data.train: {} was trained on before, among other files, and without shuffling would be read again from its "
        "start; name the earlier sources as they were and new files as sources of their own, or set data.shuffle=true",
        seen.string());
  }
  return progress;
}

std::vector<bool> Dataset::carry_on(const DataRecord& earlier, int64_t position) {
  const auto is_known = [&](const SourceIdentity& source) {
    return std::ranges::any_of(
        earlier.streams, [&](const StreamProgress& one) { return one.identity == source || has_part(one, source); });
  };
  const std::vector<SourceIdentity> sources = identities();
  std::vector<SourceIdentity> streams = sources;
  if (!has_weights_ && sources.size() > 1) {
    const SourceIdentity list{hexadecimal(joined(wholes_).fingerprint()), tokens_};
    if (!is_known(list) && !packings_.front().is_used() && std::ranges::any_of(sources, is_known)) mix_by_size();
    if (!is_mixed()) streams = {list};
  }
  std::vector<bool> known;
  unused_ = earlier.streams;
  orders_.clear();
  offsets_.clear();
  for (size_t i = 0; i < streams.size(); ++i) {
    const std::optional<StreamProgress> found = take_progress(unused_, streams[i], packings_[i].sequences(), length_);
    StreamProgress progress = found ? *found : first_progress(i, streams[i], earlier);
    if (streams.size() < sources.size() && progress.packed == 0) progress.parts = sources;
    known.push_back(found || progress.joined);
    offsets_.push_back(found ? progress.read - mix_.drawn(i, position) : 0);
    orders_.emplace_back(std::move(progress), length_, random_);
  }
  return known;
}

std::vector<StreamProgress> Dataset::progress_at(int64_t position) const {
  Progresses all;
  for (size_t i = 0; i < streams_.size(); ++i) {
    all.emplace_back(orders_[i].progress()).read = mix_.drawn(i, position) + offsets_[i];
  }
  all.insert(all.end(), unused_.begin(), unused_.end());
  return all;
}

TrainedFiles Dataset::trained_files() const {
  TrainedFiles files;
  for (size_t i = 0; i < wholes_.size(); ++i) {
    for_each_file(wholes_[i], [&](const fs::path& /*path*/, const std::string& file, Range tokens) {
      files[file] = std::max(files[file], intersect(tokens, {0, sources_[i].size()}).size());
    });
  }
  return files;
}

std::optional<fs::path> Dataset::held_out_among(const TrainedFiles& earlier) const {
  const TrainedFiles own = trained_files();
  std::optional<fs::path> found;
  for (const TokenStream& stream : has_split_ ? std::span<const TokenStream>(wholes_) : valid_.parts()) {
    for_each_file(stream, [&](const fs::path& path, const std::string& file, Range /*tokens*/) {
      if (trained_in(earlier, file) > trained_in(own, file)) found = path;
    });
  }
  return found;
}

std::string Dataset::scan() const {
  return naming("data.train", [&] {
    if (!has_weights_) return hexadecimal(joined(sources_).scan());
    return scan_streams(sources_) + "-" + hexadecimal(checksum(std::as_bytes(mix_.bounds())));
  });
}

std::string Dataset::scan_valid() const {
  return naming(has_split_ ? "data.train" : "data.valid", [&] { return scan_streams(valid_.parts()); });
}

}  // namespace cinch::io
