#include "io/data/token_formats.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/case_conv.hpp>
#include <charconv>
#include <vector>

#include "core/error.h"
#include "core/text.h"
#include "core/text_file.h"

namespace cinch::io {
namespace {

constexpr size_t kSampleBytes = 1 << 16;
// The first two numbers of llm.c's header are a magic number and a version.
constexpr int32_t kLlmcGpt2 = 20240520;
constexpr int32_t kLlmcLlama3 = 20240801;

// The text of the value of `key` in a .npy header, which is a Python dictionary: from `open` up to `close`.
std::string_view npy_field(std::string_view header, std::string_view key, char open, char close, const fs::path& path) {
  const size_t at = header.find(fmt::format("'{}'", key));
  const size_t begin = at == std::string_view::npos ? at : header.find(open, at + key.size() + 2);
  const size_t end = begin == std::string_view::npos ? begin : header.find(close, begin + 1);
  if (end == std::string_view::npos) {
    throw InputError("{}: the .npy header has no readable '{}'; save it again with numpy.save", path.string(), key);
  }
  return header.substr(begin + 1, end - begin - 1);
}

std::vector<int64_t> npy_shape(std::string_view text, const fs::path& path) {
  std::vector<int64_t> dims;
  for (size_t at = 0; (at = text.find_first_not_of(", L", at)) != std::string_view::npos;) {
    const auto [end, error] = std::from_chars(text.data() + at, text.data() + text.size(), dims.emplace_back());
    if (error != std::errc() || dims.back() < 0) {
      throw InputError("{}: ({}) is not a shape; save it again with numpy.save", path.string(), printable(text));
    }
    at = end - text.data();
  }
  return dims;
}

bool reads_as_ids(const MappedFile& file, int width, int64_t vocab) {
  if (file.size() % width != 0) return false;
  const std::string_view start = file.bytes().substr(0, kSampleBytes);
  for (size_t at = 0; at < start.size(); at += width) {
    uint64_t id = 0;
    std::memcpy(&id, start.data() + at, width);
    if (id >= static_cast<uint64_t>(vocab)) return false;
  }
  return true;
}

int inferred_width(const MappedFile& file, const fs::path& path, const RawIds& raw) {
  const std::string_view start = file.bytes().substr(0, kSampleBytes);
  const auto all_within = [&](char low, char high) {
    return std::ranges::all_of(start, [=](char byte) { return low <= byte && byte <= high; });
  };
  // Text and masks pass for ids of two bytes.
  const bool may_be_bytes = all_within('\t', '~') || all_within(0, 1);
  std::vector<std::string> fitting;
  int found = 0;
  for (const int width : {1, 2, 4, 8}) {
    const bool holds_vocab = width >= 4 || raw.vocab <= int64_t{1} << 8 * width || (width == 1 && may_be_bytes);
    if (!holds_vocab || !reads_as_ids(file, width, raw.vocab)) continue;
    fitting.push_back(TokenLayout{.width = width}.type_name());
    found = width;
  }
  if (fitting.size() == 1) return found;
  refuse_wrapped(start, path);
  const std::string doubt = raw.vocab == 0    ? ""
                            : fitting.empty() ? fmt::format(", and no usual type suits model.vocab = {}", raw.vocab)
                                              : ", and its ids may be " + join(fitting, " or ");
  throw InputError("{} has no .npy header{}; name the type that it was written in, such as {}{}", path.string(), doubt,
                   raw.option, fitting.empty() ? "uint16" : fitting.back());
}

std::string extension_of(const fs::path& path) { return boost::to_lower_copy(path.extension().string()); }

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

// Under that of gzip or zstd, which `cinch data prepare` reads.
std::string inner_extension(const fs::path& path) {
  return extension_of(is_among(extension_of(path), {".gz", ".zst", ".zstd"}) ? path.stem() : path);
}

[[noreturn]] void refuse_archive(const fs::path& path, std::string_view kind) {
  if (kind == "Parquet" || kind == ".parquet") {
    throw InputError(
        "{} is a Parquet file; `cinch data prepare` reads one that is not compressed as a whole, by the name .parquet "
        "or with --format parquet",
        path.string());
  }
  throw InputError(
      "{} is a {} file; extract its content and name that, or give text, JSON Lines and Parquet to `cinch data "
      "prepare`",
      path.string(), kind);
}

bool is_npy(const MappedFile& file) { return file.bytes().starts_with("\x93NUMPY"); }

// With `is_mask`, booleans count as bytes.
TokenLayout npy_layout(const MappedFile& file, const fs::path& path, bool is_mask) {
  if (!is_npy(file)) throw InputError("{} has a damaged .npy header; copy it again", path.string());
  if (file.size() < 12) throw InputError("{} ends within its .npy header; copy it again", path.string());
  const int version = file.load<uint8_t>(6);
  if (version < 1 || version > 3) throw InputError("{}: .npy version {} is not 1, 2 or 3", path.string(), version);
  const int64_t start = version == 1 ? 10 : 12;
  const int64_t length = version == 1 ? file.load<uint16_t>(8) : file.load<uint32_t>(8);
  if (start + length > file.size()) throw InputError("{} ends within its .npy header; copy it again", path.string());
  const std::string_view header = file.bytes().substr(start, length);

  const std::string_view type = npy_field(header, "descr", '\'', '\'', path);
  const auto among = [&](size_t at, std::string_view letters) { return letters.find(type[at]) != std::string::npos; };
  if (type.size() != 3 || !among(0, "<>|=") || !among(1, is_mask ? "iub" : "iu") || !among(2, "1248")) {
    throw InputError("{} holds values of type '{}', but token ids are integers; save it with .astype('uint32')",
                     path.string(), printable(type));
  }
  TokenLayout layout{.offset = start + length,
                     .count = 1,
                     .width = type[2] - '0',
                     .is_signed = type[1] == 'i',
                     .big_endian = type[0] == '>'};

  const std::vector<int64_t> dims = npy_shape(npy_field(header, "shape", '(', ')', path), path);
  const bool by_columns = npy_field(header, "fortran_order", ':', ',', path).find("True") != std::string::npos;
  if (by_columns && std::ranges::count_if(dims, [](int64_t dim) { return dim > 1; }) > 1) {
    throw InputError("{} is stored column by column; save it with numpy.ascontiguousarray(...)", path.string());
  }
  const int64_t bytes = file.size() - layout.offset;
  bool overflows = false;
  for (const int64_t dim : dims) overflows |= __builtin_mul_overflow(layout.count, dim, &layout.count);
  if (overflows || bytes % layout.width != 0 || layout.count != bytes / layout.width) {
    throw InputError("{}: its header promises {} values of {}, but {} follow; the file is cut short or was appended to",
                     path.string(), as_list(dims), counted(layout.width, "byte"), counted(bytes, "byte"));
  }
  return layout;
}

bool is_llmc(const MappedFile& file) {
  return file.size() >= 4 && (file.load<int32_t>(0) == kLlmcGpt2 || file.load<int32_t>(0) == kLlmcLlama3);
}

// The header is 256 i32: the magic number, the version, the count of tokens, and zeros.
TokenLayout llmc_layout(const MappedFile& file, const fs::path& path) {
  constexpr int64_t kHeaderBytes = 1024;
  if (file.size() < kHeaderBytes) throw InputError("{} ends within its llm.c header; copy it again", path.string());
  const bool is_gpt2 = file.load<int32_t>(0) == kLlmcGpt2;
  if (file.load<int32_t>(4) != (is_gpt2 ? 1 : 7)) {
    throw InputError("{} is an llm.c shard of version {}; cinch reads 1 (GPT-2) and 7 (Llama 3)", path.string(),
                     file.load<int32_t>(4));
  }
  const TokenLayout layout{.offset = kHeaderBytes, .count = file.load<int32_t>(8), .width = is_gpt2 ? 2 : 4};
  if (layout.count * layout.width != file.size() - kHeaderBytes) {
    throw InputError("{}: its llm.c header promises {} of {}, but {} follow; the file is cut short or was appended to",
                     path.string(), counted(layout.count, "token"), counted(layout.width, "byte"),
                     counted(file.size() - kHeaderBytes, "byte"));
  }
  return layout;
}

// Little-endian ids and nothing else. Without a dtype, it takes the only type that both holds the vocabulary and reads
// the file's start as ids within it. If there are several, or none, it asks.
TokenLayout raw_layout(const MappedFile& file, const fs::path& path, const RawIds& raw) {
  if (file.size() == 0) throw InputError("{} is empty; copy it again, or remove it", path.string());
  if (raw.dtype.empty()) {
    const int width = inferred_width(file, path, raw);
    return {.count = file.size() / width, .width = width, .is_inferred = true};
  }
  const std::vector<std::string> types = raw_types();
  const auto index = static_cast<int>(std::ranges::find(types, raw.dtype) - types.begin());
  if (index == std::ssize(types)) {
    throw InputError("{}{} is not one of {}", raw.option, printable(raw.dtype), join(types, ", "));
  }
  const int width = 1 << index % 4;
  if (file.size() % width != 0) {
    throw InputError("{} has {}, which is no whole number of {} ids; it is cut short, or of another type",
                     path.string(), counted(file.size(), "byte"), raw.dtype);
  }
  return {.count = file.size() / width, .width = width, .is_signed = index >= 4};
}

// Every byte after any UTF-8 byte-order mark. Refuses what is compressed, binary or in UTF-16.
TokenLayout text_layout(const MappedFile& file, const fs::path& path) {
  const std::string_view start = file.bytes().substr(0, kSampleBytes);
  refuse_wrapped(start, path);
  // Only to refuse what is not text: the tokens are the bytes as they are.
  TextDecoder{path, InvalidUtf8::Keep, "; give UTF-8 text, .npy or Megatron .bin/.idx"}.decode(std::string(start));
  const int64_t mark = std::ssize(start) - std::ssize(without_byte_order_mark(start));
  return {.offset = mark, .count = file.size() - mark, .is_text = true};
}

}  // namespace

std::string TokenLayout::type_name() const { return fmt::format("{}int{}", is_signed ? "" : "u", 8 * width); }

std::vector<std::string> raw_types() {
  return {"uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"};
}

TokenLayout unindexed_layout(const MappedFile& file, const fs::path& path, const RawIds& raw) {
  const fs::path extension = path.extension();
  // What is left of a damaged header must not be read as raw ids.
  const bool had_header = extension == ".npy" && file.bytes().substr(0, 32).find("'descr'") != std::string::npos;
  if (is_npy(file) || had_header) return npy_layout(file, path, false);
  if (is_llmc(file)) return llmc_layout(file, path);
  if (extension == ".npy" || (!raw.dtype.empty() && extension != ".txt")) return raw_layout(file, path, raw);
  if (extension == ".bin") {
    throw InputError(
        "{} has no {} beside it, which says how its tokens are stored; copy both files, or for raw ids name their "
        "type, such as {}uint16",
        path.string(), path.filename().replace_extension(".idx").string(), raw.option);
  }
  return text_layout(file, path);
}

TokenLayout mask_layout(const MappedFile& file, const fs::path& path) {
  return is_npy(file) ? npy_layout(file, path, true) : TokenLayout{.count = file.size()};
}

void refuse_wrapped(std::string_view start, const fs::path& path) {
  constexpr std::array<std::array<std::string_view, 2>, 8> kArchives{{{"\x1f\x8b", "gzip"},
                                                                      {"\x28\xb5\x2f\xfd", "zstd"},
                                                                      {"\xfd\x37zXZ", "xz"},
                                                                      {"\x04\x22\x4d\x18", "LZ4"},
                                                                      {"PK\x03\x04", "zip"},
                                                                      {"PAR1\x15", "Parquet"},
                                                                      {"ARROW1", "Feather"},
                                                                      {"%PDF-", "PDF"}}};
  for (const auto& [magic, kind] : kArchives) {
    if (start.starts_with(magic)) refuse_archive(path, kind);
  }
  if (start.size() > 3 && start.starts_with("BZh") && start.substr(4).starts_with("1AY")) refuse_archive(path, "bzip2");
  refuse_utf16(start, path);
  if (start.starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the data; run `git lfs pull`", path.string());
  }
}

bool is_named_json_lines(const fs::path& path) {
  return is_among(inner_extension(path), {".jsonl", ".json", ".ndjson"});
}

bool is_named_parquet(const fs::path& path) {
  // As pandas suggests for a file whose pages are compressed.
  const bool names_codec = is_among(extension_of(path), {".gzip", ".snappy"});
  return is_among(inner_extension(names_codec ? path.stem() : path), {".parquet", ".parq", ".pq"});
}

bool is_named_text(const fs::path& path) { return inner_extension(path) == ".txt"; }

bool is_named_table(const fs::path& path) { return is_among(inner_extension(path), {".csv", ".tsv"}); }

bool starts_like_json(std::string_view text) {
  const auto takes = [&](char mark) {
    text.remove_prefix(std::min(text.size(), text.find_first_not_of(" \t\r\n")));
    const bool is_next = text.starts_with(mark);
    if (is_next) text.remove_prefix(1);
    return is_next;
  };
  takes('[');
  return takes('{') && takes('"');
}

void refuse_structured(const fs::path& path, const TokenLayout& layout) {
  const std::string extension = extension_of(path);
  if (extension == ".bin" || extension == ".npy") return;
  if (is_among(extension, {".7z",       ".arrow", ".avro", ".br",      ".bz2", ".feather", ".gz",          ".h5",
                           ".lz4",      ".mds",   ".npz",  ".parquet", ".pkl", ".pt",      ".safetensors", ".tar",
                           ".tfrecord", ".tgz",   ".xz",   ".zip",     ".zst", ".zstd"})) {
    refuse_archive(path, extension);
  }
  const MappedFile file(path);
  if (is_npy(file) || is_llmc(file)) return;
  const std::string_view start = file.bytes().substr(layout.offset, kSampleBytes);
  if (is_named_json_lines(path) || starts_like_json(start)) {
    throw InputError(
        "{} holds JSON, whose syntax would be read as text; make a token file of it with `cinch data prepare`, which "
        "takes the records' text, or with --format text their syntax too",
        path.string());
  }
  if (is_named_table(path)) {
    throw InputError(
        "{} is a table, whose other columns and quoting would be read as text; write its text as JSON Lines for `cinch "
        "data prepare`, or rename it to .txt to read it as it is",
        path.string());
  }
}

}  // namespace cinch::io
