#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "tools/prepare/batcher.h"

namespace cinch::io::corpus {

// Tokenizes batches on many threads. They reach `consume` in their order, on the caller's thread, as do any errors.
class Workers {
 public:
  Workers(Tokenizer tokenizer, int threads, std::function<void(const Batch&)> consume);

  // Waits while two batches per thread are under way.
  void submit(Batch batch);
  void finish();

 private:
  void work(const std::stop_token& stop);
  void consume_until(size_t left);

  Tokenizer tokenizer_;
  std::function<void(const Batch&)> consume_;
  std::deque<std::future<Batch>> results_;
  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::deque<std::packaged_task<Batch()>> waiting_;
  std::vector<std::jthread> threads_;  // Last, so that they end first.
};

}  // namespace cinch::io::corpus
