#pragma once

#include <string>
#include <string_view>

namespace cinch::tools {

// Turns a model's bytes, as they come, into valid UTF-8. A byte that is part of no character becomes U+FFFD.
class WholeText {
 public:
  // For a terminal, control characters other than tab and newline are written as \xNN.
  explicit WholeText(bool for_terminal) : for_terminal_(for_terminal) {}

  // It holds back the start of a character until the rest comes, or the `last` bytes do.
  std::string add(std::string_view bytes, bool last = false);

 private:
  bool for_terminal_;
  std::string held_;
};

}  // namespace cinch::tools
