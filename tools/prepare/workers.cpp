#include "tools/prepare/workers.h"

#include <utility>

namespace cinch::io::corpus {
namespace {

void tokenize(const Tokenizer& tokenizer, Batch& batch) {
  const std::string text = std::move(batch.text);
  size_t begin = 0;
  for (Batch::Part& part : batch.parts) {
    tokenizer.encode(std::string_view(text).substr(begin, part.end - begin), batch.ids);
    begin = std::exchange(part.end, batch.ids.size());
  }
}

}  // namespace

Workers::Workers(Tokenizer tokenizer, int threads, std::function<void(const Batch&)> consume)
    : tokenizer_(std::move(tokenizer)), consume_(std::move(consume)) {
  threads_.reserve(threads);
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
}

void Workers::work(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (wake_.wait(lock, stop, [&] { return !waiting_.empty(); }) && !stop.stop_requested()) {
    std::packaged_task<Batch()> task = std::move(waiting_.front());
    waiting_.pop_front();
    lock.unlock();
    task();
    lock.lock();
  }
}

void Workers::submit(Batch batch) {
  std::packaged_task<Batch()> task([this, own = std::move(batch)]() mutable {
    tokenize(tokenizer_, own);
    return std::move(own);
  });
  results_.push_back(task.get_future());
  {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(task));
  }
  wake_.notify_one();
  consume_until(2 * threads_.size());
}

void Workers::finish() { consume_until(0); }

void Workers::consume_until(size_t left) {
  for (; results_.size() > left; results_.pop_front()) consume_(results_.front().get());
}

}  // namespace cinch::io::corpus
