#pragma once

#include <atomic>
#include <deque>
#include <future>
#include <memory>

#include "io/file/records.h"
#include "tools/prepare/batcher.h"
#include "tools/prepare/corpus.h"

namespace cinch::tools::data {

// The threads that parse and tokenize for all of a process's readers.
class Workers {
 public:
  using MakeBatches = std::function<void(const Deliver&)>;

  Workers(const PrepareRequest& request, const io::Tokenizer& tokenizer);
  ~Workers();

 private:
  friend class Reader;
  struct Pool;

  std::future<std::vector<TextBatch>> start(MakeBatches make);

  const PrepareRequest& request_;
  io::Tokenizer tokenizer_;
  io::RecordOptions fields_;
  std::atomic<int> readers_ = 0;  // That are within a chunk.
  std::unique_ptr<Pool> pool_;    // Last, so that its threads end first.
};

// Reads and decompresses chunks on the caller's thread, and has the workers tokenize them. The batches are delivered in
// their order on that thread too, as are any errors, but may lag behind until finish().
class Reader {
 public:
  Reader(Workers& workers, Deliver deliver) : workers_(workers), deliver_(std::move(deliver)) {}

  // `line` is the number of the chunk's first, for messages. Returns how many lines of JSON it has.
  int64_t read(const Chunk& chunk, int64_t line, const io::OnRead& on_read);
  // Calls it once all that was read so far has been delivered.
  void then(std::function<void()> step);
  void finish() { deliver_until(0); }

 private:
  struct Task {
    std::future<std::vector<TextBatch>> batches;
    std::function<void()> step;  // In place of those.
  };

  int64_t read_file(const std::string& path, Range part, int64_t line, const io::OnRead& on_read, Batcher& documents);
  void add(io::RecordBatch records, Format format, Batcher& documents);
  void submit(Workers::MakeBatches make);
  void deliver_until(size_t tasks_left);

  Workers& workers_;
  Deliver deliver_;
  std::deque<Task> tasks_;
};

}  // namespace cinch::tools::data
