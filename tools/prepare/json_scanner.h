#pragma once

#include <functional>

#include "io/file/text_input.h"

namespace cinch::io::corpus {

// Reads the JSON on one line as it streams past. The libraries for JSON hold each string whole, and a document may be
// larger than memory. Each fault is an InputError that names the line.
class JsonScanner {
 public:
  static constexpr int kEnd = -1;
  using Sink = std::function<void(std::string_view)>;

  explicit JsonScanner(TextInput& input) : input_(input) {}

  // The next byte that is not a space, which stays unread, or kEnd. A line's end is not a space.
  int next();
  // Calls `read_value` with each key of an object, cut short if it is very long.
  void read_object(const Sink& read_value);
  // Hands over a string's content in pieces of whole characters.
  void read_string(const Sink& sink);
  void skip_value();

  [[noreturn]] void fail(std::string_view expected);

 private:
  int peek();
  bool take(char letter);
  void expect(char letter);
  void read_items(char open, char close, const std::function<void()>& read_item);
  char32_t read_escape();
  char32_t stray_surrogate(char32_t code) const;
  void skip_word();

  TextInput& input_;
  int depth_ = 0;
  std::string piece_;
};

}  // namespace cinch::io::corpus
