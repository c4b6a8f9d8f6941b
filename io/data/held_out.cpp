#include "io/data/held_out.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"

namespace cinch::io {
namespace {

// Adds up to `most` of the documents among `tokens`, each cut to one sequence, and returns how many. A document of one
// token has no target, and is left out.
int64_t find_documents(const TokenStream& stream, Range tokens, const DataSettings& settings, int64_t most,
                       std::vector<Range>& found) {
  constexpr int64_t kWindow = 1 << 16;
  std::vector<int32_t> ids;
  std::vector<uint8_t> ends;
  int64_t count = 0;
  for (int64_t first = tokens.begin, begin = first; first < tokens.end && count < most; first += kWindow) {
    ids.resize(std::min(kWindow, tokens.end - first));
    stream.read(first, ids);
    stream.find_ends(first, ids, {settings.eos, settings.cuts_at_eos}, ends);
    for (int64_t i = 0; i < std::ssize(ids) && count < most; ++i) {
      const int64_t end = first + i + 1;
      if (ends[i] == 0 && end < tokens.end) continue;
      if (end - begin > 1) {
        found.push_back({begin, std::min(end, begin + settings.sequence + 1)});
        ++count;
      }
      begin = end;
    }
  }
  return count;
}

// Divides `total` in proportion to the sizes, by cumulative rounding.
std::vector<int64_t> apportion(int64_t total, std::span<const double> sizes) {
  const double whole = std::accumulate(sizes.begin(), sizes.end(), 0.0);
  if (whole == 0) return std::vector<int64_t>(sizes.size());
  std::vector<int64_t> shares;
  double sum = 0;
  int64_t given = 0;
  for (const double size : sizes) {
    sum += size;
    shares.push_back(std::llround(sum / whole * static_cast<double>(total)) - given);
    given += shares.back();
  }
  return shares;
}

// Each file's share of `total`, in proportion to size_of(file).
template <typename SizeOf>
std::vector<int64_t> shares_of_files(const TokenStream& stream, int64_t total, const SizeOf& size_of) {
  std::vector<double> sizes(stream.file_ranges().size());
  for (size_t file = 0; file < sizes.size(); ++file) sizes[file] = static_cast<double>(size_of(file));
  return apportion(total, sizes);
}

int64_t sequences_of(const TokenStream& stream, const RecordPacking& packing, int64_t length) {
  return packing.is_used() ? packing.sequences() : stream.sequences(length);
}

void choose_sequences(const TokenStream& stream, const RecordPacking& packing, int64_t length, int64_t most,
                      std::vector<int64_t>& found) {
  const int64_t all = sequences_of(stream, packing, length);
  if (all == 0) return;
  const auto starting_in = [&](size_t file) {
    if (packing.is_used()) return packing.sequences_in(stream.tokens_of(file));
    return intersect({ceil_div(stream.tokens_of(file).begin, length), ceil_div(stream.tokens_of(file).end, length)},
                     Range{0, all});
  };
  const auto shares =
      shares_of_files(stream, std::min(most, all), [&](size_t file) { return starting_in(file).size(); });
  for (size_t file = 0; file < shares.size(); ++file) {
    for (int64_t i = 0; i < std::min(shares[file], starting_in(file).size()); ++i) {
      found.push_back(starting_in(file).begin + i);
    }
  }
}

// What a file lacks of its share falls to the next.
void choose_documents(const TokenStream& stream, const DataSettings& settings, int64_t most,
                      std::vector<Range>& found) {
  const auto size_of = [&](size_t file) { return stream.tokens_of(file).size(); };
  const std::vector<int64_t> shares = shares_of_files(stream, std::min(most, stream.size()), size_of);
  int64_t owed = 0;
  for (size_t file = 0; file < shares.size(); ++file) {
    owed += shares[file];
    if (owed > 0) owed -= find_documents(stream, stream.tokens_of(file), settings, owed, found);
  }
}

std::string as_utf8(std::string_view name) {
  std::string text;
  while (!name.empty()) {
    const auto [code, bytes] = first_character(name);
    text += code == kNotUtf8 || code < ' ' ? fmt::format("%{:02X}", static_cast<uint8_t>(name[0]))
                                           : std::string(name.substr(0, bytes));
    name.remove_prefix(bytes);
  }
  return text;
}

}  // namespace

std::vector<std::string> short_names(const DataSources& sources) {
  fs::path common = sources.front().paths.front().parent_path();
  for (const DataSource& source : sources) {
    const fs::path folder = source.paths.front().parent_path();
    while (std::mismatch(common.begin(), common.end(), folder.begin(), folder.end()).first != common.end() &&
           common.has_relative_path()) {
      common = common.parent_path();
    }
  }
  std::vector<std::string> names;
  std::map<std::string, int> uses;
  for (const DataSource& source : sources) {
    const std::string name = as_utf8(source.paths.front().lexically_proximate(common).string());
    names.push_back(++uses[name] == 1 ? name : fmt::format("{}#{}", name, uses[name]));
  }
  return names;
}

void check_holds_a_sequence(const TokenStream& stream, const RecordPacking& packing, const std::string& name,
                            int64_t length) {
  if (packing.is_used()) return packing.check_any_fits(name);
  if (stream.size() > length) return;
  throw InputError("{} holds {}, but one sequence needs {}; give more data, or lower data.sequence", name,
                   counted(stream.size(), "token"), with_commas(length + 1));
}

std::vector<double> weights_of(const DataSources& sources) {
  std::vector<double> weights;
  for (const DataSource& source : sources) {
    if (sources.size() > 1 && source.weight > 0) weights.push_back(source.weight);
  }
  return weights;
}

HeldOut::HeldOut(std::span<const SourceFiles> files, const DataSettings& settings, int64_t vocab, int64_t most)
    : HeldOut(TokenStream::open(files, settings, vocab), weights_of(settings.valid), settings, most) {
  for (size_t i = 0; i < streams_.size(); ++i) {
    check_holds_a_sequence(streams_[i], selection_.packings[i], files[i].source.name(),
                           settings.valid_documents ? 1 : settings.sequence);
  }
}

HeldOut::HeldOut(std::vector<TokenStream> streams, std::vector<double> weights, const DataSettings& settings,
                 int64_t most)
    : streams_(std::move(streams)), selection_{std::move(weights), settings.sequence} {
  std::vector<RecordPacking>& packings = selection_.packings;
  std::vector<Range>& documents = selection_.documents;
  int64_t sequences = 0;
  for (const TokenStream& stream : streams_) {
    packings.push_back(settings.valid_documents ? RecordPacking() : RecordPacking(stream, settings));
    sequences += sequences_of(stream, packings.back(), settings.sequence);
  }
  const bool is_capped = most > 0 && (most < sequences || settings.valid_documents);
  const std::vector<int64_t> quota = is_capped ? quotas(most) : std::vector<int64_t>();
  for (size_t i = 0; i < streams_.size(); ++i) {
    if (!is_capped && settings.valid_documents) {
      find_documents(streams_[i], {0, streams_[i].size()}, settings, std::numeric_limits<int64_t>::max(), documents);
    } else if (settings.valid_documents) {
      choose_documents(streams_[i], settings, quota[i], documents);
    } else if (is_capped) {
      choose_sequences(streams_[i], packings[i], settings.sequence, quota[i], selection_.chosen);
    }
    selection_.starts.push_back(is_capped || settings.valid_documents
                                    ? std::ssize(selection_.chosen) + std::ssize(documents)
                                    : count() + sequences_of(streams_[i], packings[i], settings.sequence));
  }
}

std::vector<int64_t> HeldOut::quotas(int64_t most) const {
  std::vector<double> sizes = selection_.weights;
  for (size_t i = sizes.size(); i < streams_.size(); ++i) sizes.push_back(static_cast<double>(streams_[i].size()));
  std::vector<int64_t> quota = apportion(most, sizes);
  for (int64_t& own : quota) {
    if (own > 0) continue;
    int64_t& largest = *std::ranges::max_element(quota);
    largest -= largest > 1 ? 1 : 0;
    own = 1;
  }
  return quota;
}

size_t HeldOut::part_of(int64_t index) const {
  return std::ranges::upper_bound(selection_.starts, index) - selection_.starts.begin() - 1;
}

void HeldOut::read(int64_t index, Samples& samples, int64_t row) const {
  ensure(Range{0, count()}.contains(index), "a held-out sequence exists");
  const auto& [weights, length, starts, packings, chosen, documents] = selection_;
  const size_t part = part_of(index);
  if (!documents.empty()) return samples.read(row, streams_[part], documents[index]);
  const int64_t own = chosen.empty() ? index - starts[part] : chosen[index];
  if (packings[part].is_used()) return packings[part].read(streams_[part], own, samples, row);
  samples.read(row, streams_[part], Range{0, length + 1}.shifted(own * length));
}

double HeldOut::mean(std::span<const double> losses, std::span<const double> targets) const {
  const std::vector<double>& weights = selection_.weights;
  double sum = 0;
  double whole = 0;
  for (size_t i = 0; i < streams_.size(); ++i) {
    if (targets[i] == 0) continue;
    sum += weights.empty() ? losses[i] : weights[i] * losses[i] / targets[i];
    whole += weights.empty() ? targets[i] : weights[i];
  }
  return whole > 0 ? sum / whole : 0;
}

}  // namespace cinch::io
