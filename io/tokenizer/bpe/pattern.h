#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/tokenizer/bpe/scanners.h"

struct pcre2_real_code_8;

namespace cinch::io::bpe {

// Carries out a Split. Its regular expression must keep to the syntax that Oniguruma (`tokenizers`), Rust (`tiktoken`)
// and PCRE2 read alike; any other is an InputError that names it. As in Oniguruma, ^ and $ match at every line.
class Pattern {
 public:
  explicit Pattern(const Split& step);

  // Appends the pieces that are not empty. Any thread may call it.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const;

 private:
  struct Match {
    size_t begin;
    size_t end;
  };
  // The first match from `from` on. The text must be valid UTF-8.
  std::optional<Match> find(std::string_view text, size_t from) const;

  Scanner scanner_;
  bool keeps_gaps_;
  std::string source_;
  std::shared_ptr<pcre2_real_code_8> code_;
  bool is_jitted_ = false;
};

// A pattern of `tiktoken`'s as Oniguruma would have it written.
std::string from_rust_syntax(std::string_view pattern);

// The pattern that matches this very text.
std::string escaped(std::string_view text);

}  // namespace cinch::io::bpe
