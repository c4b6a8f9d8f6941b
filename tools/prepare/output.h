#pragma once

#include <optional>

#include "io/tokenizer/token_spec.h"
#include "tools/prepare/batcher.h"
#include "tools/prepare/command.h"
#include "tools/prepare/pair_writer.h"

namespace cinch::tools::data {

// All that an Output needs to carry on between two documents, beside its partial files.
struct Prepared {
  Counts train;
  Counts valid;
  int64_t documents = 0;  // As --split counts them.
  Tally tally;
};

// Refuses a split that holds nothing out.
void check_split(int64_t documents, double split);

// Divides the documents between the training pair and the held-out one.
class Output {
 public:
  // Refuses a prefix whose files may not be replaced, and makes its folder.
  static void make_room(const PrepareRequest& request);
  // Those that hold so much.
  static std::vector<PartialFile> partial_files(const PrepareRequest& request, const Prepared& written);

  Output(const PrepareRequest& request, const io::TokenSpec& tokens, const Prepared& written);

  void write(const TextBatch& batch);
  // Between two documents. Returns what the partial files now hold.
  Prepared flush();
  // The partial files then stay if there is no commit.
  void keep();
  // Refuses a corpus with too little in it.
  void check() const;
  Prepared commit();

 private:
  void append(PairWriter& pair, std::span<const int32_t> ids, const TextBatch::Part& part);
  void end_document(PairWriter& pair);

  const PrepareRequest& request_;
  const io::TokenSpec& tokens_;
  PairWriter train_;
  std::optional<PairWriter> valid_;
  int64_t documents_;
  Tally tally_;
  bool has_started_ = false;  // Whether the current document has any id, and whether its last one ends it.
  bool has_ended_ = false;
};

}  // namespace cinch::tools::data
