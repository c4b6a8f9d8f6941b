#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "io/files.h"

namespace cinch::io {

std::string hdf5_library();

// One HDF5 file of f32 datasets, used by one process. Failures are RunErrors that name the file and the cause.
class Hdf5File {
 public:
  enum class Mode { Read, Create };

  Hdf5File(fs::path path, Mode mode);
  Hdf5File(const Hdf5File&) = delete;
  Hdf5File& operator=(const Hdf5File&) = delete;
  ~Hdf5File();

  const fs::path& path() const { return path_; }
  // Groups along the dataset's path are made as needed.
  void write(const std::string& dataset, const std::vector<int64_t>& dims, std::span<const float> values);
  // The dataset must hold exactly as many values.
  void read(const std::string& dataset, std::span<float> values) const;
  // Closes a written file, and returns once it is on the disk.
  void finish();

 private:
  int64_t check(int64_t result) const;

  fs::path path_;
  Mode mode_;
  int64_t file_ = -1;
};

}  // namespace cinch::io
