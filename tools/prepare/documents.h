#pragma once

#include "io/file/records.h"
#include "io/file/text_input.h"
#include "tools/prepare/batcher.h"
#include "tools/prepare/command.h"

// From a corpus's text to its documents.
namespace cinch::tools::data {

// The whole file. It never holds a whole line, so a line may have any length.
void add_plain_text(const io::fs::path& path, io::TextInput& input, const PrepareRequest& request, Batcher& documents);

io::RecordOptions fields_to_read(const PrepareRequest& request);

// Some of a file's lines or rows, with those fields.
void add_records(const io::RecordBatch& records, Format format, const PrepareRequest& request, Batcher& documents);

}  // namespace cinch::tools::data
