#include "io/tokenizer/sentencepiece.h"

#ifdef CINCH_SENTENCEPIECE
#include <sentencepiece_processor.h>
#endif

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/tokenizer/bpe/formats.h"

namespace cinch::io {

// A protocol buffer that opens with a piece: its text, then its score.
bool SentencePiece::is_model(std::string_view file) {
  return file.size() > 4 && file[0] == '\n' && file[2] == '\n' && file.substr(0, 64).find('\x15') != std::string::npos;
}

#ifdef CINCH_SENTENCEPIECE

struct SentencePiece::Processors {
  sentencepiece::SentencePieceProcessor starting;
  sentencepiece::SentencePieceProcessor continuing;  // Puts no space first.
};

SentencePiece::SentencePiece(std::string_view file) {
  // A field that is appended overrides the first: this is normalizer_spec {add_dummy_prefix: false}.
  constexpr std::string_view kNoSpaceFirst{"\x1a\x02\x18\x00", 4};
  const auto processors = std::make_shared<Processors>();
  for (const auto& status : {processors->starting.LoadFromSerializedProto(file),
                             processors->continuing.LoadFromSerializedProto(std::string(file).append(kNoSpaceFirst))}) {
    if (status.ok()) continue;
    throw InputError("SentencePiece cannot read it ({}); copy it again", printable(status.ToString()));
  }
  processors_ = processors;
}

bpe::Definition SentencePiece::definition(const fs::path& folder) const {
  const sentencepiece::SentencePieceProcessor& model = processors_->starting;
  bpe::Definition definition;
  bpe::Ids ids;
  for (int32_t id = 0; id < model.GetPieceSize(); ++id) {
    const std::string_view name = model.IdToPiece(id);
    if (replace_invalid(name) != name) throw InputError("its piece {} is not UTF-8; copy it again", id);
    ids[name] = id;
    bpe::add_piece(definition, name, id, model.IsByte(id));
    if (model.IsControl(id)) definition.controls.push_back(id);
  }
  definition.unknown = model.unk_id();
  if (model.eos_id() >= 0) definition.eos = model.eos_id();
  if (model.EncodeAsIds("a") != processors_->continuing.EncodeAsIds("a")) definition.space_before = 0;
  if (folder.empty()) return definition;
  bpe::read_side_files(folder, ids, definition);
  // The library normalizes only what lies between these.
  for (bpe::AddedToken& token : definition.added) token.normalized = false;
  definition.spaces_only_start = bpe::member(bpe::read_side_file(folder / "tokenizer_config.json"), "legacy") == false;
  return definition;
}

void SentencePiece::encode(std::string_view text, bool is_start, std::vector<int32_t>& ids) const {
  // A model that strips a text would lose the white space with which this goes on, and the first space stands in.
  const Character first = first_character(text);
  is_start = is_start ||
             (is_white_space(first.code) && processors_->continuing.EncodeAsIds(text.substr(0, first.bytes)).empty());
  std::vector<int> found;
  const auto status = (is_start ? processors_->starting : processors_->continuing).Encode(text, &found);
  if (!status.ok())
    throw InputError("SentencePiece fails on \"{}\": {}", printable(text), printable(status.ToString()));
  ids.insert(ids.end(), found.begin(), found.end());
}

#else

SentencePiece::SentencePiece(std::string_view /*file*/) {
  throw InputError(
      "it is a SentencePiece model, and this cinch was built without that library; install libsentencepiece-dev and "
      "build again, or name the model's tokenizer.json");
}

bpe::Definition SentencePiece::definition(const fs::path& /*folder*/) const { return {}; }

void SentencePiece::encode(std::string_view /*text*/, bool /*is_start*/, std::vector<int32_t>& /*ids*/) const {}

#endif

}  // namespace cinch::io
