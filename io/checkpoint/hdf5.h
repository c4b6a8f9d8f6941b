#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/checkpoint/manifest.h"
#include "io/file/files.h"

namespace cinch::io {

std::string hdf5_library();

// One HDF5 file of f32 datasets, used by one process. Failures are RunErrors that name the file and the cause.
class Hdf5File {
 public:
  enum class Mode { Read, Create };

  Hdf5File(fs::path path, Mode mode);
  Hdf5File(Hdf5File&&) = delete;
  ~Hdf5File();

  const fs::path& path() const { return path_; }
  // Groups along the dataset's path are made as needed.
  void write(const std::string& dataset, const std::vector<int64_t>& dims, std::span<const float> values);
  // A vector or a matrix that only refers to pieces in other files. What they leave out, or cannot supply, reads as
  // NaN.
  void write_virtual(const std::string& dataset, const std::vector<int64_t>& dims,
                     std::span<const StoredBox* const> pieces);
  // On the root group.
  void write_attribute(const std::string& name, int64_t value);
  // The dataset must hold exactly as many values.
  void read(const std::string& dataset, std::span<float> values) const;
  // Closes a written file, and returns once it is on the disk.
  void finish();

 private:
  int64_t check(int64_t result, std::string_view dataset = {}) const;
  int64_t create_dataset(const std::string& name, int64_t space, int64_t properties);
  void start_writeback();

  fs::path path_;
  Mode mode_;
  int64_t file_ = -1;
  int64_t bytes_since_writeback_ = 0;
};

}  // namespace cinch::io
