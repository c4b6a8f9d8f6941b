#include "tools/prepare/documents.h"

namespace cinch::io::corpus {
namespace {

// More white space than this counts as text.
constexpr size_t kLongestBlank = 1 << 16;

void read_lines(TextInput& input, bool joins_lines, Batcher& documents) {
  std::string pending;  // White space, which belongs to the document only if its line has text.
  bool has_text = false;
  for (std::string_view block; !(block = input.peek()).empty();) {
    const std::string_view part = block.substr(0, block.find('\n'));
    has_text = has_text || part.find_first_not_of(" \t") != std::string_view::npos || pending.size() > kLongestBlank;
    if (has_text) {
      documents.append(pending);
      documents.append(part);
      pending.clear();
    } else {
      pending += part;
    }
    input.skip(part.size());
    if (part.size() == block.size()) continue;
    input.skip(1);
    pending = has_text && joins_lines ? "\n" : "";
    if (pending.empty()) documents.end_document();
    has_text = false;
  }
}

}  // namespace

void read_plain_text(TextInput& input, Division division, Batcher& documents) {
  if (division == Division::kFile) {
    for (std::string_view block; !(block = input.peek()).empty(); input.skip(block.size())) documents.append(block);
  } else {
    read_lines(input, division == Division::kParagraph, documents);
  }
  documents.end_document();
}

}  // namespace cinch::io::corpus
