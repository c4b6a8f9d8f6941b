#include <algorithm>
#include <array>
#include <iterator>

#include "core/text.h"
#include "io/tokenizer/bpe/formats.h"
#include "io/tokenizer/bpe/pattern.h"
#include "io/tokenizer/bpe/scanners.h"

namespace cinch::io::bpe {
namespace {

void check_model(const Tree& model) {
  if (!model.is_object())
    throw InputError("it has no \"model\" section, so it is not a tokenizer.json; name that file");
  // Old files leave out the type.
  std::string type = text_of(model, "type");
  if (type.empty() && member(model, "vocab").is_array()) type = "Unigram";
  if (type.empty() && model.contains("max_input_chars_per_word")) type = "WordPiece";
  if (type.empty()) type = model.contains("merges") ? "BPE" : "WordLevel";
  if (type != "BPE") refuse(fmt::format("a {} model", printable(type)));
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!text_of(model, key).empty()) refuse(fmt::format("BPE with {}", key));
  }
  const Tree& dropout = member(model, "dropout");
  if (!dropout.is_null() && dropout != 0) refuse("BPE with dropout");
}

// A step, or all those of a Sequence.
std::vector<const Tree*> steps_of(const Tree& step, const char* key) {
  if (step.is_null()) return {};
  if (text_of(step, "type") != "Sequence") return {&step};
  std::vector<const Tree*> steps;
  for (const Tree& part : member(step, key)) std::ranges::copy(steps_of(part, key), std::back_inserter(steps));
  if (steps.size() > kMostSteps) throw InputError("it has more than the limit of {} {}", kMostSteps, key);
  return steps;
}

// Returns whether it marks spaces.
bool read_normalizer(const Tree& normalizer, Definition& definition) {
  bool marks_spaces = false;
  for (const Tree* step : steps_of(normalizer, "normalizers")) {
    const std::string type = text_of(*step, "type");
    if (type == "NFC") {
      definition.is_nfc = true;
    } else if (type == "Prepend" && member(*step, "prepend") == kSpaceMark && !definition.prepends_space) {
      definition.prepends_space = true;
    } else if (type == "Replace" && member(member(*step, "pattern"), "String") == " " &&
               member(*step, "content") == kSpaceMark) {
      marks_spaces = true;
    } else {
      refuse(fmt::format("the normalizer {}", printable(type)));
    }
  }
  return marks_spaces;
}

Split read_split(const Tree& step) {
  const std::string behavior = text_of(step, "behavior");
  const bool keeps_only_matches = behavior == "Removed" && flag_of(step, "invert");
  if (behavior != "Isolated" && !keeps_only_matches) {
    refuse(fmt::format("the pre-tokenizer Split with the behavior {}", printable(behavior)));
  }
  const Tree& pattern = member(step, "pattern");
  const std::string source =
      pattern.contains("String") ? escaped(text_of(pattern, "String")) : text_of(pattern, "Regex");
  if (source.empty()) throw InputError("its pre-tokenizer Split has no pattern");
  return {source, !keeps_only_matches};
}

void read_metaspace(const Tree& step, Definition& definition) {
  if (member(step, "replacement") != kSpaceMark) refuse("the pre-tokenizer Metaspace with another mark than U+2581");
  const std::string scheme = text_of(step, "prepend_scheme");
  if (scheme != "never" && member(step, "add_prefix_space") != false) definition.space_before = 0;
  definition.spaces_only_start = scheme == "first";
  if (member(step, "split") != false) definition.splits.push_back({" [^ ]*|[^ ]+"});
}

// Returns whether words are spelt in bytes, and not in characters with their spaces marked.
bool read_pre_tokenizer(const Tree& pre_tokenizer, bool marks_spaces, Definition& definition) {
  const std::vector<const Tree*> steps = steps_of(pre_tokenizer, "pretokenizers");
  if (steps.size() == 1 && text_of(*steps[0], "type") == "Metaspace") {
    read_metaspace(*steps[0], definition);
    return false;
  }
  if (steps.empty() && marks_spaces) return false;
  bool is_byte_level = false;
  for (const Tree* step : steps) {
    const std::string type = text_of(*step, "type");
    if (is_byte_level) refuse(fmt::format("the pre-tokenizer {} after ByteLevel", printable(type)));
    if (marks_spaces || definition.prepends_space) {
      refuse(fmt::format("the pre-tokenizer {} after SentencePiece's normalizers", printable(type)));
    }
    if (type == "Split") {
      definition.splits.push_back(read_split(*step));
    } else if (type == "Digits") {
      definition.splits.push_back({std::string(kDigitPattern) + (flag_of(*step, "individual_digits") ? "" : "+")});
    } else if (type == "ByteLevel") {
      is_byte_level = true;
      if (flag_of(*step, "add_prefix_space")) definition.space_before = definition.splits.size();
      if (!step->contains("use_regex") || flag_of(*step, "use_regex")) definition.splits.push_back({kGpt2Pattern});
    } else {
      refuse(fmt::format("the pre-tokenizer {}{}", printable(type), type == "Metaspace" ? " among others" : ""));
    }
  }
  if (!is_byte_level) refuse("BPE without the pre-tokenizer ByteLevel or Metaspace");
  return true;
}

bool names_byte(std::string_view name) {
  const auto is_digit = [](char letter) {
    return (letter >= '0' && letter <= '9') || (letter >= 'A' && letter <= 'F');
  };
  return name.size() == 6 && name.starts_with("<0x") && is_digit(name[3]) && is_digit(name[4]) && name[5] == '>';
}

Ids read_vocabulary(const Tree& model, bool is_byte_level, Definition& definition) {
  const Tree& vocabulary = member(model, "vocab");
  if (!vocabulary.is_object() || vocabulary.empty()) throw InputError("model.vocab must map tokens to ids");
  const bool falls_back = flag_of(model, "byte_fallback");
  if (falls_back && is_byte_level) refuse("byte_fallback together with ByteLevel");
  Ids ids(vocabulary.size());
  for (const auto& [text, value] : vocabulary.get_ref<const Tree::object_t&>()) {
    const int32_t id = ids[text] = checked_id(value, vocabulary.size(), text);
    if (is_byte_level) {
      const std::optional<std::string> bytes = from_byte_level(text);
      (bytes ? definition.tokens : definition.unreachable).push_back({bytes.value_or(text), id});
    } else {
      add_piece(definition, text, id, falls_back && names_byte(text));
    }
  }
  return ids;
}

// SentencePiece merges a text as one word. If no token reaches across the end of a word, words merged apart give the
// same ids, and those can be cached.
void split_where_exact(Definition& definition) {
  const auto spans_words = [](const Token& token) {
    return token.bytes.find(' ', token.bytes.find_first_not_of(' ')) != std::string::npos;
  };
  if (!definition.splits.empty() || definition.whole_words_first) return;
  if (std::ranges::none_of(definition.tokens, spans_words)) definition.splits.push_back({" +[^ ]*|[^ ]+"});
}

// Either "a b" or ["a", "b"].
std::array<std::string_view, 2> parts_of(const Tree& merge) {
  if (merge.is_array() && merge.size() == 2 && merge[0].is_string() && merge[1].is_string()) {
    return {merge[0].get_ref<const std::string&>(), merge[1].get_ref<const std::string&>()};
  }
  const std::string_view text = merge.is_string() ? merge.get_ref<const std::string&>() : std::string_view();
  const size_t space = text.find(' ');
  if (space == std::string_view::npos) throw InputError("the merge {} is not two tokens", printable(merge.dump()));
  return {text.substr(0, space), text.substr(space + 1)};
}

void read_merges(const Tree& model, const Ids& ids, Definition& definition) {
  const auto id_of = [&](std::string_view token, const char* user) {
    const auto found = ids.find(token);
    if (found == ids.end()) throw InputError("{} needs \"{}\", which is not in model.vocab", user, printable(token));
    return found->second;
  };
  const Tree& merges = member(model, "merges");
  if (!merges.is_array()) throw InputError("model.merges must be a list");
  definition.merges.reserve(merges.size());
  for (const Tree& merge : merges) {
    const auto [left, right] = parts_of(merge);
    if (merge.is_string() && left == "#version:") continue;
    definition.merges.push_back(
        {id_of(left, "a merge"), id_of(right, "a merge"), id_of(std::string(left).append(right), "a merge")});
  }
  definition.whole_words_first = flag_of(model, "ignore_merges");
  definition.fuses_unknown = flag_of(model, "fuse_unk");
  const auto is_byte = [](const Token& token) { return token.bytes.size() == 1; };
  const bool lacks_bytes = std::ranges::count_if(definition.tokens, is_byte) < 256 && definition.fallback.size() < 256;
  const std::string unknown = text_of(model, "unk_token");
  if (lacks_bytes && !unknown.empty()) definition.unknown = id_of(unknown, "unk_token");
}

// As in `tokenizers`, the ids written beside them do not count: each has its id in the vocabulary, or the next one.
void read_added_tokens(const Tree& list, Ids& ids, Definition& definition) {
  if (!list.is_null() && !list.is_array()) throw InputError("added_tokens must be a list");
  for (const Tree& entry : list) {
    if (text_of(entry, "content").empty()) continue;
    const auto next = static_cast<int32_t>(ids.size());
    const int32_t id = ids.try_emplace(entry.at("content").get_ref<const std::string&>(), next).first->second;
    add_token(definition, added_token_of(entry, id));
  }
}

// The ids that `tokenizers` puts around a single text. Each later step wraps the earlier ones.
void read_post_processor(const Tree& post_processor, size_t count, Definition& definition) {
  for (const Tree* step : steps_of(post_processor, "processors")) {
    std::vector<int32_t> before;
    std::vector<int32_t>* side = &before;
    for (const Tree& piece : member(*step, "single")) {
      if (piece.contains("Sequence")) side = &definition.suffix;
      const std::string name = text_of(member(piece, "SpecialToken"), "id");
      for (const Tree& id : member(member(member(*step, "special_tokens"), name.c_str()), "ids")) {
        side->push_back(checked_id(id, count, name));
      }
      if (side->size() > kMostSteps) throw InputError("its post_processor adds over {} tokens", kMostSteps);
    }
    // RoBERTa's and BERT's steps give each as its text and its id.
    for (const auto& [key, ids] : {std::pair{"cls", &before}, std::pair{"sep", &definition.suffix}}) {
      if (const Tree& pair = member(*step, key); pair.is_array() && pair.size() == 2) {
        ids->push_back(checked_id(pair[1], count, key));
      }
    }
    definition.prefix.insert(definition.prefix.begin(), before.begin(), before.end());
  }
  if (definition.prefix.size() == 1) definition.bos = definition.prefix.front();
}

}  // namespace

Definition read_tokenizer_json(std::string_view text, const fs::path& path) {
  const Tree tree = parse_object(text);
  const Tree& model = member(tree, "model");
  check_model(model);
  Definition definition;
  const bool marks_spaces = read_normalizer(member(tree, "normalizer"), definition);
  const bool is_byte_level = read_pre_tokenizer(member(tree, "pre_tokenizer"), marks_spaces, definition);
  Ids ids = read_vocabulary(model, is_byte_level, definition);
  read_merges(model, ids, definition);
  if (!is_byte_level) split_where_exact(definition);
  read_added_tokens(member(tree, "added_tokens"), ids, definition);
  read_post_processor(member(tree, "post_processor"), ids.size(), definition);
  if (path.filename() == "tokenizer.json") read_side_files(path.parent_path(), ids, definition);
  find_end_of_text(definition);
  return definition;
}

}  // namespace cinch::io::bpe
