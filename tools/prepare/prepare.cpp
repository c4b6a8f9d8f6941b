#include "tools/prepare/prepare.h"

#include <algorithm>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "io/data/data_files.h"
#include "io/data/token_formats.h"
#include "io/file/replace.h"
#include "tools/prepare/workers.h"

namespace cinch::io::corpus {
namespace {

bool is_json_lines(const Preparation& job, const fs::path& path) {
  return job.is_json_lines.value_or(is_named_json_lines(path));
}

// Exactly the whole part of `documents * split`, though that product may round to just under a whole number.
int64_t held_out_of(int64_t documents, double split) {
  return static_cast<int64_t>(static_cast<double>(documents) * split * (1 + 1e-14));
}

void check_split(int64_t documents, double split) {
  if (split == 0 || held_out_of(documents, split) > 0) return;
  throw InputError(
      "--split {} holds out none of {}; raise it, divide plain text with --documents, or leave it out and train with "
      "data.split={}",
      split, counted(documents, "document"), split);
}

void check_inputs(const Preparation& job) {
  const auto plain = std::count_if(job.files.begin(), job.files.end(),
                                   [&](const fs::path& path) { return !is_json_lines(job, path); });
  if (plain == std::ssize(job.files) && job.division == Division::kFile) check_split(plain, job.split);
  for (const fs::path& path : job.files) {
    if (job.fields.prompt.empty() || is_json_lines(job, path)) continue;
    throw InputError("{} is read as plain text, which has no --prompt-field; if it is JSON Lines, pass --format jsonl",
                     path.string());
  }
}

void make_room(const fs::path& prefix, bool overwrites) {
  for (const fs::path& path : PairWriter::files_of(prefix)) {
    if (is_folder(path)) throw InputError("{} is a folder; choose another --output", path.string());
    if (is_present(path) && !has_mark(prefix.string() + ".idx", "MMIDIDX")) {
      throw InputError("{} is not part of a prepared pair; remove it, or choose another --output", path.string());
    }
    if (!overwrites && is_present(path)) {
      throw InputError("{} exists; choose another --output, or pass --overwrite", path.string());
    }
  }
  std::error_code error;
  if (prefix.has_parent_path()) fs::create_directories(prefix.parent_path(), error);
  if (error) throw InputError("cannot create the folder {}: {}", prefix.parent_path().string(), error.message());
}

// It is not removed, since it may as well have been prepared on its own, from other text.
void refuse_old_held_out(const fs::path& prefix) {
  const std::string held_out = held_out_prefix(prefix);
  if (!is_present(held_out + ".bin")) return;
  throw InputError(
      "{0}.bin would pass for the held-out part of {1}.bin, which may now hold its documents too; pass --split and "
      "--overwrite to make both anew, delete or rename {0}.*, or choose another --output",
      held_out, prefix.string());
}

// Deals documents to the two pairs.
class Output {
 public:
  explicit Output(const Preparation& job) : job_(job), train_(job.prefix, job.is_wide, has_mask()) {
    if (job.split > 0) valid_.emplace(held_out_prefix(job.prefix), job.is_wide, has_mask());
  }

  void write(const Batch& batch) {
    size_t begin = 0;
    for (const Batch::Part& part : batch.parts) {
      const bool is_held_out = held_out_of(documents_ + 1, job_.split) > held_out_of(documents_, job_.split);
      PairWriter& pair = is_held_out ? *valid_ : train_;
      append(pair, std::span(batch.ids).subspan(begin, part.end - begin), part);
      begin = part.end;
      if (!part.ends_document) continue;
      if (job_.tokens.eos) pair.append({&*job_.tokens.eos, 1}, true);
      end_document(pair);
      ++documents_;
    }
  }

  Prepared commit() {
    if (train_.counts().tokens == 0) {
      throw InputError("there is no text in {}{}", job_.files.front().string(),
                       job_.files.size() > 1 ? " or the other files" : "");
    }
    check_split(documents_, job_.split);
    train_.finish();
    if (valid_) valid_->finish();
    // A new held-out pair must never stand beside an old finished one that overlaps it.
    std::error_code left_to_commit;
    fs::remove(PairWriter::files_of(job_.prefix).front(), left_to_commit);
    if (valid_) valid_->commit();
    train_.commit();
    return {train_.counts(), valid_ ? valid_->counts() : Counts{}};
  }

 private:
  bool has_mask() const { return !job_.fields.prompt.empty(); }

  // A whole file often holds many documents, with <|endoftext|> between them.
  void append(PairWriter& pair, std::span<const int32_t> ids, const Batch::Part& part) {
    const TokenSpec& tokens = job_.tokens;
    const bool divides = part.is_undivided && tokens.eos && tokens.tokenizer.ends_text(*tokens.eos);
    while (!ids.empty()) {
      if (has_ended_) end_document(pair);
      if (!std::exchange(has_started_, true) && tokens.lacks_start(ids)) pair.append({&*tokens.bos, 1}, !has_mask());
      const auto end = divides ? std::find(ids.begin(), ids.end(), *tokens.eos) : ids.end();
      has_ended_ = end != ids.end();
      const size_t count = end - ids.begin() + (has_ended_ ? 1 : 0);
      pair.append(ids.first(count), part.is_target);
      ids = ids.subspan(count);
    }
  }

  void end_document(PairWriter& pair) {
    pair.end_document();
    has_started_ = has_ended_ = false;
  }

  const Preparation& job_;
  PairWriter train_;
  std::optional<PairWriter> valid_;
  int64_t documents_ = 0;
  bool has_started_ = false;  // Whether the current document has any id, and whether its last one ends it.
  bool has_ended_ = false;
};

// Returns how many records had no text.
int64_t read_file(const Preparation& job, const fs::path& path, const Progress& progress, Batcher& documents) {
  TextInput input(path, job.repairs, progress);
  documents.set_undivided(!is_json_lines(job, path) && job.division == Division::kFile);
  if (is_json_lines(job, path)) return read_json_lines(input, job.fields, documents);
  if (!job.is_json_lines && starts_like_json(input.peek())) {
    throw InputError("{} starts like JSON Lines but is not named so; pass --format jsonl or --format text",
                     path.string());
  }
  if (!job.is_json_lines && is_named_table(path)) {
    throw InputError("{} is a table; write its text as JSON Lines, or pass --format text to read it as it is",
                     path.string());
  }
  read_plain_text(input, job.division, documents);
  return 0;
}

}  // namespace

Prepared prepare(const Preparation& job, const Progress& progress) {
  check_inputs(job);
  if (job.split > 0) make_room(held_out_prefix(job.prefix), job.overwrites);
  if (job.split == 0) refuse_old_held_out(job.prefix);
  make_room(job.prefix, job.overwrites);
  Output output(job);
  Workers workers(job.tokens.tokenizer, job.threads, [&](const Batch& batch) { output.write(batch); });
  Batcher documents(job.tokens.tokenizer, [&](Batch batch) { workers.submit(std::move(batch)); });
  int64_t empty_records = 0;
  for (const fs::path& path : job.files) empty_records += read_file(job, path, progress, documents);
  documents.flush();
  workers.finish();
  Prepared prepared = output.commit();
  prepared.empty_records = empty_records;
  prepared.forced_cuts = documents.forced_cuts();
  return prepared;
}

}  // namespace cinch::io::corpus
