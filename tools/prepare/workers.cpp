#include "tools/prepare/workers.h"

#include <boost/asio/post.hpp>

namespace cinch::tools::data {
namespace {

void tokenize(const io::Tokenizer& tokenizer, Batch& batch) {
  const std::string text = std::move(batch.text);
  size_t begin = 0;
  for (Batch::Part& part : batch.parts) {
    tokenizer.encode(std::string_view(text).substr(begin, part.end - begin), batch.ids);
    begin = std::exchange(part.end, batch.ids.size());
  }
}

}  // namespace

void Workers::submit(std::function<void(const Deliver&)> make_batches) {
  std::packaged_task<std::vector<Batch>()> task([this, make = std::move(make_batches)] {
    std::vector<Batch> batches;
    make([&](Batch batch) { tokenize(tokenizer_, batches.emplace_back(std::move(batch))); });
    return batches;
  });
  results_.push_back(task.get_future());
  boost::asio::post(pool_, [own = std::move(task)]() mutable { own(); });
  consume_until(most_tasks_);
}

void Workers::consume_until(size_t left) {
  for (; results_.size() > left; results_.pop_front()) {
    for (const Batch& batch : results_.front().get()) consume_(batch);
  }
}

}  // namespace cinch::tools::data
