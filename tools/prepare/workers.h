#pragma once

#include <deque>
#include <future>
#include <utility>
// Asio of Boost 1.74 needs <utility> first.
#include <boost/asio/thread_pool.hpp>

#include "tools/prepare/batcher.h"

namespace cinch::tools::data {

// Makes and tokenizes batches on many threads. They reach `consume` in their order, on the caller's thread, as do any
// errors.
class Workers {
 public:
  Workers(io::Tokenizer tokenizer, int threads, std::function<void(const Batch&)> consume)
      : tokenizer_(std::move(tokenizer)), consume_(std::move(consume)), most_tasks_(2 * threads), pool_(threads) {}

  // Waits while two tasks per thread are under way.
  void submit(std::function<void(const Deliver&)> make_batches);
  void finish() { consume_until(0); }

 private:
  void consume_until(size_t left);

  io::Tokenizer tokenizer_;
  std::function<void(const Batch&)> consume_;
  int most_tasks_;
  std::deque<std::future<std::vector<Batch>>> results_;
  boost::asio::thread_pool pool_;  // Last, so that its threads end first.
};

}  // namespace cinch::tools::data
