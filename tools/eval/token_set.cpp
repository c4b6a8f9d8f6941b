#include "tools/eval/token_set.h"

#include <algorithm>
#include <utility>

#include "core/text.h"
#include "core/transformed.h"

namespace cinch::tools {

TokenSet::TokenSet(const TokenSources& data, const std::optional<io::Tokenizer>& tokenizer, int64_t limit)
    : settings_(data.settings), sample_(settings_) {
  const std::vector<io::TokenStream>& streams = data.streams;
  for (size_t i = 0; i < streams.size(); ++i) {
    const io::DataSource& source = data.sources[i];
    sources_.push_back({(data.is_split ? "the end of " : "") + source.name(), source.weight});
    if (streams[i].size() < 2) {
      throw InputError("{} holds {}, and a loss needs two", source.name(), counted(streams[i].size(), "token"));
    }
    parts_.emplace_back(std::vector{streams[i]}, std::vector<double>(), settings_, limit);
    const io::RecordPacking& packing = parts_.back().selection().packings.front();
    if (packing.is_used()) packing.check_any_fits(sources_.back().name);
    const int64_t count = settings_.valid_documents || packing.is_used()
                              ? parts_.back().count()
                              : ceil_div(streams[i].size() - 1, settings_.sequence);
    starts_.push_back(sequences() + (limit > 0 ? std::min(limit, count) : count));
  }
  make_sample();
  if (sequences() == 0) throw InputError("{} holds no document of two tokens or more", sources_.front().name);
  bytes_.resize(tokenizer ? tokenizer->size() : 0);
  for (int32_t id = 0; id < std::ssize(bytes_); ++id) bytes_[id] = static_cast<int32_t>(data.tokens.text_bytes(id));
}

TokenSet::TokenSet(const Description& described, const inference::Inference& model)
    : settings_(model.settings().data),
      sample_(settings_),
      sources_(described.sources),
      starts_(described.starts),
      bytes_(described.bytes) {
  settings_.sequence = described.sequence;
  settings_.eos = described.eos;
  const std::vector<io::TokenStream> streams = io::TokenStream::open(described.streams, model.world().rank());
  for (size_t i = 0; i < streams.size(); ++i) parts_.emplace_back(std::vector{streams[i]}, described.selections[i]);
  make_sample();
}

void TokenSet::make_sample() {
  settings_.packs_records = std::ranges::any_of(parts_, &io::HeldOut::packs_records);
  sample_ = io::Samples(settings_);
}

TokenSet::Description TokenSet::describe() const {
  return {io::TokenStream::describe(transformed(parts_, [](const io::HeldOut& part) { return part.parts().front(); })),
          transformed(parts_, [](const io::HeldOut& part) { return part.selection(); }),
          sources_,
          starts_,
          bytes_,
          settings_.sequence,
          settings_.eos};
}

int64_t TokenSet::longest() const {
  int64_t most = 0;
  for (const io::HeldOut& part : parts_) most = std::max(most, part.parts().front().size() - 1);
  return std::min(most, settings_.sequence);
}

std::vector<std::string> TokenSet::warnings() const {
  std::vector<std::string> lines;
  for (size_t i = 0; i < parts_.size(); ++i) {
    const std::string left_out = parts_[i].selection().packings.front().too_long();
    if (!left_out.empty()) lines.push_back(fmt::format("scoring {} {}", sources_[i].name, left_out));
  }
  return lines;
}

void TokenSet::scan() const {
  for (const io::HeldOut& part : parts_) part.parts().front().scan(std::ssize(parts_));
}

size_t TokenSet::source_of(int64_t index) const {
  return std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
}

void TokenSet::fill(int64_t index, const train::PackedRow& row) {
  const io::HeldOut& part = parts_[source_of(index)];
  const io::TokenStream& stream = part.parts().front();
  const int64_t own = index - starts_[source_of(index)];
  sample_.reset(1);
  if (own < part.count()) {
    part.read(own, sample_, 0);
  } else {
    sample_.read(0, stream, {own * settings_.sequence, stream.size()});
  }
  const size_t length = std::min(row.tokens.size(), sample_.tokens().size());
  std::copy_n(sample_.tokens().begin(), length, row.tokens.begin());
  std::copy_n(sample_.targets().begin(), length, row.targets.begin());
  if (has_documents()) std::copy_n(sample_.positions().begin(), length, row.positions.begin());
}

std::vector<SourceScore> TokenSet::score(inference::Inference& model, ProgressBar& progress) {
  std::vector<SourceScore> scores = sources_;
  const auto take = [&](int64_t index, const train::PackedRow& row, std::span<const float> losses) {
    LossSum& sum = scores[source_of(index)].sum;
    for (size_t at = 0; at < losses.size(); ++at) {
      const int32_t id = row.targets[at];
      if (id != device::kMasked) sum.add({losses[at], 1, id < std::ssize(bytes_) ? bytes_[id] : 0.0});
    }
  };
  train::score_rows(model.executor(), model.world(), sequences(), std::bind_front(&TokenSet::fill, this), take,
                    progress);
  for (SourceScore& score : scores) {
    for (const LossSum& of_rank : all_gather(model.world(), std::exchange(score.sum, {}))) score.sum.add(of_rank);
  }
  return scores;
}

}  // namespace cinch::tools
