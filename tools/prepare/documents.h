#pragma once

#include "io/file/text_input.h"
#include "tools/prepare/batcher.h"
#include "tools/prepare/command.h"

// From a corpus's text to its documents.
namespace cinch::tools::data {

// The whole file. It never holds a whole line, so a line may have any length.
void add_plain_text(const io::fs::path& path, io::TextInput& input, const PrepareRequest& request, Batcher& documents);

// Some of a file's JSON Lines.
void add_records(io::Lines lines, const PrepareRequest& request, Batcher& documents);

}  // namespace cinch::tools::data
