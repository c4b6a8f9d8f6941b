#include "io/file/text_input.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/utf8.h"
#include "io/data/token_formats.h"

namespace cinch::io {
namespace {

constexpr size_t kBlockBytes = 1 << 16;
constexpr size_t kMostLineBytes = 1 << 30;

}  // namespace

TextInput::TextInput(TextDecoder decoder, OnRead on_read, Range bytes)
    : file_(decoder.file, std::move(on_read), bytes), decoder_(std::move(decoder)) {
  decoder_.has_started = bytes.begin > 0;
}

std::string TextInput::next_block() {
  std::string block = std::exchange(held_, {});
  const size_t held = block.size();
  block.resize(kBlockBytes);
  block.resize(held + file_.read(std::span(block).subspan(held)));
  if (block.size() == kBlockBytes) {
    const size_t last = character_start(block, block.size() - 1) - (block.ends_with("\r\n") ? 1 : 0);
    held_ = block.substr(last);
    block.resize(last);
  }
  if (!decoder_.has_started) refuse_wrapped(block, decoder_.file);
  return decoder_.decode(std::move(block));
}

std::optional<Lines> TextInput::next_lines(size_t least_bytes) {
  Lines lines{decoder_.file, decoder_.line, std::exchange(line_start_, {})};
  lines.text.reserve(least_bytes + 2 * kBlockBytes);
  size_t whole = 0;  // How many of its bytes are ended lines.
  while (whole <= least_bytes) {
    const int64_t line = decoder_.line;
    const std::string block = next_block();
    if (block.empty()) return lines.text.empty() ? std::nullopt : std::optional(std::move(lines));
    if (lines.text.size() - whole + std::min(block.find('\n'), block.size()) > kMostLineBytes) {
      throw InputError("{}, line {}: the line is over the limit of 1 GiB; give each document a line of its own",
                       lines.file, line);
    }
    if (decoder_.line > line) whole = lines.text.size() + block.rfind('\n') + 1;
    lines.text += block;
  }
  line_start_ = lines.text.substr(whole);
  lines.text.resize(whole);
  return lines;
}

Range lines_starting_in(const fs::path& path, Range bytes) {
  const MappedFile file(path);
  // The first start of a line from `from` on, or else `limit`.
  const auto next_start = [&](int64_t from, int64_t limit) -> int64_t {
    const size_t found = file.bytes().substr(0, limit).find('\n', from - 1);
    return found == std::string_view::npos ? limit : static_cast<int64_t>(found) + 1;
  };
  const int64_t begin = bytes.begin == 0 ? 0 : next_start(bytes.begin, bytes.end);
  return {begin, begin >= bytes.end ? begin : next_start(bytes.end, file.size())};
}

}  // namespace cinch::io
