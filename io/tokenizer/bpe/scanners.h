#pragma once

#include <string_view>
#include <vector>

#include "io/tokenizer/bpe/definition.h"

// The commonest patterns as plain code, which is several times as fast as PCRE2 on words this short.
namespace cinch::io::bpe {

// Appends the pieces of a text.
using Scanner = void (*)(std::string_view text, std::vector<std::string_view>& pieces);

// Null if there is none for this step.
Scanner scanner_for(const Split& split);

// In Oniguruma's syntax.
inline constexpr const char* kGpt2Pattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";
inline constexpr const char* kCl100kPattern =
    R"('(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++\z|\s*[\r\n]|)"
    R"(\s+(?!\S)|\s)";
inline constexpr const char* kLlama3Pattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|)"
    R"(\s+(?!\S)|\s+)";
inline constexpr const char* kQwenPattern =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|)"
    R"(\s+(?!\S)|\s+)";
// The Digits step of `tokenizers` asks Rust itself, which knows the numbers of Unicode 17.
inline constexpr const char* kDigitPattern = R"([\p{N}\x{11de0}-\x{11de9}\x{16ff4}-\x{16ff6}])";

}  // namespace cinch::io::bpe
