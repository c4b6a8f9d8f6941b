#include "io/data/token_stream.h"

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>

#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/file/checksum.h"

namespace cinch::io {
namespace {

constexpr size_t kMostOpenFiles = 64;

void check_any_file_is_left(const SourceFiles& found) {
  if (!found.files.empty()) return;
  throw InputError(
      "{} has no file of its own: {} is in both data.train and data.valid. Hold out other data, as with data.split, or "
      "name that file by itself in both",
      found.source.name(), found.left_out.front().string());
}

std::string for_shell(const fs::path& path) { return "'" + boost::replace_all_copy(path.native(), "'", "'\\''") + "'"; }

[[noreturn]] void refuse_text(const fs::path& file, const DataSettings& settings) {
  const fs::path prefix = fs::path(file).replace_extension().concat("-tokens");
  throw InputError(
      "{} is text, which training reads only as bytes. To use data.tokenizer, run\n  cinch data prepare {} "
      "--tokenizer {}{} -o {}\nand name {} in its place",
      file.string(), for_shell(file), for_shell(settings.tokenizer),
      settings.eos ? fmt::format(" --eos {}", *settings.eos) : "", for_shell(prefix), prefix.string());
}

void check_boundaries(const TokenFile& file, const DataSettings& settings) {
  const bool needs_eos = settings.cuts_at_eos || !file.layout().is_indexed;
  if (settings.eos || !needs_eos || !(settings.documents || settings.valid_documents)) return;
  throw InputError("{} needs the id that ends a document in {}, and data.tokenizer names none; set data.eos=ID",
                   settings.documents ? "data.documents" : "data.valid_documents", file.path().string());
}

}  // namespace

std::vector<TokenStream> TokenStream::open(std::span<const SourceFiles> sources, const DataSettings& settings,
                                           int64_t vocab) {
  const auto shared = std::make_shared<Shared>(Shared{.vocab = vocab});
  std::vector<TokenStream> streams;
  for (const SourceFiles& found : sources) {
    check_any_file_is_left(found);
    TokenStream& stream = streams.emplace_back();
    stream.shared_ = shared;
    const RawIds raw{found.source.dtype.empty() ? settings.dtype : found.source.dtype, vocab};
    for (const auto& [path, mask] : found.files) {
      const auto file = std::make_shared<const TokenFile>(path, raw, mask);
      if (!settings.is_unscreened) refuse_structured(path, file->layout());
      if (file->layout().is_text && !settings.tokenizer.empty()) refuse_text(file->path(), settings);
      check_boundaries(*file, settings);
      stream.add({file, {0, file->size()}});
    }
  }
  return streams;
}

TokenStream::Description TokenStream::describe(std::span<const TokenStream> streams) {
  Description described;
  for (const TokenStream& stream : streams) {
    described.vocab = stream.shared_->vocab;
    described.streams.push_back(transformed(
        stream.ranges_, [](const FileRange& range) { return std::pair(range.file->describe(), range.tokens); }));
  }
  return described;
}

std::vector<TokenStream> TokenStream::open(const Description& described, size_t reader) {
  const auto shared = std::make_shared<Shared>(Shared{.vocab = described.vocab});
  std::vector<TokenStream> streams;
  for (const auto& ranges : described.streams) {
    TokenStream& stream = streams.emplace_back();
    stream.shared_ = shared;
    for (const auto& [file, tokens] : ranges) stream.add({std::make_shared<const TokenFile>(file), tokens});
  }
  if (streams.empty()) return streams;
  const std::vector<FileRange>& sample = streams[reader % streams.size()].ranges_;
  if (!sample.empty()) sample[reader / streams.size() % sample.size()].file->check();
  return streams;
}

void TokenStream::add(FileRange range) {
  if (range.tokens.empty()) return;
  starts_.push_back(size() + range.tokens.size());
  ranges_.push_back(std::move(range));
}

bool TokenStream::has_masks() const {
  return std::ranges::any_of(ranges_, [](const FileRange& range) { return !range.file->mask_path().empty(); });
}

bool TokenStream::has_records() const {
  return std::ranges::any_of(ranges_, [](const FileRange& range) { return range.file->has_records(); });
}

TokenStream TokenStream::slice(Range tokens) const {
  TokenStream part;
  part.shared_ = shared_;
  for (size_t i = 0; i < ranges_.size(); ++i) {
    const Range common = intersect(tokens, tokens_of(i));
    part.add({ranges_[i].file, common.shifted(ranges_[i].tokens.begin - starts_[i])});
  }
  return part;
}

void TokenStream::make_room_for(const std::shared_ptr<const TokenFile>& file) const {
  if (file->is_open()) return;
  if (shared_->open_files.size() == kMostOpenFiles) {
    shared_->open_files.front()->close();
    shared_->open_files.pop_front();
  }
  shared_->open_files.push_back(file);
}

template <typename Visit>
void TokenStream::for_each_file(Range tokens, const Visit& visit) const {
  ensure(Range{0, size()}.contains(tokens), "tokens are read within their stream");
  auto at = std::ranges::upper_bound(starts_, tokens.begin) - starts_.begin() - 1;
  for (int64_t first = tokens.begin; first < tokens.end; first = starts_[++at]) {
    const FileRange& range = ranges_[at];
    make_room_for(range.file);
    visit(*range.file, range.tokens.begin + first - starts_[at],
          Range{first, std::min(tokens.end, starts_[at + 1])}.shifted(-tokens.begin));
  }
}

void TokenStream::read(int64_t first, std::span<int32_t> ids) const {
  for_each_file({first, first + std::ssize(ids)}, [&](const TokenFile& file, int64_t in_file, Range part) {
    file.read(in_file, ids.subspan(part.begin, part.size()), shared_->vocab);
    file.apply_mask(in_file, ids.subspan(part.begin, part.size()));
  });
}

void TokenStream::find_ends(int64_t first, std::span<const int32_t> ids, const Boundaries& rule,
                            std::vector<uint8_t>& ends) const {
  ends.resize(ids.size());
  for_each_file({first, first + std::ssize(ids)}, [&](const TokenFile& file, int64_t in_file, Range part) {
    file.find_ends(in_file, ids.subspan(part.begin, part.size()), rule,
                   std::span(ends).subspan(part.begin, part.size()));
  });
}

std::vector<Range> TokenStream::records_over(Range tokens) const {
  std::vector<Range> records;
  for_each_file(tokens, [&](const TokenFile& file, int64_t in_file, Range part) {
    ensure(part.size() == tokens.size(), "records are sought in one file");
    records = file.records_over(part.shifted(in_file));
    for (Range& record : records) record = record.shifted(tokens.begin - in_file);
  });
  return records;
}

uint64_t TokenStream::scan(int64_t streams) const {
  constexpr int64_t kWindow = 1 << 14;
  const int64_t samples = std::max<int64_t>(2, (1 << 10) / streams);
  const bool whole = size() <= kFullScanTokens / streams;
  const int64_t windows = whole ? ceil_div(size(), kWindow) : samples;
  auto sum = static_cast<uint64_t>(size());
  std::vector<int32_t> ids;
  for (int64_t window = 0; window < windows; ++window) {
    // The last sample ends where the data does.
    const int64_t first = whole ? window * kWindow : shard(size() - kWindow, samples - 1, window).begin;
    ids.resize(std::min(kWindow, size() - first));
    read(first, ids);
    sum = checksum(std::as_bytes(std::span(ids)), sum);
  }
  return sum;
}

uint64_t TokenStream::fingerprint(Range tokens) const {
  auto sum = static_cast<uint64_t>(tokens.size());
  std::vector<int32_t> ids(std::min<int64_t>(1 << 12, tokens.size()));
  for (const int64_t first : {tokens.begin, tokens.end - std::ssize(ids)}) {
    read(first, ids);
    for (int32_t& id : ids) id = id < 0 ? ~id : id;
    sum = checksum(std::as_bytes(std::span(ids)), sum);
  }
  return sum;
}

std::string scan_streams(std::span<const TokenStream> parts) {
  const auto sums = transformed(parts, [&](const TokenStream& part) { return part.scan(std::ssize(parts)); });
  return parts.empty() ? "" : hexadecimal(checksum(std::as_bytes(std::span(sums))));
}

TokenStream joined(std::span<const TokenStream> streams) {
  TokenStream all;
  for (const TokenStream& stream : streams) {
    if (!all.shared_) all.shared_ = stream.shared_;
    for (const TokenStream::FileRange& range : stream.ranges_) all.add(range);
  }
  return all;
}

}  // namespace cinch::io
