#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

// Text as people save it. Every reader of a user's text file goes through TextDecoder.
namespace cinch {

enum class InvalidUtf8 { Refuse, Replace, Keep };

struct TextDecoder {
  std::string file;  // As messages name it.
  InvalidUtf8 invalid = InvalidUtf8::Refuse;
  std::string other_way;  // Ends the refusal, after the advice to convert the file.
  int64_t line = 1;       // Where the next piece starts.
  bool has_started = false;

  // The whole file, or its next piece, which must not end within a character or a CRLF. Drops the byte-order mark, and
  // gives LF for CRLF and CR. UTF-16, and a zero byte in the first piece, are refused whatever `invalid` is.
  std::string decode(std::string bytes);
};

// For readers that keep a file's bytes as they are.
std::string_view without_byte_order_mark(std::string_view bytes);
void refuse_utf16(std::string_view start, const std::string& file);

// Removes the first line, and returns it without its end.
std::string_view take_line(std::string_view& text);

// A whole file or pipe; "-" is standard input. One above the limit is refused, with the `advice`.
std::string read_small_file(const std::filesystem::path& path, int64_t most_bytes, std::string_view advice);

}  // namespace cinch
