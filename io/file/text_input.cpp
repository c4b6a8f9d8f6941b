#include "io/file/text_input.h"

#include <utility>

#include "core/error.h"
#include "core/utf8.h"
#include "io/data/token_formats.h"

namespace cinch::io::corpus {
namespace {

constexpr size_t kBlockBytes = 1 << 16;

int64_t line_ends(std::string_view text) {
  int64_t count = 0;
  for (size_t at = text.find('\n'); at != std::string_view::npos; at = text.find('\n', at + 1)) ++count;
  return count;
}

// CRLF and a bare CR become LF.
void unify_line_ends(std::string& text) {
  size_t kept = text.find('\r');
  if (kept == std::string::npos) return;
  for (size_t at = kept; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at] == '\r' ? '\n' : text[at];
  }
  text.resize(kept);
}

}  // namespace

TextInput::TextInput(const fs::path& path, bool repairs, Progress progress)
    : path_(path), repairs_(repairs), source_(path, std::move(progress)) {}

std::string TextInput::place() const {
  return fmt::format("{}, line {}", path_.string(), first_line_ + line_ends(std::string_view(block_).substr(0, at_)));
}

void TextInput::fail(std::string_view problem) const { throw InputError("{}: {}", place(), problem); }

void TextInput::refill() {
  first_line_ += line_ends(block_);
  at_ = 0;
  block_ = held_;
  block_.resize(kBlockBytes);
  block_.resize(held_.size() + source_.read(std::span(block_).subspan(held_.size())));
  held_.clear();
  if (block_.size() == kBlockBytes) {
    size_t last = character_start(block_, block_.size() - 1);
    if (block_.ends_with("\r\n")) --last;
    held_ = block_.substr(last);
    block_.resize(last);
  }
  if (!std::exchange(has_started_, true)) check_start();
  unify_line_ends(block_);
  check_characters();
}

void TextInput::check_start() {
  refuse_wrapped(block_, path_);
  if (block_.find('\0') != std::string::npos) {
    throw InputError("{} holds zero bytes, so it is binary, a tar archive or UTF-16; give UTF-8 text or JSON Lines",
                     path_.string());
  }
  if (block_.starts_with("\xef\xbb\xbf")) block_.erase(0, 3);
}

void TextInput::check_characters() {
  std::string repaired;
  size_t copied = 0;
  for (size_t at = 0; (at = skip_ascii(block_, at)) < block_.size();) {
    const Character character = first_character(std::string_view(block_).substr(at));
    if (character.code == kNotUtf8) {
      if (!repairs_) {
        at_ = at;
        fail(fmt::format(
            "the byte 0x{:02x} is not UTF-8; convert the file (`iconv -f WINDOWS-1252 -t UTF-8`, say), or for `cinch "
            "data prepare` pass --replace-invalid",
            static_cast<uint8_t>(block_[at])));
      }
      append_character(U'\ufffd', repaired.append(block_, copied, at - copied));
      copied = at + 1;
    }
    at += character.bytes;
  }
  if (copied > 0) block_.replace(0, copied, repaired);
}

}  // namespace cinch::io::corpus
