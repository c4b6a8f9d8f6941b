#include "io/data/token_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <boost/endian/conversion.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace cinch::io {
namespace {

constexpr int64_t kValuesPerRead = 1 << 13;

// A look at a header would otherwise have the system read ahead, by up to megabytes in each of thousands of files.
void avoid_read_ahead(const MappedFile& file) {
  if (file.size() > 0) madvise(const_cast<char*>(file.bytes().data()), file.size(), MADV_RANDOM);
}

TokenLayout layout_of(const fs::path& path, const RawIds& raw) {
  const MappedFile file(path);
  avoid_read_ahead(file);
  const fs::path index = fs::path(path).replace_extension(".idx");
  if (path.extension() == ".bin" && is_present(index)) {
    const MappedFile index_file(index);
    avoid_read_ahead(index_file);
    return megatron_layout(index_file, index, file.size());
  }
  return unindexed_layout(file, path, raw);
}

const char* way_out(const TokenLayout& layout) {
  return layout.is_text ? "text is read as bytes, so set model.vocab=256"
                        : "set model.vocab to the tokenizer's size, or tokenize the data again";
}

}  // namespace

fs::path tokens_path(const fs::path& name) {
  if (name.extension() == ".idx") return fs::path(name).replace_extension(".bin");
  const bool is_file = is_present(name) && !is_folder(name);
  const bool is_prefix = is_present(name.string() + ".bin") || is_present(name.string() + ".idx");
  if (is_file && is_present(name.string() + ".bin") && is_present(name.string() + ".idx")) {
    throw InputError(
        "{0} is both a file and the prefix of a Megatron pair; name {0}.bin for the pair, or rename the file",
        name.string());
  }
  if (!is_file && !is_prefix && is_present(name.string() + "_text_document.idx")) {
    throw InputError("there is no {0}; did you mean {0}_text_document?", name.string());
  }
  return !is_file && is_prefix ? fs::path(name.string() + ".bin") : name;
}

TokenFile::TokenFile(const fs::path& name, const RawIds& raw, const fs::path& mask)
    : path_(tokens_path(name)), layout_(layout_of(path_, raw)) {
  const fs::path beside = fs::path(path_).replace_extension(".mask");
  if (mask.empty() && (layout_.is_text || beside == path_ || !is_present(beside))) return;
  mask_path_ = mask.empty() ? beside : mask;
  const MappedFile file(mask_path_);
  avoid_read_ahead(file);
  const TokenLayout flags = mask_layout(file, mask_path_);
  if (flags.width != 1 || flags.count != size()) {
    throw InputError("the mask {} has {}, but needs one for each of the {} of {}", mask_path_.string(),
                     counted(flags.count * flags.width, "byte"), counted(size(), "token"), path_.string());
  }
  mask_offset_ = flags.offset;
}

template <typename Stored>
void TokenFile::read_as(int64_t first, std::span<int32_t> ids, int64_t vocab) const {
  std::array<Stored, kValuesPerRead> buffer;
  for (int64_t done = 0; done < std::ssize(ids);) {
    const auto stored = std::span(buffer).first(std::min(kValuesPerRead, std::ssize(ids) - done));
    file_->read(layout_.offset + (first + done) * layout_.width, std::as_writable_bytes(stored));
    for (const Stored value : stored) {
      const Stored id = layout_.big_endian ? boost::endian::endian_reverse(value) : value;
      if (std::cmp_less(id, 0) || std::cmp_greater_equal(id, vocab)) {
        throw InputError("{}: the token at position {} has id {}, outside model.vocab = {}; {}", path_.string(),
                         with_commas(first + done), +id, vocab, way_out(layout_));
      }
      ids[done++] = static_cast<int32_t>(+id);
    }
  }
}

void TokenFile::read(int64_t first, std::span<int32_t> ids, int64_t vocab) const {
  ensure(Range{0, size()}.contains(Range{first, first + std::ssize(ids)}), "tokens are read within their file");
  if (!file_) file_ = std::make_unique<InputFile>(path_, layout_.offset + size() * layout_.width);
  const bool is_signed = layout_.is_signed;
  switch (layout_.width) {
    case 1:
      return is_signed ? read_as<int8_t>(first, ids, vocab) : read_as<uint8_t>(first, ids, vocab);
    case 2:
      return is_signed ? read_as<int16_t>(first, ids, vocab) : read_as<uint16_t>(first, ids, vocab);
    case 4:
      return is_signed ? read_as<int32_t>(first, ids, vocab) : read_as<uint32_t>(first, ids, vocab);
    default:
      return is_signed ? read_as<int64_t>(first, ids, vocab) : read_as<uint64_t>(first, ids, vocab);
  }
}

void TokenFile::apply_mask(int64_t first, std::span<int32_t> ids) const {
  if (mask_path_.empty()) return;
  if (!mask_) mask_ = std::make_unique<InputFile>(mask_path_, mask_offset_ + size());
  std::array<uint8_t, kValuesPerRead> buffer{};
  for (int64_t done = 0; done < std::ssize(ids);) {
    const auto flags = std::span(buffer).first(std::min(kValuesPerRead, std::ssize(ids) - done));
    mask_->read(mask_offset_ + first + done, std::as_writable_bytes(flags));
    for (const uint8_t flag : flags) {
      if (flag > 1) {
        throw InputError("{}: the byte at position {} is {}, but a mask holds 1 for a target and 0 for any other token",
                         mask_path_.string(), with_commas(first + done), +flag);
      }
      if (flag == 0) ids[done] = ~ids[done];
      ++done;
    }
  }
}

const DocumentIndex& TokenFile::index() const {
  if (!index_) index_ = std::make_unique<DocumentIndex>(path_, layout_);
  return *index_;
}

// Some tools pack documents into sequences of one length, and call those the documents. They end in any id.
bool TokenFile::lists_chunks(std::optional<int32_t> eos) const {
  // Shorter records may well have one length by chance.
  constexpr int64_t kLongChunk = 256;
  const int64_t count = std::min<int64_t>(8, index().count() - 1);
  if (!eos || count < 2) return false;
  const int64_t length = index().start_of(1);
  std::vector<int32_t> tail(std::min(length, kLongChunk));
  std::set<int32_t> last_ids;
  bool holds_eos = false;
  for (int64_t chunk = 1; chunk <= count; ++chunk) {
    if (length == 0 || index().start_of(chunk) != chunk * length) return false;
    read(chunk * length - std::ssize(tail), tail, INT32_MAX);
    last_ids.insert(tail.back());
    holds_eos = holds_eos || std::ranges::find(tail, *eos) != tail.end();
  }
  return last_ids.size() > 1 && (holds_eos || length >= kLongChunk);
}

void TokenFile::find_ends(int64_t first, std::span<const int32_t> ids, const Boundaries& rule,
                          std::span<uint8_t> ends) const {
  if (layout_.is_indexed && !rule.cuts_at_eos) {
    if (!lists_documents_) lists_documents_ = index().count() > 0 && !lists_chunks(rule.eos);
    if (*lists_documents_) return index().find_ends(first, ends);
  }
  for (size_t i = 0; i < ids.size(); ++i) ends[i] = (ids[i] < 0 ? ~ids[i] : ids[i]) == rule.eos ? 1 : 0;
}

void TokenFile::close() const {
  index_.reset();
  file_.reset();
  mask_.reset();
}

}  // namespace cinch::io
