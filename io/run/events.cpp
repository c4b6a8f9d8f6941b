#include "io/run/events.h"

#include <algorithm>
#include <boost/crc.hpp>
#include <charconv>
#include <chrono>

#include "core/error.h"
#include "io/file/glob.h"

// A file is a row of records: a length (u64), its checksum (u32), an Event in Protocol Buffers, and its checksum. The
// few fields that are needed are written here by their numbers in TensorBoard's event.proto and summary.proto.
namespace cinch::io {
namespace {

constexpr std::string_view kPrefix = "events.out.tfevents.";
constexpr std::string_view kSuffix = ".cinch";
constexpr int64_t kLengthBytes = 12;
constexpr int64_t kChecksumBytes = 4;

enum Wire { kVarint = 0, kFixed64 = 1, kBytes = 2, kFixed32 = 5 };
enum EventField { kWallTime = 1, kStep = 2, kFileVersion = 3, kSummary = 5, kSessionLog = 7 };

template <typename Value>
std::string bytes_of(Value value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

std::string key(int number, Wire wire) { return varint(number << 3 | wire); }

std::string field(int number, const std::string& bytes) { return key(number, kBytes) + varint(bytes.size()) + bytes; }

// CRC-32C, rotated and offset as TensorFlow stores it.
uint32_t masked_crc(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, 0xffffffff, 0xffffffff, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr(static_cast<uint32_t>(crc.checksum()), 15) + 0xa282ead8;
}

double now() { return std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count(); }

std::string record(int64_t step, const std::string& content) {
  const std::string event = key(kWallTime, kFixed64) + bytes_of(now()) + key(kStep, kVarint) + varint(step) + content;
  const std::string length = bytes_of<uint64_t>(event.size());
  return length + bytes_of(masked_crc(length)) + event + bytes_of(masked_crc(event));
}

// The step of an event that record() wrote, and whether it is a summary.
std::pair<int64_t, bool> step_of(std::string_view event) {
  uint64_t step = 0;
  size_t at = 2 + sizeof(double);
  for (int shift = 0; at < event.size() && shift < 63; shift += 7) {
    const auto byte = static_cast<uint8_t>(event[at++]);
    step |= uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) break;
  }
  return {step, at < event.size() && event.substr(at).starts_with(key(kSummary, kBytes))};
}

// Cuts a file after its last whole summary up to `step`, and returns that summary's step. A file with none is removed.
int64_t cut_after(const fs::path& path, int64_t step) {
  int64_t kept_bytes = 0;
  int64_t kept_step = 0;
  const MappedFile file(path);
  for (int64_t at = 0; at + kLengthBytes + kChecksumBytes <= file.size();) {
    const auto length = file.load<int64_t>(at);
    if (length < 0 || length > file.size() - at - kLengthBytes - kChecksumBytes) break;
    const std::string_view event = file.bytes().substr(at + kLengthBytes, length);
    at += kLengthBytes + length + kChecksumBytes;
    const auto [own_step, is_summary] = step_of(event);
    if (file.load<uint32_t>(at - kChecksumBytes) != masked_crc(event) || own_step > step) break;
    if (is_summary) std::tie(kept_bytes, kept_step) = std::pair(at, own_step);
  }
  std::error_code error;
  if (kept_bytes == 0) fs::remove(path, error);
  if (kept_bytes > 0 && kept_bytes < file.size()) fs::resize_file(path, kept_bytes, error);
  if (error) throw RunError("cannot truncate {}: {}", path.string(), error.message());
  return kept_step;
}

// Readers take the files in the order of their names, so the time in them never stands still or goes back.
fs::path next_name(const fs::path& folder, const std::vector<fs::path>& earlier) {
  auto time = static_cast<int64_t>(now());
  for (const fs::path& path : earlier) {
    const std::string name = path.filename();
    int64_t before = 0;
    std::from_chars(name.data() + kPrefix.size(), name.data() + std::min(name.size(), kPrefix.size() + 10), before);
    time = std::max(time, before + 1);
  }
  return folder / fmt::format("{}{:010}{}", kPrefix, time, kSuffix);
}

}  // namespace

std::vector<fs::path> event_files(const fs::path& folder) {
  return glob(folder / fmt::format("{}*{}", kPrefix, kSuffix));
}

EventLog::EventLog(const fs::path& folder, int64_t step) : EventLog(folder, event_files(folder), step) {}

EventLog::EventLog(const fs::path& folder, const std::vector<fs::path>& earlier, int64_t step)
    : file_(next_name(folder, earlier)) {
  for (const fs::path& path : earlier) kept_step_ = std::max(kept_step_, cut_after(path, step));
  // A session that starts at a step voids all that a reader has seen from that step on.
  const std::string started = key(1, kVarint) + varint(1);
  file_.write(record(0, field(kFileVersion, "brain.Event:2")) + record(kept_step_ + 1, field(kSessionLog, started)));
}

void EventLog::append(int64_t step, std::span<const Scalar> scalars) {
  std::string summary;
  for (const auto& [tag, value] : scalars) summary += field(1, field(1, tag) + key(2, kFixed32) + bytes_of(value));
  file_.write(record(step, field(kSummary, summary)));
}

}  // namespace cinch::io
