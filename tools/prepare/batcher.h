#pragma once

#include <functional>
#include <string>
#include <tuple>
#include <vector>

#include "io/tokenizer/tokenizer.h"

namespace cinch::tools::data {

inline constexpr size_t kBatchBytes = 1 << 19;

// What the log reports beside the output.
struct Tally {
  int64_t empty_records = 0;
  int64_t forced_cuts = 0;  // Those that had to be made at a place that may change the ids beside it.

  void operator+=(const Tally& more) {
    empty_records += more.empty_records;
    forced_cuts += more.forced_cuts;
  }
  bool operator==(const Tally&) const = default;
};

// Text for one thread to tokenize, a part at a time.
struct TextBatch {
  struct Part {
    size_t end;  // In the text; once that is tokenized, in the ids.
    bool is_target;
    bool ends_document;
    bool is_undivided;          // It is of a plain file that is taken whole.
    io::Tokenizer::Part place;  // In its document.
  };
  std::string text;
  std::vector<Part> parts;
  std::vector<int32_t> ids;
  Tally tally;

  // What is stored of one that is tokenized.
  auto fields() { return std::tie(parts, ids, tally); }
};

using Deliver = std::function<void(TextBatch)>;

// Packs documents into batches of bounded size. A long document is cut where that changes none of its ids.
class Batcher {
 public:
  Batcher(io::Tokenizer tokenizer, Deliver deliver);

  // Says whether the documents that follow are plain files that are taken whole.
  void set_undivided(bool is_undivided) { is_undivided_ = is_undivided; }
  // Adds whole characters to the current document. Text is tokenized apart wherever `is_target` changes.
  void append(std::string_view text, bool is_target = true);
  // An empty document is left out, and counted if it is a record.
  void end_document(bool is_record = false);
  void flush();

 private:
  size_t part_start() const { return batch_.parts.empty() ? 0 : batch_.parts.back().end; }
  void end_part(bool ends_document);
  void cut();

  io::Tokenizer tokenizer_;
  Deliver deliver_;
  TextBatch batch_;
  bool is_target_ = true;
  bool in_document_ = false;
  bool is_undivided_ = false;
  io::Tokenizer::Part place_ = io::Tokenizer::Part::First;
  size_t searched_ = 0;  // The size of the current part when it was last found to have no place to cut.
};

}  // namespace cinch::tools::data
