#include <unordered_map>

#include "io/tokenizer/bpe/formats.h"

namespace cinch::io::bpe {
namespace {

Tree byte_level() {
  return {{"type", "ByteLevel"}, {"add_prefix_space", false}, {"trim_offsets", false}, {"use_regex", false}};
}

Tree pre_tokenizer(const Definition& definition) {
  Tree steps = Tree::array();
  for (const Split& split : definition.splits) {
    steps.push_back({{"type", "Split"},
                     {"pattern", {{"Regex", split.pattern}}},
                     {"behavior", split.keeps_gaps ? "Isolated" : "Removed"},
                     {"invert", !split.keeps_gaps}});
  }
  steps.push_back(byte_level());
  return {{"type", "Sequence"}, {"pretokenizers", steps}};
}

Tree model(const Definition& definition) {
  std::unordered_map<int32_t, std::string> texts;
  Tree vocabulary = Tree::object();
  for (const Token& token : definition.tokens) vocabulary[texts[token.id] = to_byte_level(token.bytes)] = token.id;
  // Only here does `tokenizers` take an added token's id as written, gaps and all.
  for (const AddedToken& token : definition.added) vocabulary[token.text] = token.id;
  Tree merges = Tree::array();
  for (const Merge& merge : definition.merges) merges.push_back(texts.at(merge.left) + " " + texts.at(merge.right));
  return {{"type", "BPE"},
          {"ignore_merges", definition.whole_words_first},
          {"vocab", std::move(vocabulary)},
          {"merges", std::move(merges)}};
}

}  // namespace

Tree start_processor(const std::string& token, int32_t id) {
  const auto piece = [](const char* kind, const std::string& name, int type) {
    return Tree{{kind, {{"id", name}, {"type_id", type}}}};
  };
  const Tree single = Tree::array({piece("SpecialToken", token, 0), piece("Sequence", "A", 0)});
  const Tree pair = Tree::array({single[0], single[1], piece("SpecialToken", token, 1), piece("Sequence", "B", 1)});
  const Tree entry{{"id", token}, {"ids", Tree::array({id})}, {"tokens", Tree::array({token})}};
  return {{"type", "TemplateProcessing"}, {"single", single}, {"pair", pair}, {"special_tokens", {{token, entry}}}};
}

std::string tokenizer_json(const Definition& definition) {
  Tree added = Tree::array();
  Tree post_processor;
  for (const AddedToken& token : definition.added) {
    if (token.id == definition.bos) post_processor = start_processor(token.text, token.id);
    added.push_back({{"id", token.id},
                     {"content", token.text},
                     {"single_word", false},
                     {"lstrip", token.strips_left},
                     {"rstrip", token.strips_right},
                     {"normalized", token.normalized},
                     {"special", true}});
  }
  const Tree tree{{"version", "1.0"},
                  {"added_tokens", added},
                  {"normalizer", nullptr},
                  {"pre_tokenizer", pre_tokenizer(definition)},
                  {"post_processor", post_processor},
                  {"decoder", byte_level()},
                  {"model", model(definition)}};
  return tree.dump() + "\n";
}

std::string tokenizer_config_json(const Definition& definition) {
  // This class takes tokenizer.json as it stands, where a model's own class would rebuild parts of it.
  Tree config{{"tokenizer_class", "PreTrainedTokenizerFast"},
              {"clean_up_tokenization_spaces", false},
              {"model_input_names", Tree::array({"input_ids", "attention_mask"})}};
  // SentencePiece finds none of its control tokens in a text.
  if (definition.is_over_characters() && definition.added.empty()) config["split_special_tokens"] = true;
  if (definition.eos && *definition.eos < std::ssize(definition.names)) {
    config["eos_token"] = definition.names[*definition.eos];
  }
  for (const AddedToken& token : definition.added) {
    if (token.id == definition.eos) config["eos_token"] = token.text;
    if (token.id == definition.bos) config["bos_token"] = token.text;
  }
  return config.dump(2, ' ', false, Tree::error_handler_t::replace) + "\n";
}

}  // namespace cinch::io::bpe
