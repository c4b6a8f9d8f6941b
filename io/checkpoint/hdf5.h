#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "io/file/files.h"

namespace cinch::io {

std::string hdf5_library();

// One HDF5 file of f32 datasets, used by one process. Failures are RunErrors that name the file and the cause.
class Hdf5File {
 public:
  enum class Mode { Read, Create };

  // A dataset of another file, and where it lies in a virtual one.
  struct Source {
    std::string file;
    std::string dataset;
    Box box;
    int64_t length = 0;  // Unless zero, the dataset is a vector this long, and the box starts at `offset` in it.
    int64_t offset = 0;
  };

  Hdf5File(fs::path path, Mode mode);
  Hdf5File(const Hdf5File&) = delete;
  Hdf5File& operator=(const Hdf5File&) = delete;
  ~Hdf5File();

  const fs::path& path() const { return path_; }
  // Groups along the dataset's path are made as needed.
  void write(const std::string& dataset, const std::vector<int64_t>& dims, std::span<const float> values);
  // A vector or a matrix that only refers to its sources. What they leave out, or cannot supply, reads as NaN.
  void write_virtual(const std::string& dataset, const std::vector<int64_t>& dims, std::span<const Source> sources);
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
