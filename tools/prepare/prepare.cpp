#include "tools/prepare/prepare.h"

#include <algorithm>
#include <deque>
#include <future>
#include <utility>
// Asio of Boost 1.74 needs <utility> first.
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>

#include "core/error.h"
#include "core/text.h"
#include "io/data/data_files.h"
#include "io/data/token_formats.h"
#include "io/file/atomic_output.h"
#include "tools/prepare/documents.h"

namespace cinch::tools::data {
namespace {

namespace fs = std::filesystem;

bool is_json_lines(const PrepareRequest& request, const fs::path& path) {
  return request.format ? request.format == Format::JsonLines : io::is_named_json_lines(path);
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

void check_inputs(const PrepareRequest& request) {
  const auto plain =
      std::ranges::count_if(request.files, [&](const std::string& path) { return !is_json_lines(request, path); });
  if (plain == std::ssize(request.files) && request.documents == Division::File) check_split(plain, request.split);
  for (const std::string& path : request.files) {
    if (!request.has_prompts() || is_json_lines(request, path)) continue;
    throw InputError("{} is read as plain text, which has no --prompt-field; if it is JSON Lines, pass --format jsonl",
                     path);
  }
}

void make_room(const fs::path& prefix, bool overwrites) {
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

// Divides the documents between the training pair and the held-out one.
class Output {
 public:
  Output(const PrepareRequest& request, const io::TokenSpec& tokens)
      : request_(request), tokens_(tokens), train_(request.output, *request.is_wide, request.has_prompts()) {
    if (request.split > 0) valid_.emplace(io::held_out_prefix(request.output), *request.is_wide, request.has_prompts());
  }

  void write(const TextBatch& batch) {
    empty_records_ += batch.empty_records;
    forced_cuts_ += batch.forced_cuts;
    size_t begin = 0;
    for (const TextBatch::Part& part : batch.parts) {
      const bool is_held_out = held_out_of(documents_ + 1, request_.split) > held_out_of(documents_, request_.split);
      PairWriter& pair = is_held_out ? *valid_ : train_;
      append(pair, std::span(batch.ids).subspan(begin, part.end - begin), part);
      begin = part.end;
      if (!part.ends_document) continue;
      if (tokens_.eos) pair.append({&*tokens_.eos, 1}, true);
      end_document(pair);
      ++documents_;
    }
  }

  Prepared commit() {
    if (train_.counts().tokens == 0) {
      throw InputError("there is no text in {}{}", request_.files.front(),
                       request_.files.size() > 1 ? " or the other files" : "");
    }
    check_split(documents_, request_.split);
    train_.finish();
    if (valid_) valid_->finish();
    // A new held-out pair must never stand beside an old finished one that overlaps it.
    std::error_code left_to_commit;
    fs::remove(PairWriter::files_of(request_.output).front(), left_to_commit);
    if (valid_) valid_->commit();
    train_.commit();
    return {train_.counts(), valid_ ? valid_->counts() : Counts{}, empty_records_, forced_cuts_};
  }

 private:
  // A whole file often holds many documents, with <|endoftext|> between them.
  void append(PairWriter& pair, std::span<const int32_t> ids, const TextBatch::Part& part) {
    const bool divides = part.is_undivided && tokens_.eos && tokens_.tokenizer.ends_text(*tokens_.eos);
    while (!ids.empty()) {
      if (has_ended_) end_document(pair);
      if (!std::exchange(has_started_, true) && tokens_.lacks_start(ids))
        pair.append({&*tokens_.bos, 1}, !request_.has_prompts());
      const auto end = divides ? std::ranges::find(ids, *tokens_.eos) : ids.end();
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

  const PrepareRequest& request_;
  const io::TokenSpec& tokens_;
  PairWriter train_;
  std::optional<PairWriter> valid_;
  int64_t documents_ = 0;
  int64_t empty_records_ = 0;
  int64_t forced_cuts_ = 0;
  bool has_started_ = false;  // Whether the current document has any id, and whether its last one ends it.
  bool has_ended_ = false;
};

// Makes and tokenizes batches on many threads. They reach the output in their order, on the caller's thread, as do any
// errors.
class Workers {
 public:
  Workers(const io::Tokenizer& tokenizer, int threads, Output& output)
      : tokenizer_(tokenizer), output_(output), most_tasks_(2 * threads), pool_(threads) {}

  // Waits while two tasks per thread are under way.
  void submit(std::function<void(const Deliver&)> make_batches) {
    std::packaged_task<std::vector<TextBatch>()> task([this, make = std::move(make_batches)] {
      std::vector<TextBatch> batches;
      make([&](TextBatch batch) { tokenize(batches.emplace_back(std::move(batch))); });
      return batches;
    });
    results_.push_back(task.get_future());
    boost::asio::post(pool_, [own = std::move(task)]() mutable { own(); });
    write_until(most_tasks_);
  }

  // Until so many tasks are left.
  void write_until(size_t left) {
    for (; results_.size() > left; results_.pop_front()) {
      for (const TextBatch& batch : results_.front().get()) output_.write(batch);
    }
  }

 private:
  void tokenize(TextBatch& batch) const {
    const std::string text = std::move(batch.text);
    size_t begin = 0;
    for (TextBatch::Part& part : batch.parts) {
      tokenizer_.encode(std::string_view(text).substr(begin, part.end - begin), batch.ids, part.place);
      begin = std::exchange(part.end, batch.ids.size());
    }
  }

  const io::Tokenizer& tokenizer_;
  Output& output_;
  int most_tasks_;
  std::deque<std::future<std::vector<TextBatch>>> results_;
  boost::asio::thread_pool pool_;  // Last, so that its threads end first.
};

// Workers parse the records. Only a very long one is parsed here, so that all of them share in tokenizing it.
void add_json_lines(io::TextInput& input, const PrepareRequest& request, const io::Tokenizer& tokenizer,
                    Batcher& documents, Workers& workers) {
  while (std::optional<io::Lines> lines = input.next_lines(kBatchBytes / 2)) {
    if (lines->text.size() > 4 * kBatchBytes) {
      add_records(*std::move(lines), request, documents);
      continue;
    }
    documents.flush();
    workers.submit([&request, &tokenizer, own = *std::move(lines)](const Deliver& deliver) mutable {
      Batcher own_documents(tokenizer, deliver);
      add_records(std::move(own), request, own_documents);
      own_documents.flush();
    });
  }
}

}  // namespace

Prepared prepare(const PrepareRequest& request, const io::TokenSpec& tokens, const io::OnRead& on_read) {
  check_inputs(request);
  if (request.split > 0) make_room(io::held_out_prefix(request.output), request.overwrite);
  if (request.split == 0) refuse_old_held_out(request.output);
  make_room(request.output, request.overwrite);
  Output output(request, tokens);
  Workers workers(tokens.tokenizer, request.threads, output);
  Batcher documents(tokens.tokenizer, [&](TextBatch batch) {
    workers.submit([own = std::move(batch)](const Deliver& deliver) mutable { deliver(std::move(own)); });
  });
  const char* other_way =
      request.invalid == InvalidUtf8::Refuse ? "; --replace-invalid reads stray bytes as U+FFFD" : "";
  for (const std::string& path : request.files) {
    io::TextInput input({path, request.invalid, other_way}, on_read);
    documents.set_undivided(!is_json_lines(request, path) && request.documents == Division::File);
    if (is_json_lines(request, path)) {
      add_json_lines(input, request, tokens.tokenizer, documents, workers);
    } else {
      add_plain_text(path, input, request, documents);
    }
  }
  documents.flush();
  workers.write_until(0);
  return output.commit();
}

}  // namespace cinch::tools::data
