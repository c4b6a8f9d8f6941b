#pragma once

#include "io/file/records.h"
#include "io/file/text_input.h"

// JSON Lines: an object on each line that is not blank. A record may have 1 GiB, and nest 128 deep.
namespace cinch::io {

// Visits up to `limit` records, and returns how many. Any thread may call it. Fields that are not read are still
// checked, and none that is named may be repeated.
int64_t parse_records(Lines lines, const RecordOptions& options, const VisitRecord& visit, int64_t limit = INT64_MAX);

// The same for a whole file, which must hold a record.
void read_records(const fs::path& path, const VisitRecord& visit, int64_t limit = INT64_MAX,
                  const RecordOptions& options = {});

}  // namespace cinch::io
