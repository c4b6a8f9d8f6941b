#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "io/tokenizer/bpe/definition.h"

namespace cinch::io {

// A .model file, which the SentencePiece library applies. Any thread may use it.
class SentencePiece {
 public:
  static bool is_model(std::string_view file);

  // An InputError if the file is damaged, or if cinch was built without the library.
  explicit SentencePiece(std::string_view file);

  // Its tokens, without merges or a normalizer. `folder` holds the files that add to them, or is empty.
  bpe::Definition definition(const std::filesystem::path& folder) const;
  // Appends. Only the start of a text gets the space that most models put first.
  void encode(std::string_view text, bool is_start, std::vector<int32_t>& ids) const;

 private:
  struct Processors;
  std::shared_ptr<const Processors> processors_;
};

}  // namespace cinch::io
