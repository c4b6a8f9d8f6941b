#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// BPE over bytes, or over characters as in SentencePiece, behind io::Tokenizer.
namespace cinch::io::bpe {

inline constexpr int32_t kNoId = -1;
inline constexpr size_t kMostSteps = 16;
inline constexpr const char* kSpaceMark = "\u2581";

struct Token {
  std::string bytes;
  int32_t id;
};

struct Merge {
  int32_t left;
  int32_t right;
  int32_t result;
};

// A token that is found in the text before that is split into words.
struct AddedToken {
  std::string text;
  int32_t id;
  bool normalized = false;    // Sought in the normalized text.
  bool strips_left = false;   // Takes the white space before it along.
  bool strips_right = false;  // And that after it.
  bool special = false;       // A control token, which stands for no text.
};

// One step from text to words. It applies to each piece that the step before it left.
struct Split {
  std::string pattern;     // As Oniguruma reads it.
  bool keeps_gaps = true;  // What lies between two matches is a piece too, and not dropped.
};

// All that a tokenizer's files say, whatever their format.
struct Definition {
  std::vector<Token> tokens;
  std::vector<Token> unreachable;  // Only ever decoded.
  std::vector<Merge> merges;       // An earlier one goes first.
  bool whole_words_first = false;  // A word that is a token is not merged.
  int32_t unknown = kNoId;         // For a byte that has no token; without it, the byte is dropped.
  bool fuses_unknown = false;
  std::vector<AddedToken> added;
  bool is_nfc = false;  // Whether text is normalized to NFC.
  std::vector<Split> splits;
  std::optional<size_t> space_before;   // Each piece is made to start with a space, after this many splits.
  std::vector<int32_t> prefix, suffix;  // What the post-processor puts around a text.
  std::optional<int32_t> bos, eos;
  std::string chat_templates;  // Only to be searched.

  // SentencePiece's kind. Its kSpaceMark is a plain space in all but `names`.
  std::vector<std::string> names;  // By id. Empty for byte-level BPE.
  std::vector<Token> fallback;     // Single bytes, which spell a character that has no token.
  std::vector<int32_t> controls;   // Special tokens that no text spells.
  bool prepends_space = false;     // The normalizer puts one before the text on each side of an added token.
  bool spaces_only_start = false;  // `space_before` is not for the text after an added token.

  bool is_over_characters() const { return !names.empty(); }
};

}  // namespace cinch::io::bpe
