#pragma once

#include <span>
#include <string_view>

#include "io/data/dataset.h"
#include "io/tokenizer/tokenizer.h"

namespace cinch::train {

// Refuses data with an id that the tokenizer lacks, other than data.eos and data.pad. It reads all of up to 2^24
// tokens, which the streams share, and evenly spaced windows of more. `option` is how a tokenizer is named.
// Also refuses to find documents by an id that ends the turns of a chat too.
void check_tokenizer_fits(std::span<const io::TokenStream> streams, const io::DataSettings& settings,
                          const io::Tokenizer& tokenizer, std::string_view option);

// The same for a run's training and held-out data, if it names a tokenizer.
void check_tokenizer_fits(const io::Dataset& data, const io::DataSettings& settings, const io::Tokenizer& tokenizer);

}  // namespace cinch::train
