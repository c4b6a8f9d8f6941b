#include "tools/prepare/output.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"
#include "io/data/data_files.h"

namespace cinch::tools::data {
namespace {

namespace fs = std::filesystem;

// Exactly the whole part of `documents * split`, though that product may round to just under a whole number.
int64_t held_out_of(int64_t documents, double split) {
  return static_cast<int64_t>(static_cast<double>(documents) * split * (1 + 1e-14));
}

void make_room_for(const fs::path& prefix, bool overwrites) {
  for (const fs::path& path : PairWriter::files_of(prefix)) {
    if (io::is_folder(path)) throw InputError("{} is a folder; choose another --output", path.string());
    if (io::is_present(path) && !io::has_mark(prefix.string() + ".idx", "MMIDIDX")) {
      throw InputError("{} is not part of a prepared pair; remove it, or choose another --output", path.string());
    }
    if (!overwrites && io::is_present(path)) {
      throw InputError("{} exists; choose another --output, or pass --overwrite", path.string());
    }
  }
  std::error_code error;
  if (prefix.has_parent_path()) fs::create_directories(prefix.parent_path(), error);
  if (error) throw InputError("cannot create the folder {}: {}", prefix.parent_path().string(), error.message());
}

// It is not removed, since it may as well have been prepared on its own, from other text.
void refuse_old_held_out(const fs::path& prefix) {
  const std::string held_out = io::held_out_prefix(prefix);
  if (!io::is_present(held_out + ".bin")) return;
  throw InputError(
      "{0}.bin would pass for the held-out part of {1}.bin, which may now hold its documents too; pass --split and "
      "--overwrite to make both anew, delete or rename {0}.*, or choose another --output",
      held_out, prefix.string());
}

PairWriter::Layout layout_of(const PrepareRequest& request) { return {*request.is_wide, request.has_mask()}; }

}  // namespace

void check_split(int64_t documents, double split) {
  if (split == 0 || held_out_of(documents, split) > 0) return;
  throw InputError(
      "--split {} holds out none of {}; raise it, divide plain text with --documents, or leave it out and train with "
      "data.split={}",
      split, counted(documents, "document"), split);
}

void Output::make_room(const PrepareRequest& request) {
  if (request.split > 0) make_room_for(io::held_out_prefix(request.output), request.overwrite);
  if (request.split == 0) refuse_old_held_out(request.output);
  make_room_for(request.output, request.overwrite);
}

std::vector<PartialFile> Output::partial_files(const PrepareRequest& request, const Prepared& written) {
  std::vector<PartialFile> files = PairWriter::partial_files(request.output, layout_of(request), written.train);
  if (request.split == 0) return files;
  const auto more = PairWriter::partial_files(io::held_out_prefix(request.output), layout_of(request), written.valid);
  files.insert(files.end(), more.begin(), more.end());
  return files;
}

Output::Output(const PrepareRequest& request, const io::TokenSpec& tokens, const Prepared& written)
    : request_(request),
      tokens_(tokens),
      train_(request.output, layout_of(request), written.train),
      documents_(written.documents),
      tally_(written.tally) {
  if (request.split > 0) valid_.emplace(io::held_out_prefix(request.output), layout_of(request), written.valid);
}

void Output::write(const TextBatch& batch) {
  tally_ += batch.tally;
  size_t begin = 0;
  for (const TextBatch::Part& part : batch.parts) {
    const bool is_held_out = held_out_of(documents_ + 1, request_.split) > held_out_of(documents_, request_.split);
    PairWriter& pair = is_held_out ? *valid_ : train_;
    append(pair, std::span(batch.ids).subspan(begin, part.end - begin), part);
    begin = part.end;
    if (!part.ends_document) continue;
    if (tokens_.eos && !request_.chats) pair.append({&*tokens_.eos, 1}, true);
    end_document(pair);
    ++documents_;
  }
}

// A whole file often holds many documents, with <|endoftext|> between them.
void Output::append(PairWriter& pair, std::span<const int32_t> ids, const TextBatch::Part& part) {
  const bool divides = part.is_undivided && tokens_.eos && tokens_.tokenizer.ends_text(*tokens_.eos);
  while (!ids.empty()) {
    if (has_ended_) end_document(pair);
    if (!std::exchange(has_started_, true) && !request_.chats && tokens_.lacks_start(ids))
      pair.append({&*tokens_.bos, 1}, !request_.has_prompts());
    const auto end = divides ? std::ranges::find(ids, *tokens_.eos) : ids.end();
    has_ended_ = end != ids.end();
    const size_t count = end - ids.begin() + (has_ended_ ? 1 : 0);
    pair.append(ids.first(count), part.is_target);
    ids = ids.subspan(count);
  }
}

void Output::end_document(PairWriter& pair) {
  pair.end_document();
  has_started_ = has_ended_ = false;
}

Prepared Output::flush() { return {train_.flush(), valid_ ? valid_->flush() : Counts{}, documents_, tally_}; }

void Output::keep() {
  train_.keep();
  if (valid_) valid_->keep();
}

void Output::check() const {
  if (train_.counts().tokens == 0) {
    throw InputError("there is no {} in {}{}", request_.chats ? R"(message with the role "assistant")" : "text",
                     request_.files.front(), request_.files.size() > 1 ? " or the other files" : "");
  }
  check_split(documents_, request_.split);
}

Prepared Output::commit() {
  const Prepared written = flush();
  train_.finish();
  if (valid_) valid_->finish();
  // A new held-out pair must never stand beside an old finished one that overlaps it.
  std::error_code left_to_commit;
  fs::remove(PairWriter::files_of(request_.output).front(), left_to_commit);
  if (valid_) valid_->commit();
  train_.commit();
  return written;
}

}  // namespace cinch::tools::data
