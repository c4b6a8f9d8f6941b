#pragma once

#include "io/file/records.h"
#include "tools/prepare/batcher.h"
#include "tools/prepare/command.h"

// From records with `messages` to documents.
namespace cinch::tools::data {

// By its flags and its first record. The request's files are found, but its field has no default yet.
bool holds_chats(const PrepareRequest& request);

// With their ids, and no text. The records were read with fields_to_read().
TextBatch tokenized_chats(const io::RecordBatch& records, Format format, const PrepareRequest& request);

}  // namespace cinch::tools::data
