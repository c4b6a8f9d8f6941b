#include "io/checkpoint/safetensors.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/bf16.h"
#include "core/error.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "io/file/atomic_output.h"
#include "io/file/checksum.h"
#include "io/file/json.h"

namespace cinch::io {
namespace {

constexpr int64_t kMaxHeaderBytes = 16 << 20;
constexpr int64_t kValuesPerBox = 1 << 23;

float from_f16(uint16_t bits) {
  const int exponent = bits >> 10 & 31;
  const auto fraction = static_cast<float>(bits & 1023);
  if (exponent == 31) return NAN;
  const float size = exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(fraction + 1024, exponent - 25);
  return bits >> 15 != 0 ? -size : size;
}

template <typename Value>
std::string_view bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

int64_t value_bytes(StoredAs type) { return type == StoredAs::F32 ? 4 : 2; }

std::string header_of(const std::vector<TensorShape>& tensors, StoredAs type, Metadata metadata) {
  metadata["format"] = "pt";
  std::string text = R"({"__metadata__":)" + Json(metadata).dump();
  int64_t offset = 0;
  for (const TensorShape& tensor : tensors) {
    const int64_t end = offset + value_bytes(type) * tensor.whole().size();
    const Json entry = {
        {"dtype", type == StoredAs::F32 ? "F32" : "BF16"}, {"shape", tensor.dims}, {"data_offsets", {offset, end}}};
    text += fmt::format(",{}:{}", Json(tensor.name).dump(), entry.dump());
    offset = end;
  }
  text += '}';
  text.resize(round_up(std::ssize(text), 8), ' ');
  return text;
}

}  // namespace

SafetensorsReader::SafetensorsReader(const fs::path& path) : path_(path), file_(path) {
  if (file_.bytes().starts_with("version https://git-lfs")) {
    throw InputError("{} is a Git LFS pointer, not the weights; run `git lfs pull` in its folder", path.string());
  }
  const int64_t header_bytes = file_.size() < 8 ? -1 : file_.load<int64_t>(0);
  if (header_bytes < 2 || header_bytes > kMaxHeaderBytes) {
    throw InputError("{} is not a safetensors file with a header of at most 16 MiB; `cinch export` writes one",
                     path.string());
  }
  const int64_t data_start = 8 + header_bytes;
  if (data_start > file_.size()) throw InputError("{} ends within its header; copy it again", path.string());
  try {
    const auto header = parse_json<nlohmann::json>(file_.bytes().substr(8, header_bytes));
    for (const auto& [name, fields] : header.items()) {
      if (name == "__metadata__") {
        for (const auto& [key, value] : fields.items()) {
          if (value.is_string()) metadata_[key] = value;
        }
        continue;
      }
      const Range bytes{integer_in(fields.at("data_offsets").at(0)), integer_in(fields.at("data_offsets").at(1))};
      if (bytes.begin > bytes.end || !Range{0, file_.size() - data_start}.contains(bytes)) {
        throw InputError("{} ends before its tensor {} does; copy it again", path.string(), printable(name));
      }
      entries_[name] = {fields.at("dtype"), integers_in(fields.at("shape")), bytes.shifted(data_start)};
    }
  } catch (const Json::exception& error) {
    throw InputError("{} has a damaged safetensors header: {}", path.string(), printable(error.what()));
  }
}

uint64_t SafetensorsReader::digest() const {
  constexpr int64_t kBlock = 1 << 20;
  constexpr int64_t kMostBytes = 1 << 30;
  int64_t total = 0;
  for (const auto& [name, entry] : entries_) total += entry.bytes.size();
  const int64_t stride = kBlock * std::max<int64_t>(1, ceil_div(total, kMostBytes));
  const auto hash = [](std::string_view bytes) { return checksum(std::as_bytes(std::span(bytes))); };
  std::string hashes;
  for (const auto& [name, entry] : entries_) {
    hashes += name;
    for (int64_t at = entry.bytes.begin; at < entry.bytes.end; at += stride) {
      hashes += hexadecimal(hash(file_.bytes().substr(at, std::min(kBlock, entry.bytes.end - at))));
    }
    file_.release_pages();
  }
  return hash(hashes);
}

void SafetensorsReader::expect(const TensorShape& tensor, const std::string& advice) const {
  const auto found = entries_.find(tensor.name);
  if (found == entries_.end()) throw InputError("{} has no tensor {}; {}", path_.string(), tensor.name, advice);
  const Entry& entry = found->second;
  if (entry.dims != tensor.dims) {
    throw InputError("{}: {} has shape {}, but the model's is {}; {}", path_.string(), tensor.name,
                     printable(as_list(entry.dims)), as_list(tensor.dims), advice);
  }
  if (entry.dtype != "F32" && entry.dtype != "BF16" && entry.dtype != "F16") {
    throw InputError("{}: {} is {}; save it as F32, BF16 or F16", path_.string(), tensor.name, printable(entry.dtype));
  }
  if (entry.bytes.size() != tensor.whole().size() * (entry.dtype == "F32" ? 4 : 2)) {
    throw InputError("{}: the bytes of {} do not fit its shape; the file is damaged", path_.string(), tensor.name);
  }
}

void SafetensorsReader::expect(const std::vector<TensorShape>& wanted) const {
  const std::string advice = "make the `model` settings match the file";
  std::map<std::string, Entry> unused = entries_;
  for (const TensorShape& tensor : wanted) {
    expect(tensor, advice);
    unused.erase(tensor.name);
  }
  if (!unused.empty()) {
    throw InputError("{} holds {}, which this model does not have; {}", path_.string(),
                     printable(unused.begin()->first), advice);
  }
}

void SafetensorsReader::read(const TensorShape& tensor, const Box& box, std::span<float> values) const {
  const Entry& entry = entries_.at(tensor.name);
  const auto convert = [&]<typename Stored>(Stored /*type*/, const auto& widen) {
    float* out = values.data();
    for (int64_t row = box.rows.begin; row < box.rows.end; ++row, out += box.cols.size()) {
      const char* from =
          file_.bytes().data() + entry.bytes.begin + (row * tensor.dims.back() + box.cols.begin) * sizeof(Stored);
      for (int64_t col = 0, count = box.cols.size(); col < count; ++col) {
        Stored stored{};
        std::memcpy(&stored, from + col * sizeof stored, sizeof stored);
        out[col] = widen(stored);
      }
    }
  };
  if (entry.dtype == "F32") convert(float{}, std::identity());
  if (entry.dtype == "BF16") convert(Bf16{}, [](Bf16 value) { return widen(value); });
  if (entry.dtype == "F16") convert(uint16_t{}, from_f16);
  file_.release_pages();
  if (std::ranges::count_if(values, [](float value) { return !std::isfinite(value); }) > 0) {
    throw InputError("{}: {} holds NaN or infinity; start from other weights", path_.string(), tensor.name);
  }
}

int64_t count_values(const std::vector<TensorShape>& tensors) {
  int64_t count = 0;
  for (const TensorShape& tensor : tensors) count += tensor.whole().size();
  return count;
}

std::vector<Box> row_boxes(const TensorShape& tensor) {
  const Box whole = tensor.whole();
  const int64_t rows = ceil_div(kValuesPerBox, whole.cols.size());
  std::vector<Box> boxes;
  for (int64_t row = 0; row < whole.rows.end; row += rows) {
    boxes.push_back({intersect({row, row + rows}, whole.rows), whole.cols});
  }
  return boxes;
}

void write_safetensors(const fs::path& path, const std::vector<TensorShape>& tensors, const FillBox& fill,
                       StoredAs type, Metadata metadata, std::FILE* log) {
  const std::string header = header_of(tensors, type, std::move(metadata));
  ProgressBar progress(log, "wrote", value_bytes(type) * count_values(tensors));
  AtomicFile file(path);
  file.put<int64_t>(std::ssize(header));
  file.write(header);
  std::vector<float> values;
  std::vector<Bf16> halves;
  for (const TensorShape& tensor : tensors) {
    for (const Box& box : row_boxes(tensor)) {
      values.resize(box.size());
      fill(tensor, box, values);
      progress.add(value_bytes(type) * box.size());
      if (type == StoredAs::F32) {
        file.write(bytes_of(values));
        continue;
      }
      halves.resize(values.size());
      std::ranges::transform(values, halves.begin(), [](float value) { return narrow<Bf16>(value); });
      file.write(bytes_of(halves));
    }
  }
  file.commit();
}

}  // namespace cinch::io
