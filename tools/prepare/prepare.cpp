#include "tools/prepare/prepare.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>

#include "core/error.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "io/data/data_files.h"
#include "io/file/parquet.h"
#include "tools/prepare/helpers.h"

namespace cinch::tools::data {
namespace {

constexpr double kSecondsBetweenSaves = 5;
// A chunk whose draft has not grown for so long is read again. If its helper is alive after all, only time is lost.
constexpr double kSecondsOfPatience = 40;
// For a task that was killed before it let its helpers in.
constexpr double kSecondsToBeLetIn = 600;
constexpr std::chrono::milliseconds kPollingPause(10);

void refuse_repeats(const std::vector<std::string>& files) {
  std::map<io::FileIdentity, std::string> seen;
  for (const std::string& file : files) {
    const auto [earlier, is_new] = seen.emplace(io::identity_of(file), file);
    if (is_new) continue;
    throw InputError("{} and {} are one file, so --split would hold out documents that are trained on; name it once",
                     earlier->second, file);
  }
}

// Now, and not after hours of work on the files before the bad one.
void check_inputs(const PrepareRequest& request) {
  int64_t plain = 0;
  for (const std::string& path : request.files) {
    if (access(path.c_str(), R_OK) != 0) throw InputError("cannot open {}: {}", path, std::strerror(errno));
    const Format format = format_of(request, path);
    if (format == Format::Parquet) {
      io::check_parquet(path);
      io::parquet_module();
    }
    if (format != Format::Text) continue;
    ++plain;
    if (!request.has_mask()) continue;
    throw InputError("{} is read as plain text, which has no {}; if it is JSON Lines, pass --format jsonl", path,
                     request.chats ? "messages" : "--prompt-field");
  }
  if (request.split > 0) refuse_repeats(request.files);
  if (plain == std::ssize(request.files) && request.documents == Division::File) check_split(plain, request.split);
}

int64_t bytes_of(std::span<const Chunk> chunks) {
  int64_t bytes = 0;
  for (const Chunk& chunk : chunks) bytes += chunk.bytes;
  return bytes;
}

// Writes the chunks to the output in their order: from a helper's piece, or else straight from the corpus.
class Leader {
 public:
  Leader(const PrepareRequest& request, const io::TokenSpec& tokens, Workspace& workspace, const Progress& start)
      : request_(request),
        workspace_(workspace),
        chunks_(workspace.chunks()),
        next_(start.chunks),
        lines_(start.lines),
        output_(request, tokens, start.written),
        workers_(request, tokens.tokenizer),
        reader_(workers_, [this](const TextBatch& batch) { output_.write(batch); }) {
    if (next_ > 0) output_.keep();
    workspace_.open(start);
  }

  Prepared run() try {
    const Clock::time_point start = Clock::now();
    const int64_t bytes = write_chunks();
    check_output();
    const Prepared prepared = output_.commit();
    workspace_.remove();
    report(bytes, seconds_since(start));
    return prepared;
  } catch (const std::exception&) {
    leave();
    throw;
  }

 private:
  // Returns the bytes that they are stored in.
  int64_t write_chunks() {
    const int64_t total = bytes_of(std::span(chunks_).subspan(next_));
    if (next_ > 0) {
      fmt::print(stderr, "carrying on after {} of {}\n", as_bytes(bytes_of(chunks_) - total),
                 as_bytes(bytes_of(chunks_)));
    }
    ProgressBar bar(stderr, "tokenized", total);
    int64_t read = 0;
    Helper helper(workspace_, workers_, own_pieces_);
    const std::vector<std::jthread> helpers = start_helpers(helper, request_.threads);
    for (; next_ < std::ssize(chunks_); ++next_) {
      const Chunk& chunk = chunks_[next_];
      if (chunk.part.begin == 0) lines_ = 0;
      if (chunks_.size() > 1 && await_piece(helper)) {
        reader_.finish();
        lines_ += read_piece(workspace_.piece_of(next_), [&](const TextBatch& batch) { output_.write(batch); });
        bar.add(chunk.bytes);
        ++pieces_;
      } else {
        lines_ += reader_.read(chunk, lines_ + 1, [&](int64_t bytes) {
          read += bytes;
          bar.add(bytes);
        });
      }
      if (chunks_.size() > 1) reader_.then([this, done = next_ + 1, lines = lines_] { note(done, lines); });
    }
    reader_.finish();
    return total > 0 ? total : read;
  }

  void report(int64_t bytes, double seconds) const {
    fmt::print(stderr, "tokenized {} in {}, on {}, in {}\n", as_bytes(bytes),
               counted(std::ssize(request_.files), "file"), counted(request_.threads, "thread"), with_seconds(seconds));
    if (pieces_ <= own_pieces_) return;
    fmt::print(stderr, "other processes tokenized {} of the {} chunks\n", pieces_ - own_pieces_, chunks_.size());
  }

  // False if the next chunk is to be read here. While a helper has it, this works ahead as one.
  bool await_piece(Helper& helper) {
    if (workspace_.claim(next_)) return workspace_.has_piece(next_);
    reader_.finish();
    int64_t size = -1;
    for (Clock::time_point grown_at; !workspace_.has_piece(next_);) {
      const int64_t new_size = size_of({workspace_.draft_of(next_)});
      if (std::exchange(size, new_size) != new_size) grown_at = Clock::now();
      if (!workspace_.is_under_way(next_) || seconds_since(grown_at) > kSecondsOfPatience) return false;
      if (!helper.make_piece()) std::this_thread::sleep_for(kPollingPause);
    }
    return true;
  }

  void note(int64_t chunks, int64_t lines) {
    const Progress progress{chunks, lines, output_.flush()};
    workspace_.note(progress);
    has_news_ = true;
    // The disk starts on it now, so that save() seldom has to wait.
    const io::Descriptor ids(Output::partial_files(request_, progress.written).front().path, O_RDONLY);
    sync_file_range(ids, 0, 0, SYNC_FILE_RANGE_WRITE);
    if (seconds_since(saved_at_) >= kSecondsBetweenSaves) save();
  }

  void save() {
    if (!std::exchange(has_news_, false)) return;
    workspace_.save();
    output_.keep();
    is_kept_ = true;
    saved_at_ = Clock::now();
  }

  // After a failure, which is the one to report.
  void leave() {
    try {
      save();
    } catch (const Error&) {
      // The last save holds.
    }
    workspace_.close();
    if (!is_kept_) return;
    fmt::print(stderr, "the work so far stays in {}*.partial, and the same command carries on with it\n",
               request_.output);
  }

  // A corpus with too little in it leaves nothing to carry on with.
  void check_output() try { output_.check(); } catch (const InputError&) {
    std::error_code ignored;
    for (const PartialFile& file : Output::partial_files(request_, {})) io::fs::remove(file.path, ignored);
    workspace_.remove();
    has_news_ = is_kept_ = false;
    throw;
  }

  const PrepareRequest& request_;
  Workspace& workspace_;
  const std::vector<Chunk>& chunks_;
  int64_t next_;
  int64_t lines_;  // Of the next chunk's file, before that chunk.
  Output output_;
  Workers workers_;
  Reader reader_;
  int64_t pieces_ = 0;
  std::atomic<int64_t> own_pieces_ = 0;  // Those that this process made.
  Clock::time_point saved_at_ = Clock::now();
  bool has_news_ = false;  // Since then.
  bool is_kept_ = next_ > 0;
};

}  // namespace

Prepared prepare(const PrepareRequest& request, const io::TokenSpec& tokens) {
  check_inputs(request);
  Output::make_room(request);
  Workspace workspace(request, tokens);
  return Leader(request, tokens, workspace, workspace.recall()).run();
}

void help_prepare(const PrepareRequest& request, const io::TokenSpec& tokens, const std::function<bool()>& has_ended) {
  const Workspace workspace(request, tokens);
  if (workspace.chunks().size() == 1) return;
  for (const Clock::time_point start = Clock::now(); !workspace.is_open(); std::this_thread::sleep_for(kPollingPause)) {
    if (has_ended() || seconds_since(start) > kSecondsToBeLetIn) return;
  }
  Workers workers(request, tokens.tokenizer);
  std::atomic<int64_t> pieces = 0;
  Helper helper(workspace, workers, pieces);
  std::vector<std::jthread> others = start_helpers(helper, request.threads);
  while (helper.make_piece()) continue;
  for (std::jthread& other : others) other.join();
}

}  // namespace cinch::tools::data
