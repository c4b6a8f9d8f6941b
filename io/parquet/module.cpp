#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <parquet/arrow/reader.h>
#include <parquet/arrow/schema.h>

#include <set>

#include "core/error.h"
#include "core/text.h"
#include "core/utf8.h"
#include "io/file/parquet.h"
#include "io/parquet/values.h"

namespace cinch::io {
namespace {

using parquet::arrow::SchemaField;

constexpr int64_t kParquetBufferBytes = 1 << 18;
// The stored size of a column says nothing of values that are repeated through a dictionary.
constexpr int64_t kMostBatchRows = 1024;

void add_leaves(const SchemaField& field, std::set<int>& leaves) {
  if (field.is_leaf()) leaves.insert(field.column_index);
  for (const SchemaField& child : field.children) add_leaves(child, leaves);
}

// Adds the stored columns that a field's name needs, and returns whether it names any of `fields`. A struct that lacks
// the rest of the name is read whole, so that the error can list what it has.
bool add_leaves(const std::vector<SchemaField>& fields, std::string_view name, std::set<int>& leaves) {
  bool is_found = false;
  for (const SchemaField& field : fields) {
    const std::string_view rest = path_within(field.field->name(), name);
    if (rest.empty() && field.field->name() != name) continue;
    is_found = true;
    const bool is_struct = field.field->type()->id() == arrow::Type::STRUCT;
    if (rest.empty() || !is_struct || !add_leaves(field.children, rest, leaves)) add_leaves(field, leaves);
  }
  return is_found;
}

std::vector<int> leaves_to_read(const parquet::arrow::SchemaManifest& manifest, const RecordOptions& options) {
  std::set<int> leaves;
  for (const auto* names : {&options.fields, &options.as_json}) {
    for (const std::string& name : *names) add_leaves(manifest.schema_fields, name, leaves);
  }
  return {leaves.begin(), leaves.end()};
}

std::unique_ptr<parquet::arrow::FileReader> open_parquet(const std::shared_ptr<arrow::io::ReadableFile>& file) {
  // By default Arrow holds a row group's columns whole, in a pool that keeps what is freed.
  parquet::ReaderProperties pages(arrow::system_memory_pool());
  pages.enable_buffered_stream();
  pages.set_buffer_size(kParquetBufferBytes);
  pages.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties arrays(false);
  arrays.set_pre_buffer(false);
  arrays.set_arrow_extensions_enabled(true);
  parquet::arrow::FileReaderBuilder builder;
  PARQUET_THROW_NOT_OK(builder.Open(file, pages));
  PARQUET_ASSIGN_OR_THROW(auto reader, builder.memory_pool(arrow::system_memory_pool())->properties(arrays)->Build());
  return reader;
}

struct RowBatch {
  std::string file;
  int64_t first;  // From 0.
  std::shared_ptr<arrow::RecordBatch> rows;
  std::shared_ptr<const nlohmann::json> blank;  // Null for each of the file's columns.
  const RecordOptions* options;

  void operator()(const VisitRecord& visit) const {
    nlohmann::json record = *blank;
    const arrow::ArrayVector& columns = rows->columns();
    for (int64_t row = 0; row < rows->num_rows(); ++row) {
      try {
        for (int column = 0; column < rows->num_columns(); ++column) {
          const std::string& name = rows->column_name(column);
          const arrow::Array& values = *columns[column];
          record[name] = options->wants_json(name) && values.IsValid(row)
                             ? nlohmann::json(json_text_at(values, row, options->invalid))
                             : json_at(values, row, options->invalid);
        }
        visit(record, first + row + 1);
      } catch (const InputError& error) {
        throw InputError("{}, row {}: {}", file, first + row + 1, error.what());
      }
    }
  }
};

class ParquetFile {
 public:
  explicit ParquetFile(const ParquetModule::Request& request) : request_(request) {
    PARQUET_ASSIGN_OR_THROW(auto file, arrow::io::ReadableFile::Open(request.path, arrow::system_memory_pool()));
    PARQUET_ASSIGN_OR_THROW(size_, file->GetSize());
    reader_ = open_parquet(file);
    metadata_ = reader_->parquet_reader()->metadata();
    leaves_ = leaves_to_read(reader_->manifest(), request.options);
    for (const SchemaField& field : reader_->manifest().schema_fields) {
      if (blank_->emplace(replace_invalid(field.field->name()), nullptr).second) continue;
      throw InputError(R"({} has two columns named "{}"; rename one)", request.path.string(),
                       printable(field.field->name()));
    }
  }

  void read(const std::function<void(RecordBatch)>& take) {
    int64_t first = 0;
    for (int group = 0; group < metadata_->num_row_groups(); ++group) {
      const int64_t rows = metadata_->RowGroup(group)->num_rows();
      if (rows < 0 || rows > metadata_->num_rows() - first) throw parquet::ParquetException("it has too many rows");
      if (rows > 0 && request_.bytes.contains(position_of(first))) read_group(group, {first, first + rows}, take);
      first += rows;
    }
    report(request_.bytes.end);
  }

 private:
  // As if all rows took as many bytes.
  int64_t position_of(int64_t row) const {
    const double share = static_cast<double>(row) / static_cast<double>(metadata_->num_rows());
    return std::min(size_ - 1, static_cast<int64_t>(share * static_cast<double>(size_)));
  }

  void report(int64_t position) {
    position = std::min(position, request_.bytes.end);
    if (request_.on_read) request_.on_read(position - reported_);
    reported_ = position;
  }

  void read_group(int group, Range rows, const std::function<void(RecordBatch)>& take) {
    double bytes = 1;
    for (const int leaf : leaves_) {
      bytes += static_cast<double>(metadata_->RowGroup(group)->ColumnChunk(leaf)->total_uncompressed_size());
    }
    const double row_bytes = std::clamp(bytes / static_cast<double>(rows.size()), 1.0, 1e9);
    const auto fitting = static_cast<int64_t>(static_cast<double>(request_.batch_bytes) / row_bytes);
    reader_->set_batch_size(std::clamp<int64_t>(fitting, 1, kMostBatchRows));
    PARQUET_ASSIGN_OR_THROW(const auto batches, reader_->GetRecordBatchReader({group}, leaves_));
    int64_t next = rows.begin;
    for (;;) {
      PARQUET_ASSIGN_OR_THROW(const std::shared_ptr<arrow::RecordBatch> batch, batches->Next());
      if (batch == nullptr) break;
      PARQUET_THROW_NOT_OK(batch->Validate());
      if (batch->num_rows() > rows.end - next) throw parquet::ParquetException("a row group has too many rows");
      take({request_.path, "row", static_cast<int64_t>(row_bytes) * batch->num_rows(),
            RowBatch{request_.path, next, batch, blank_, &request_.options}});
      next += batch->num_rows();
      report(position_of(next));
    }
    if (next != rows.end) throw parquet::ParquetException("a row group lacks some of its rows");
  }

  const ParquetModule::Request& request_;
  int64_t size_ = 0;
  int64_t reported_ = request_.bytes.begin;
  std::unique_ptr<parquet::arrow::FileReader> reader_;
  std::shared_ptr<parquet::FileMetaData> metadata_;
  std::vector<int> leaves_;
  std::shared_ptr<nlohmann::json> blank_ = std::make_shared<nlohmann::json>(nlohmann::json::object());
};

class ArrowModule final : public ParquetModule {
 public:
  void read(const Request& request, const std::function<void(RecordBatch)>& take) const override try {
    ParquetFile(request).read(take);
  } catch (const parquet::ParquetException& error) {
    throw InputError("cannot read {} as Parquet ({}); if it is damaged, copy it again", request.path.string(),
                     printable(trim_right(replace_invalid(error.what()))));
  }
};

}  // namespace
}  // namespace cinch::io

const cinch::io::ParquetModule* cinch_parquet_module() {
  static const cinch::io::ArrowModule module;
  return &module;
}
