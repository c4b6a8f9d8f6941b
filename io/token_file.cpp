#include "io/token_file.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace cinch::io {
namespace {

// The file that holds the tokens.
fs::path data_path(const fs::path& name) {
  if (name.extension() == ".idx") return fs::path(name).replace_extension(".bin");
  if (!is_present(name) && name.string().find('*') != std::string::npos) {
    throw InputError("{} is a pattern, but this release reads one file; join the files, and name the result",
                     name.string());
  }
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

TokenLayout layout_of(const MappedFile& file, const fs::path& path) {
  const fs::path index = fs::path(path).replace_extension(".idx");
  if (path.extension() == ".bin" && is_present(index)) return megatron_layout(MappedFile(index), index, file.size());
  if (is_npy(file) || path.extension() == ".npy") return npy_layout(file, path);
  if (path.extension() == ".bin") {
    throw InputError("{} has no {} beside it, which says how its tokens are stored; copy both files", path.string(),
                     index.filename().string());
  }
  return text_layout(file, path);
}

template <typename Value>
Value reversed_bytes(Value value) {
  auto bytes = std::bit_cast<std::array<std::byte, sizeof value>>(value);
  std::reverse(bytes.begin(), bytes.end());
  return std::bit_cast<Value>(bytes);
}

}  // namespace

TokenFile::TokenFile(const fs::path& name) : path_(data_path(name)), file_(path_), layout_(layout_of(file_, path_)) {}

template <typename Stored>
void TokenFile::read_as(int64_t first, std::span<int32_t> ids, int64_t vocab) const {
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    auto id = file_.load<Stored>(layout_.offset + (first + i) * layout_.width);
    if (layout_.big_endian) id = reversed_bytes(id);
    if (std::cmp_less(id, 0) || std::cmp_greater_equal(id, vocab)) {
      throw InputError("{}: the token at position {} has id {}, outside model.vocab = {}; {}", path_.string(),
                       with_commas(first + i), +id, vocab,
                       layout_.is_text ? "text is read as bytes, so set model.vocab=256"
                                       : "set model.vocab to the tokenizer's size, or tokenize the data again");
    }
    ids[i] = static_cast<int32_t>(+id);
  }
}

void TokenFile::read(int64_t first, std::span<int32_t> ids, int64_t vocab) const {
  ensure(Range{0, size()}.contains(Range{first, first + std::ssize(ids)}), "tokens are read within their file");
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

}  // namespace cinch::io
