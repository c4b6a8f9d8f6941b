#include "io/file/parquet.h"

#include "core/error.h"
#include "core/module.h"
#include "io/data/token_formats.h"

namespace cinch::io {

const ParquetModule& parquet_module() {
  static const ParquetModule& module = *reinterpret_cast<decltype(cinch_parquet_module)*>(find_in_module(
      "parquet", "cinch_parquet_module", "Apache Arrow, which reads Parquet: run scripts/fetch-arrow first"))();
  return module;
}

void check_parquet(const fs::path& path) {
  std::error_code unknown;
  if (!fs::is_regular_file(path, unknown)) {
    throw InputError("{} is not a regular file, and Parquet is read from its end; save it first", path.string());
  }
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  if (bytes.starts_with("PARE")) throw InputError("{} is encrypted; write it again without that", path.string());
  if (!bytes.starts_with("PAR1")) {
    refuse_wrapped(bytes.substr(0, 64), path);
    throw InputError("{} is not a Parquet file; copy it again, or say what it is with --format", path.string());
  }
  if (!bytes.ends_with("PAR1")) throw InputError("{} is cut short; copy it again", path.string());
}

}  // namespace cinch::io
