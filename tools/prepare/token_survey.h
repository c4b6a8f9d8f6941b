#pragma once

#include <cstdio>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "io/data/token_formats.h"
#include "io/tokenizer/tokenizer.h"

// What `cinch data inspect` finds in token files, which count as one run of tokens.
namespace cinch::tools {

struct SurveyRequest {
  std::vector<io::fs::path> files;
  io::RawIds raw;
  std::optional<io::Tokenizer> tokenizer;
  std::optional<int32_t> eos;  // Counts the documents of files that have no index.
  bool scans = true;           // Reads every token, and not just the headers.
  int64_t first = 0;           // Of the tokens to show or decode.
  std::optional<int64_t> count;
};

// As a table, or as one JSON value.
std::string survey_tokens(const SurveyRequest& request, bool as_json, std::FILE* log);

// Hands over the text a piece at a time.
void decode_tokens(const SurveyRequest& request, const std::function<void(std::string_view)>& write);

}  // namespace cinch::tools
