#include "train/tasks/task_score.h"

#include <algorithm>

namespace cinch::train {

int64_t ExampleScore::likeliest(bool per_character) const {
  const auto loss = [&](const EndingScore& one) { return one.sum.nats / (per_character ? one.characters : 1); };
  return std::ranges::min_element(endings, {}, loss) - endings.begin();
}

double TaskScore::accuracy(bool per_character) const {
  if (!std::isfinite(total().nats)) return NAN;
  const auto is_right = [&](const ExampleScore& one) { return one.likeliest(per_character) == one.answer; };
  return static_cast<double>(std::ranges::count_if(examples, is_right)) / static_cast<double>(examples.size());
}

LossSum TaskScore::total() const {
  LossSum sum;
  for (const ExampleScore& example : examples) {
    for (const EndingScore& ending : example.endings) sum.add(ending.sum);
  }
  return sum;
}

}  // namespace cinch::train
