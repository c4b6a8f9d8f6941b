#include <map>

#include "core/parse_number.h"
#include "core/text.h"
#include "io/tokenizer/bpe/formats.h"

namespace cinch::io::bpe {
namespace {

// As in `tokenizers`, an added token has its id in the vocabulary, or else the next one, whatever a file says.
class Declarations {
 public:
  Declarations(const Ids& ids, Definition& definition)
      : ids_(ids), definition_(definition), next_(static_cast<int32_t>(ids.size())) {
    for (size_t place = 0; place < definition.added.size(); ++place) places_[definition.added[place].text] = place;
  }

  std::optional<int32_t> id_of(const std::string& text) const {
    if (places_.contains(text)) return definition_.added[places_.at(text)].id;
    return ids_.contains(text) ? std::optional(ids_.at(text)) : std::nullopt;
  }

  // The added token of this text, which is `token` if there was none.
  AddedToken& declare(AddedToken token) {
    if (places_.contains(token.text)) return definition_.added[places_.at(token.text)];
    token.id = ids_.contains(token.text) ? ids_.at(token.text) : next_++;
    places_[token.text] = definition_.added.size();
    add_token(definition_, std::move(token));
    return definition_.added.back();
  }

 private:
  const Ids& ids_;
  Definition& definition_;
  int32_t next_;
  std::unordered_map<std::string, size_t> places_;
};

// A text, or an object with its flags. The text is empty for anything else.
AddedToken token_in(const Tree& value) {
  return value.is_string() ? AddedToken{value.get<std::string>(), kNoId} : added_token_of(value, kNoId);
}

void declare_listed(const Tree& config, const fs::path& folder, Declarations& tokens) {
  std::multimap<int64_t, AddedToken> by_id;
  const Tree& decoder = member(config, "added_tokens_decoder");
  for (const auto& entry : decoder.items()) {
    by_id.emplace(parse_number<int64_t>(entry.key()).value_or(0), token_in(entry.value()));
  }
  // The older form, which says nothing of a token that is there already.
  const Tree older = decoder.is_null() ? read_side_file(folder / "added_tokens.json") : Tree::object();
  for (const auto& entry : older.items()) {
    by_id.emplace(checked_id(entry.value(), INT32_MAX, entry.key()), AddedToken{entry.key(), kNoId, true});
  }
  for (auto& [place, token] : by_id) {
    if (token.text.empty()) continue;
    AddedToken& added = tokens.declare(token);
    token.id = added.id;
    if (!decoder.is_null()) added = token;
  }
}

// The config's entry, or else the map's.
AddedToken named(const Tree& config, const Tree& map, const char* key) {
  const AddedToken token = token_in(member(config, key));
  return token.text.empty() ? token_in(member(map, key)) : token;
}

void declare_special(const Tree& config, const Tree& map, Declarations& tokens) {
  const auto declare = [&](const AddedToken& token) {
    if (!token.text.empty()) tokens.declare(token).special = true;
  };
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    declare(named(config, map, key));
  }
  for (const Tree* file : {&config, &map}) {
    for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
      for (const Tree& value : member(*file, key)) declare(token_in(value));
    }
  }
}

}  // namespace

AddedToken added_token_of(const Tree& entry, int32_t id) {
  AddedToken token{text_of(entry, "content"),    id,
                   flag_of(entry, "normalized"), flag_of(entry, "lstrip"),
                   flag_of(entry, "rstrip"),     flag_of(entry, "special")};
  if (!token.text.empty() && flag_of(entry, "single_word")) {
    refuse(fmt::format("single_word, on the added token {},", printable(token.text)));
  }
  return token;
}

void read_side_files(const fs::path& folder, const Ids& ids, Definition& definition) {
  const Tree config = read_side_file(folder / "tokenizer_config.json");
  const Tree map = read_side_file(folder / "special_tokens_map.json");
  Declarations tokens(ids, definition);
  // An export of bytes sets this, as it names ordinary tokens for its end and padding.
  const bool finds_special = !flag_of(config, "split_special_tokens");
  if (finds_special) declare_listed(config, folder, tokens);
  const std::string eos = named(config, map, "eos_token").text;
  if (!eos.empty() && !tokens.id_of(eos)) {
    throw InputError("{} beside it has the eos_token \"{}\", which is not one of its tokens",
                     config.contains("eos_token") ? "tokenizer_config.json" : "special_tokens_map.json",
                     printable(eos));
  }
  if (finds_special) declare_special(config, map, tokens);
  if (!eos.empty()) definition.eos = tokens.id_of(eos);
  const std::string bos = named(config, map, "bos_token").text;
  if (definition.prefix.empty() && flag_of(config, "add_bos_token") && !bos.empty()) definition.bos = tokens.id_of(bos);
  if (const Tree& templates = member(config, "chat_template"); !templates.is_null()) {
    definition.chat_templates = templates.dump();
  }
  if (is_present(folder / "chat_template.jinja")) {
    definition.chat_templates = MappedFile(folder / "chat_template.jinja").bytes();
  }
}

}  // namespace cinch::io::bpe
