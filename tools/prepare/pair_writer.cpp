#include "tools/prepare/pair_writer.h"

#include <algorithm>
#include <limits>

#include "core/error.h"

namespace cinch::tools::data {
namespace {

// A longer document is stored as several sequences.
constexpr int64_t kLongestSequence = std::numeric_limits<int32_t>::max();
constexpr uint8_t kInt32Code = 4;
constexpr uint8_t kUint16Code = 8;

template <typename Visit>
void for_each_length(const io::MappedFile& lengths, Visit visit) {
  for (int64_t at = 0; at < lengths.size(); at += sizeof(int64_t)) {
    if (at % (1 << 20) == 0) lengths.release_pages();
    visit(lengths.load<int64_t>(at));
  }
}

int64_t bytes_of_ids(PairWriter::Layout layout, const Counts& counts) {
  return counts.tokens * (layout.is_wide ? 4 : 2);
}
int64_t bytes_of_lengths(const Counts& counts) { return counts.documents * int64_t{sizeof(int64_t)}; }

}  // namespace

PairWriter::PairWriter(const io::fs::path& prefix, Layout layout, const Counts& written)
    : prefix_(prefix),
      is_wide_(layout.is_wide),
      data_(prefix.string() + ".bin", io::Writers::First, bytes_of_ids(layout, written)),
      index_(prefix.string() + ".idx", io::Writers::First),
      lengths_(prefix.string() + ".lengths", io::Writers::First, bytes_of_lengths(written)),
      counts_(written),
      document_start_(written.tokens) {
  if (layout.has_mask) mask_.emplace(prefix.string() + ".mask", io::Writers::First, written.tokens);
}

std::vector<PartialFile> PairWriter::partial_files(const io::fs::path& prefix, Layout layout, const Counts& written) {
  const auto partial = [&](const char* ending) { return io::AtomicFile::partial_of(prefix.string() + ending); };
  std::vector<PartialFile> files{{partial(".bin"), bytes_of_ids(layout, written)},
                                 {partial(".lengths"), bytes_of_lengths(written)}};
  if (layout.has_mask) files.push_back({partial(".mask"), written.tokens});
  return files;
}

std::vector<io::fs::path> PairWriter::files_of(const io::fs::path& prefix) {
  return {prefix.string() + ".idx", prefix.string() + ".bin", prefix.string() + ".mask"};
}

void PairWriter::append(std::span<const int32_t> ids, bool is_target) {
  if (is_wide_) {
    data_.write({reinterpret_cast<const char*>(ids.data()), ids.size_bytes()});
  } else {
    bytes_.resize(ids.size() * sizeof(uint16_t));
    char* next = bytes_.data();
    for (const int32_t id : ids) {
      const auto narrow = static_cast<uint16_t>(id);
      if (narrow != id) {
        throw InputError("the id {} does not fit the 16 bits of {}.bin; leave out --dtype", id, prefix_.string());
      }
      std::memcpy(next, &narrow, sizeof narrow);
      next += sizeof narrow;
    }
    data_.write(bytes_);
  }
  if (mask_) mask_->write(bytes_.assign(ids.size(), is_target ? 1 : 0));
  counts_.tokens += std::ssize(ids);
  counts_.targets += is_target ? std::ssize(ids) : 0;
}

void PairWriter::end_document() {
  const int64_t length = counts_.tokens - document_start_;
  if (length == 0) return;
  lengths_.put(length);
  document_start_ = counts_.tokens;
  counts_.sequences += ceil_div(length, kLongestSequence);
  counts_.longest = std::max(counts_.longest, length);
  ++counts_.documents;
}

Counts PairWriter::flush() {
  data_.flush();
  lengths_.flush();
  if (mask_) mask_->flush();
  return counts_;
}

void PairWriter::keep() {
  data_.keep();
  lengths_.keep();
  if (mask_) mask_->keep();
}

// io/data/document_index.cpp describes the format.
void PairWriter::write_index() {
  const io::MappedFile lengths(lengths_.flush());
  index_.write({"MMIDIDX\0\0", 9});
  index_.put<int64_t>(1);
  index_.put(is_wide_ ? kInt32Code : kUint16Code);
  index_.put(counts_.sequences);
  index_.put(counts_.documents + 1);
  for_each_length(lengths, [&](int64_t length) {
    for (; length > 0; length -= kLongestSequence) index_.put(static_cast<int32_t>(std::min(length, kLongestSequence)));
  });
  int64_t start = 0;
  for_each_length(lengths, [&](int64_t length) {
    for (int64_t at = 0; at < length; at += kLongestSequence) index_.put((start + at) * (is_wide_ ? 4 : 2));
    start += length;
  });
  int64_t sequence = 0;
  index_.put(sequence);
  for_each_length(lengths, [&](int64_t length) { index_.put(sequence += ceil_div(length, kLongestSequence)); });
}

void PairWriter::finish() {
  write_index();
  data_.sync();
  index_.sync();
  if (mask_) mask_->sync();
}

void PairWriter::commit() {
  for (const io::fs::path& old : files_of(prefix_)) {
    std::error_code error;
    io::fs::remove(old, error);
    if (error) throw RunError("cannot replace {}: {}", old.string(), error.message());
  }
  if (mask_) mask_->commit();
  data_.commit();
  index_.commit();
  std::error_code ignored;
  io::fs::remove(lengths_.flush(), ignored);
}

}  // namespace cinch::tools::data
