#pragma once

#include <cstdio>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "core/parameter.h"
#include "io/file/files.h"

namespace cinch::io {

// The header's __metadata__.
using Metadata = std::map<std::string, std::string>;

// A safetensors file of f32, bf16 or f16 tensors. Every fault in it is an InputError.
class SafetensorsReader {
 public:
  struct Entry {
    std::string dtype;
    std::vector<int64_t> dims;
    Range bytes;  // Within the file.
  };

  explicit SafetensorsReader(const fs::path& path);

  const fs::path& path() const { return path_; }
  const Metadata& metadata() const { return metadata_; }
  const std::map<std::string, Entry>& entries() const { return entries_; }
  // Of the tensors' names and bytes, whatever their order. Over 1 GiB, it takes so much, spread over every tensor.
  uint64_t digest() const;

  // Refuses a file that does not hold exactly these tensors.
  void expect(const std::vector<TensorShape>& wanted) const;
  // Refuses a file that does not hold this tensor. `advice` ends the message.
  void expect(const TensorShape& tensor, const std::string& advice) const;
  // Converts a box of an expected tensor to packed f32. Refuses values that are not finite.
  void read(const TensorShape& tensor, const Box& box, std::span<float> values) const;

 private:
  fs::path path_;
  MappedFile file_;
  std::map<std::string, Entry> entries_;
  Metadata metadata_;
};

int64_t count_values(const std::vector<TensorShape>& tensors);

// A tensor's rows in order, as boxes that are small enough to hold.
std::vector<Box> row_boxes(const TensorShape& tensor);

enum class StoredAs { F32, BF16 };

// Writes tensors atomically, a few rows at a time: fill(tensor, box, values) supplies each box. Progress goes to `log`.
using FillBox = std::function<void(const TensorShape&, const Box&, std::span<float>)>;
void write_safetensors(const fs::path& path, const std::vector<TensorShape>& tensors, const FillBox& fill,
                       StoredAs type = StoredAs::F32, Metadata metadata = {}, std::FILE* log = nullptr);

}  // namespace cinch::io
