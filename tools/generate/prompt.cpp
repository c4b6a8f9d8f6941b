#include "tools/generate/prompt.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/text.h"

namespace cinch::launch {
namespace {

constexpr int64_t kMostBytes = 16 << 20;

// Through stdio, since it may be a pipe.
std::string read_all(std::FILE* file, const std::string& name) {
  std::string bytes;
  std::array<char, 1 << 16> buffer{};
  while (file != nullptr && std::feof(file) == 0 && std::ferror(file) == 0) {
    bytes.append(buffer.data(), std::fread(buffer.data(), 1, buffer.size(), file));
    if (std::ssize(bytes) > kMostBytes) {
      throw InputError("the prompt in {} is over {}; give only its end", name, as_bytes(kMostBytes));
    }
  }
  if (file == nullptr || std::ferror(file) != 0) {
    throw InputError("cannot read the prompt from {}: {}", name, std::strerror(errno));
  }
  return bytes;
}

}  // namespace

std::string read_prompt(const std::string& file) {
  const std::string name = file == "-" ? "standard input" : printable(file);
  const auto close = [](std::FILE* open) { std::fclose(open); };
  const std::unique_ptr<std::FILE, decltype(close)> opened(file == "-" ? nullptr : std::fopen(file.c_str(), "rb"));
  const std::string bytes = read_all(file == "-" ? stdin : opened.get(), name);
  if (bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff")) {
    throw InputError("the prompt in {} is UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`", name);
  }
  if (bytes.find('\0') != std::string::npos) {
    throw InputError("the prompt in {} holds zero bytes, so it is binary or UTF-16; give UTF-8 text", name);
  }
  std::string text;
  for (size_t at = bytes.starts_with("\xef\xbb\xbf") ? 3 : 0; at < bytes.size(); ++at) {
    if (bytes.compare(at, 2, "\r\n") != 0) text += bytes[at];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

}  // namespace cinch::launch
