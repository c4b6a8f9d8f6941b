#pragma once

#include "tools/prepare/output.h"

// The request's defaults must be filled in.
namespace cinch::tools::data {

// Tokenizes the files, in their order, into a Megatron pair and perhaps a held-out one, and logs its progress. Threads,
// helpers and interruptions change no byte of them. After an error nothing has been replaced, and only partial files
// have been added, from which the next attempt carries on.
Prepared prepare(const PrepareRequest& request, const io::TokenSpec& tokens);

// Tokenizes some of the chunks for another process that runs prepare(), unless that has ended.
void help_prepare(const PrepareRequest& request, const io::TokenSpec& tokens, const std::function<bool()>& has_ended);

}  // namespace cinch::tools::data
