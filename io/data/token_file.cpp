#include "io/data/token_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <boost/endian/conversion.hpp>
#include <set>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "io/file/checksum.h"

namespace cinch::io {
namespace {

constexpr int64_t kValuesPerRead = 1 << 13;

// Adds the file's size and first page to a checksum.
uint64_t stamp_of(const MappedFile& file, uint64_t stamp) {
  // A look at a header would otherwise have the system read ahead, by up to megabytes in each of thousands of files.
  if (file.size() > 0) madvise(const_cast<char*>(file.bytes().data()), file.size(), MADV_RANDOM);
  const std::string_view start = file.bytes().substr(0, 4096);
  return checksum(std::as_bytes(std::span(start)), stamp + file.size());
}

const char* way_out(const TokenLayout& layout) {
  return layout.is_text ? "text is read as bytes, so set model.vocab=256"
                        : "set model.vocab to the tokenizer's size, or tokenize the data again";
}

}  // namespace

fs::path tokens_path(const fs::path& name) {
  if (name.extension() == ".idx") return fs::path(name).replace_extension(".bin");
  const auto has = [&](const char* suffix) { return is_present(name.string() + suffix); };
  if (is_present(name) && !is_folder(name)) {
    if (!has(".bin") || !has(".idx")) return name;
    throw InputError(
        "{0} is both a file and the prefix of a Megatron pair; name {0}.bin for the pair, or rename the file",
        name.string());
  }
  if (has(".bin") || has(".idx")) return name.string() + ".bin";
  if (has("_text_document.idx")) throw InputError("there is no {0}; did you mean {0}_text_document?", name.string());
  return name;
}

TokenFile::TokenFile(fs::path path, const RawIds& raw, const fs::path& mask) : path_(std::move(path)) {
  const MappedFile tokens(path_);
  stamp_ = stamp_of(tokens, 0);
  if (const fs::path index_path = beside(".idx"); path_.extension() == ".bin" && is_present(index_path)) {
    const MappedFile index_file(index_path);
    stamp_ = stamp_of(index_file, stamp_);
    layout_ = megatron_layout(index_file, index_path, tokens.size());
  } else {
    layout_ = unindexed_layout(tokens, path_, raw);
  }
  if (mask.empty() && (layout_.is_text || beside(".mask") == path_ || !is_present(beside(".mask")))) return;
  mask_path_ = mask.empty() ? beside(".mask") : mask;
  const MappedFile file(mask_path_);
  stamp_ = stamp_of(file, stamp_);
  const TokenLayout flags = mask_layout(file, mask_path_);
  if (flags.width != 1 || flags.count != size()) {
    throw InputError("the mask {} has {}, but needs one for each of the {} of {}", mask_path_.string(),
                     counted(flags.count * flags.width, "byte"), counted(size(), "token"), path_.string());
  }
  mask_offset_ = flags.offset;
}

TokenFile::TokenFile(const Description& described)
    : path_(described.path),
      layout_(described.layout),
      mask_path_(described.mask_path),
      mask_offset_(described.mask_offset),
      stamp_(described.stamp),
      is_checked_(false) {}

void TokenFile::check() const try {
  if (is_checked_) return;
  uint64_t stamp = stamp_of(MappedFile(path_), 0);
  if (layout_.is_indexed) stamp = stamp_of(MappedFile(beside(".idx")), stamp);
  if (!mask_path_.empty()) stamp = stamp_of(MappedFile(mask_path_), stamp);
  if (stamp != stamp_) {
    throw InputError("{}{}{} differs from what rank 0 found at the start", path_.string(),
                     layout_.is_indexed ? " or its index" : "", mask_path_.empty() ? "" : " or its mask");
  }
  is_checked_ = true;
} catch (const InputError& error) {
  throw InputError("{}; all ranks need the same files", error.what());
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
  check();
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

std::vector<Range> TokenFile::records_over(Range tokens) const {
  check();
  return index().documents_over(tokens);
}

void TokenFile::close() const {
  index_.reset();
  file_.reset();
  mask_.reset();
}

}  // namespace cinch::io
