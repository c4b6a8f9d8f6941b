#include <algorithm>
#include <functional>
#include <limits>

#include "core/error.h"
#include "core/output.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "io/data/document_index.h"
#include "io/data/token_file.h"
#include "io/file/glob.h"
#include "io/file/json.h"
#include "tools/prepare/command.h"

namespace cinch::tools::data {
namespace {

using io::Json;
using Files = std::vector<io::TokenFile>;
using Visit = std::function<void(const io::TokenFile&, int64_t first, std::span<int32_t> ids)>;

constexpr int64_t kTokensPerRead = 1 << 16;
constexpr int64_t kShownTokens = 32;
constexpr int64_t kMostShownTokens = 1 << 20;
constexpr int64_t kAnyId = std::numeric_limits<int32_t>::max();

// The last three may be unknown.
struct Totals {
  int64_t tokens = 0;
  std::optional<int64_t> documents;
  std::optional<int64_t> targets;
  std::optional<int64_t> largest_id;
};

// The tokenizer and the end-of-document id, if they were given.
struct Vocabulary {
  std::optional<io::Tokenizer> tokenizer;
  std::optional<int32_t> eos;

  // Text is read as bytes, whatever the tokenizer.
  std::optional<io::Tokenizer> decoder_of(const io::TokenFile& file) const {
    return file.layout().is_text ? io::Tokenizer() : tokenizer;
  }
};

Files open_files(const InspectRequest& request, const Vocabulary& vocabulary) {
  const io::RawIds raw{request.dtype, vocabulary.tokenizer ? vocabulary.tokenizer->size() : 0, "--dtype "};
  Files files;
  int64_t tokens = 0;
  for (const std::string& name : request.files) {
    for (const io::fs::path& path : io::find_token_files(name)) {
      tokens += files.emplace_back(io::tokens_path(path), raw).size();
    }
  }
  if (request.from > 0 && request.from >= tokens) {
    throw InputError("--from {} is past the end: there are {}", request.from, counted(tokens, "token"));
  }
  return files;
}

// Up to `count` tokens from `first` on, a piece at a time.
void read_range(std::span<const io::TokenFile> files, int64_t first, int64_t count, const Visit& visit) {
  std::vector<int32_t> ids;
  for (const io::TokenFile& file : files) {
    for (; first < file.size() && count > 0; first += std::ssize(ids), count -= std::ssize(ids)) {
      ids.resize(std::min({kTokensPerRead, file.size() - first, count}));
      file.read(first, ids, kAnyId);
      visit(file, first, ids);
    }
    first -= file.size();
    file.close();
  }
}

void check_fits(const io::TokenFile& file, int64_t id, const Vocabulary& vocabulary) {
  const std::optional<io::Tokenizer> decoder = vocabulary.decoder_of(file);
  if (!decoder || id < decoder->size() || vocabulary.eos == id) return;
  throw InputError(
      "{} holds the id {}, but the tokenizer has only {}; name the one that made it, or give --eos if that id ends the "
      "documents",
      file.path().string(), id, counted(decoder->size(), "id"));
}

Totals count(const io::TokenFile& file, const Vocabulary& vocabulary, bool scans, ProgressBar& progress) {
  Totals counts{.tokens = file.size()};
  if (file.layout().is_indexed) counts.documents = io::DocumentIndex(file.path(), file.layout()).count();
  if (file.mask_path().empty()) counts.targets = file.size();
  if (!scans || file.size() == 0) return counts;
  const int32_t eos = vocabulary.eos.value_or(-1);
  int64_t ends = 0;
  int64_t targets = 0;
  int32_t largest = 0;
  bool is_open_ended = false;
  read_range({&file, 1}, 0, file.size(), [&](const io::TokenFile& /*file*/, int64_t first, std::span<int32_t> ids) {
    ends += std::ranges::count(ids, eos);
    is_open_ended = ids.back() != eos;
    largest = std::max(largest, std::ranges::max(ids));
    file.apply_mask(first, ids);
    targets += std::ranges::count_if(ids, [](int32_t id) { return id >= 0; });
    progress.add(std::ssize(ids) * file.layout().width);
  });
  check_fits(file, largest, vocabulary);
  if (!counts.documents && vocabulary.eos) counts.documents = ends + (is_open_ended ? 1 : 0);
  return {counts.tokens, counts.documents, targets, largest};
}

void add(const Totals& part, Totals& total) {
  const auto sum = [](std::optional<int64_t> a, std::optional<int64_t> b) {
    return a && b ? std::optional(*a + *b) : std::nullopt;
  };
  total = {total.tokens + part.tokens, sum(total.documents, part.documents), sum(total.targets, part.targets),
           std::max(total.largest_id, part.largest_id)};
}

Json as_json(const Totals& counts) {
  return {{"tokens", counts.tokens},
          {"documents", io::or_null(counts.documents)},
          {"targets", io::or_null(counts.targets)},
          {"largest_id", io::or_null(counts.largest_id)}};
}

// What the first id that is shown is decoded after.
int32_t before_first(const InspectRequest& request) {
  return request.from == 0 ? io::Tokenizer::kStart : std::numeric_limits<int32_t>::max();
}

Json sample(const Files& files, const Vocabulary& vocabulary, const InspectRequest& request) {
  const int64_t count = request.count.value_or(kShownTokens);
  if (count > kMostShownTokens) {
    throw InputError("--count {} is above the limit of {}; for more, add --decode", count, kMostShownTokens);
  }
  std::vector<int32_t> shown;
  std::optional<std::string> text = "";
  read_range(files, request.from, count, [&](const io::TokenFile& file, int64_t /*first*/, std::span<int32_t> ids) {
    const std::optional<io::Tokenizer> decoder = vocabulary.decoder_of(file);
    if (!decoder) text.reset();
    if (text) *text += decoder->decode_after(shown.empty() ? before_first(request) : shown.back(), ids);
    shown.insert(shown.end(), ids.begin(), ids.end());
  });
  return {{"from", request.from}, {"ids", shown}, {"text", text ? Json(*text) : Json()}};
}

// A token may end within a character.
std::string dumped(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string summary_text(const Json& summary) {
  constexpr const char* kRow = "{:>17} {:>13} {:>17} {:>10}  {:<6}  {}\n";
  const auto row = [&](const Json& counts, const std::string& type, const std::string& name) {
    const auto cell = [&](const char* key) { return counts[key].is_null() ? "?" : with_commas(counts[key]); };
    return fmt::format(kRow, cell("tokens"), cell("documents"), cell("targets"), cell("largest_id"), type, name);
  };
  std::string text = fmt::format(kRow, "tokens", "documents", "targets", "largest id", "type", "file");
  for (const Json& file : summary["files"]) text += row(file, file["type"], file["path"]);
  if (summary["files"].size() > 1) text += row(summary, "", "in all");
  const Json& shown = summary["sample"];
  text += fmt::format("\nFrom token {}: {}\n", with_commas(shown["from"]),
                      as_list(shown["ids"].get<std::vector<int64_t>>()));
  return text + (shown["text"].is_null() ? "To decode them, add --tokenizer." : dumped(shown["text"])) + "\n";
}

Json summarize(const Files& files, const Vocabulary& vocabulary, const InspectRequest& request) {
  const Json shown = sample(files, vocabulary, request);
  int64_t bytes = 0;
  for (const io::TokenFile& file : files) bytes += file.size() * file.layout().width;
  ProgressBar progress(stderr, "read", bytes);
  Totals total{.documents = 0, .targets = 0};
  Json rows = Json::array();
  for (const io::TokenFile& file : files) {
    const Totals counts = count(file, vocabulary, !request.no_scan, progress);
    add(counts, total);
    Json row{{"path", file.path().string()}, {"type", file.layout().is_text ? "text" : file.layout().type_name()}};
    row.update(as_json(counts));
    rows.push_back(std::move(row));
  }
  Json summary = as_json(total);
  summary["files"] = std::move(rows);
  summary["sample"] = shown;
  return summary;
}

void print_decoded(const Files& files, const Vocabulary& vocabulary, const InspectRequest& request) {
  for (const io::TokenFile& file : files) {
    if (vocabulary.decoder_of(file)) continue;
    throw InputError("to decode {}, name its --tokenizer: a file, a folder, or bytes", file.path().string());
  }
  const int64_t count = request.count.value_or(std::numeric_limits<int64_t>::max());
  int32_t previous = before_first(request);
  read_range(files, request.from, count, [&](const io::TokenFile& file, int64_t /*first*/, std::span<int32_t> ids) {
    check_fits(file, std::ranges::max(ids), vocabulary);
    print(vocabulary.decoder_of(file)->decode_after(previous, ids), "to standard output");
    previous = ids.back();
  });
}

}  // namespace

void inspect_command(const InspectRequest& request) {
  const auto tokenizer = request.tokenizer.empty() ? std::nullopt : std::optional(tokenizer_named(request.tokenizer));
  const Vocabulary vocabulary{tokenizer, eos_of(request.eos, tokenizer)};
  const Files files = open_files(request, vocabulary);
  if (request.decode) return print_decoded(files, vocabulary, request);
  const Json summary = summarize(files, vocabulary, request);
  print(request.json ? dumped(summary) + "\n" : summary_text(summary), "to standard output");
}

}  // namespace cinch::tools::data
