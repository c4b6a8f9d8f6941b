#pragma once

#include "io/file/text_input.h"
#include "tools/prepare/batcher.h"

// Readers of a whole file. None holds a whole line, so a line may have any length.
namespace cinch::io::corpus {

// The file is one document, or each of its lines is, or each run of lines between blank ones.
enum class Division { kFile, kLine, kParagraph };

void read_plain_text(TextInput& input, Division division, Batcher& documents);

struct Fields {
  std::string text;
  std::string prompt;  // If it is not empty: text that comes first, and holds no targets.
};

// One object on each line that is not blank. Returns how many had no text.
int64_t read_json_lines(TextInput& input, const Fields& fields, Batcher& documents);

}  // namespace cinch::io::corpus
