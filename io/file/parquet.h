#pragma once

#include "io/file/decompressed_file.h"
#include "io/file/records.h"

namespace cinch::io {

// Reads Parquet files with Apache Arrow, a page at a time and only the columns that are asked for. io/parquet has it.
class ParquetModule {
 public:
  struct Request {
    fs::path path;
    // Each row group belongs to one position in the file, so ranges that divide a file also divide its rows, in order.
    Range bytes;
    const RecordOptions& options;  // Must outlive the batches.
    int64_t batch_bytes;           // Roughly.
    const OnRead& on_read;
  };

  virtual ~ParquetModule() = default;
  // Faults of the file are InputErrors.
  virtual void read(const Request& request, const std::function<void(RecordBatch)>& take) const = 0;
};

// An InputError if cinch was built without Arrow.
const ParquetModule& parquet_module();

// Refuses what is not a whole Parquet file.
void check_parquet(const fs::path& path);

}  // namespace cinch::io

extern "C" const cinch::io::ParquetModule* cinch_parquet_module();
