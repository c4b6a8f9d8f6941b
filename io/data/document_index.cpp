#include "io/data/document_index.h"

#include <algorithm>
#include <boost/iterator/counting_iterator.hpp>

#include "core/error.h"
#include "io/data/token_formats.h"

// megatron_layout() describes the format.
namespace cinch::io {
namespace {

constexpr int64_t kSequencesAt = 18;
constexpr int64_t kHeaderBytes = 34;

}  // namespace

DocumentIndex::DocumentIndex(const fs::path& path, int64_t tokens, int width)
    : path_(path), tokens_(tokens), width_(width) {
  const MappedFile index(path);
  megatron_layout(index, path, tokens * width);  // It may have been replaced since.
  sequences_ = index.load<int64_t>(kSequencesAt);
  documents_ = megatron_documents(index, path);
  file_.emplace(path, index.size());
}

int64_t DocumentIndex::load(int64_t offset) const {
  int64_t value = 0;
  file_->read(offset, std::as_writable_bytes(std::span(&value, 1)));
  return value;
}

int64_t DocumentIndex::start_of(int64_t document) const {
  if (document == documents_) return tokens_;
  const int64_t sequence = load(kHeaderBytes + 12 * sequences_ + 8 * document);
  if (sequence == sequences_) return tokens_;
  const int64_t offset =
      Range{0, sequences_}.contains(sequence) ? load(kHeaderBytes + 4 * sequences_ + 8 * sequence) : -1;
  if (offset < 0 || offset > tokens_ * width_) {
    throw InputError("{} puts document {} outside its .bin file; copy it again", path_.string(), document);
  }
  return offset / width_;
}

void DocumentIndex::find_ends(int64_t first, std::span<uint8_t> ends) const {
  std::fill(ends.begin(), ends.end(), 0);
  // The first document that starts after `first`.
  using Count = boost::counting_iterator<int64_t>;
  int64_t next =
      *std::partition_point(Count(0), Count(documents_), [&](int64_t one) { return start_of(one) <= first; });
  for (; next <= documents_; ++next) {
    const int64_t last = start_of(next) - 1 - first;
    if (last >= std::ssize(ends)) return;
    if (last < 0) throw InputError("{} lists its documents out of order; copy it again", path_.string());
    ends[last] = 1;
  }
}

}  // namespace cinch::io
