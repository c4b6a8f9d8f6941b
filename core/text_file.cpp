#include "core/text_file.h"

#include <simdjson.h>
#include <utf8.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <utility>

#include "core/error.h"
#include "core/utf8.h"

namespace cinch {
namespace {

// Several times as fast as std::count.
int64_t count_line_ends(std::string_view text) {
  int64_t count = 0;
  for (size_t at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1)) ++count;
  return count;
}

void unify_line_ends(std::string& text) {
  size_t kept = text.find('\r');
  if (kept == std::string::npos) return;
  for (size_t at = kept; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
}

[[noreturn]] void refuse_byte(const TextDecoder& from, std::string_view piece, size_t at, const char* likely_encoding) {
  throw InputError(
      "{}, line {}: the byte 0x{:02x} is not UTF-8 text; unless the file is binary or an archive, convert it, as with "
      "`iconv -f {} -t UTF-8`{}",
      from.file, from.line + count_line_ends(piece.substr(0, at)), static_cast<uint8_t>(piece[at]), likely_encoding,
      from.other_way);
}

}  // namespace

std::string TextDecoder::decode(std::string bytes) {
  unify_line_ends(bytes);
  if (!std::exchange(has_started, true)) {
    refuse_utf16(bytes, file);
    if (const size_t zero = bytes.find('\0'); zero != std::string::npos) refuse_byte(*this, bytes, zero, "UTF-16");
    bytes.erase(0, bytes.size() - without_byte_order_mark(bytes).size());
  }
  if (invalid != InvalidUtf8::Keep && !simdjson::validate_utf8(bytes)) {
    if (invalid == InvalidUtf8::Refuse) refuse_byte(*this, bytes, utf8::find_invalid(bytes), "WINDOWS-1252");
    bytes = replace_invalid(bytes);
  }
  line += count_line_ends(bytes);
  return bytes;
}

std::string_view without_byte_order_mark(std::string_view bytes) {
  return bytes.substr(utf8::starts_with_bom(bytes) ? std::size(utf8::bom) : 0);
}

void refuse_utf16(std::string_view start, const std::string& file) {
  if (start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff")) refuse_byte({file}, start, 0, "UTF-16");
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(line.size() + 1, text.size()));
  return line;
}

std::string read_small_file(const std::filesystem::path& path, int64_t most_bytes, std::string_view advice) {
  const std::string name = path == "-" ? "standard input" : path.string();
  const auto close = [](std::FILE* file) { return file == stdin ? 0 : std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(path == "-" ? stdin : std::fopen(path.c_str(), "rbe"));
  std::string bytes(most_bytes + 1, '\0');
  if (file) bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  if (!file || std::ferror(file.get()) != 0) {
    throw Error(!file || errno == EISDIR ? kExitBadInput : kExitFailure,
                fmt::format("cannot read {}: {}", name, std::strerror(errno)));
  }
  if (std::ssize(bytes) > most_bytes) throw InputError("{} is over {} MiB, {}", name, most_bytes >> 20, advice);
  return bytes;
}

}  // namespace cinch
