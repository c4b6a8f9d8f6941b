#pragma once

#include "io/file/decompressed_file.h"
#include "io/tokenizer/token_spec.h"
#include "tools/prepare/command.h"
#include "tools/prepare/pair_writer.h"

namespace cinch::tools::data {

struct Prepared {
  Counts train;
  Counts valid;
  int64_t empty_records = 0;
  int64_t forced_cuts = 0;
};

// Tokenizes the files, in their order, into a Megatron pair and perhaps a held-out one. The number of threads changes
// no byte of them. After an error, nothing has been added or replaced. The request's defaults must be filled in.
Prepared prepare(const PrepareRequest& request, const io::TokenSpec& tokens, const io::OnRead& on_read);

}  // namespace cinch::tools::data
