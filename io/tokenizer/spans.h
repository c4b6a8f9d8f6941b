#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "core/box.h"
#include "io/tokenizer/tokenizer.h"

namespace cinch::io {

// Given a text's ids and spans of its bytes, in order: the tokens that overlap each. They are in order and apart too,
// and a span that has no token of its own is left out.
std::vector<Range> token_spans(const Tokenizer& tokenizer, std::string_view text, std::span<const int32_t> ids,
                               std::span<const Range> bytes);

}  // namespace cinch::io
