#pragma once

#include <string>
#include <string_view>

// Unicode as `tokenizers` and `tiktoken` have it, whichever versions this machine's libraries hold.
namespace cinch::io::bpe {

// The first letter of the general category in Unicode 16.
char major_category(char32_t code);

// These return the text itself if it needs no change, and otherwise a view of `copy`.

// NFC by the tables of Unicode 9, which `tokenizers` uses. Bytes that are not UTF-8 stay as they are.
std::string_view to_nfc(std::string_view text, std::string& copy);

// What a pattern is run on in place of the text: valid UTF-8, with each character at the same offset. One that PCRE2
// may not class as Unicode 16 does is replaced by one that it does, and an invalid byte by a control character.
std::string_view with_stand_ins(std::string_view text, std::string& copy);

}  // namespace cinch::io::bpe
