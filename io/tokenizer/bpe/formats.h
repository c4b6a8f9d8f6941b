#pragma once

#include <nlohmann/json.hpp>
#include <unordered_map>

#include "core/error.h"
#include "io/file/files.h"
#include "io/tokenizer/bpe/definition.h"

// The files that hold tokenizers. Each fault is an InputError, to which the caller adds the name of the main file.
namespace cinch::io::bpe {

// Hugging Face's. If the file is called tokenizer.json, the settings beside it name its special tokens.
Definition read_tokenizer_json(std::string_view text, const fs::path& path);

// A token in base 64 and its rank on each line. The pattern and special tokens are those in PATH.json, or else those
// of the published encoding that has these very tokens.
Definition read_tiktoken(std::string_view text, const fs::path& path);

// For a definition of plain bytes or from a tiktoken file.
std::string tokenizer_json(const Definition& definition);
// For any that came without one.
std::string tokenizer_config_json(const Definition& definition);

// The rest is what those readers and writers share.

// Not io::Json, which takes time quadratic in the number of an object's keys.
using Tree = nlohmann::json;

// Of a kind of tokenizer that cinch lacks.
[[noreturn]] void refuse(const std::string& feature);

// Refuses what is not a JSON object, or nests too deep.
Tree parse_object(std::string_view text);
// The same for a file beside the main one; empty if there is none.
Tree read_side_file(const fs::path& path);

// Null if it is missing, or if `node` is no object.
const Tree& member(const Tree& node, const char* key);
// False and empty if they are missing or null.
bool flag_of(const Tree& node, const char* key);
std::string text_of(const Tree& node, const char* key);

// Ids index a table, so they may leave only so many gaps among the `count` tokens that a file holds.
int32_t checked_id(const Tree& value, size_t count, std::string_view token);

void add_token(Definition& definition, AddedToken token);
// Adds a token of SentencePiece's kind. The name of a byte is <0xNN>.
void add_piece(Definition& definition, std::string_view name, int32_t id, bool is_byte);
// Whether a token has a name such as <|endoftext|>.
bool is_end_of_text(std::string_view name);
// Takes the added token of such a name to end documents, unless another does already.
void find_end_of_text(Definition& definition);

// By the texts that the tree of a tokenizer.json holds.
using Ids = std::unordered_map<std::string_view, int32_t>;

// An entry of added_tokens, or of added_tokens_decoder.
AddedToken added_token_of(const Tree& entry, int32_t id);

// Adds what the files beside a tokenizer.json declare, as `transformers` does: further tokens, which are special, and
// which start and end a text.
void read_side_files(const fs::path& folder, const Ids& ids, Definition& definition);

// A post_processor that puts this token before a text.
Tree start_processor(const std::string& token, int32_t id);

// What the added tokens that are `normalized`, and the words, are sought in. It is the text itself or a view of `copy`.
std::string_view normalize(const Definition& definition, std::string_view text, bool is_start, std::string& copy);

// tokenizer.json spells each byte as a printable character.
std::string to_byte_level(std::string_view bytes);
std::optional<std::string> from_byte_level(std::string_view text);

}  // namespace cinch::io::bpe
