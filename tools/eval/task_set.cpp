#include "tools/eval/task_set.h"

#include <algorithm>
#include <numeric>

#include "core/text.h"

namespace cinch::tools {
namespace {

// A target is tokenized alone. A choice is what lm-evaluation-harness takes: the ids of prompt and choice together,
// less as many as the prompt has without its last white space.
Passage passage_of(const std::string& prompt, const std::string& ending, bool is_choice, const io::TokenSpec& tokens) {
  Passage passage{tokens.encode(is_choice ? strip_right(prompt) : prompt)};
  std::vector<int32_t> rest = is_choice ? tokens.encode(prompt + ending) : std::vector<int32_t>();
  if (!is_choice)
    tokens.tokenizer.encode(ending, rest, prompt.empty() ? io::Tokenizer::Part::First : io::Tokenizer::Part::Later);
  passage.scored = std::ssize(rest) - (is_choice ? std::ssize(passage.ids) : 0);
  if (passage.scored <= 0) {
    throw InputError("the {} '{}' adds no token to the prompt, so there is nothing to score",
                     is_choice ? "choice" : "target", printable(ending));
  }
  if (passage.ids.empty() && tokens.eos) passage.ids.push_back(*tokens.eos);
  if (passage.ids.empty()) {
    throw InputError("the prompt is empty, and the model has no token to start from; name one with --bos ID");
  }
  passage.ids.insert(passage.ids.end(), rest.end() - passage.scored, rest.end());
  return passage;
}

// Of an ending, without the special tokens that it spells out.
double text_bytes(const std::string& ending, const Passage& passage, const io::TokenSpec& tokens) {
  int64_t bytes = std::ssize(ending);
  for (const int32_t id : std::span(passage.ids).last(passage.scored)) {
    bytes -= std::ssize(tokens.tokenizer.decode({&id, 1})) - tokens.text_bytes(id);
  }
  return static_cast<double>(std::max<int64_t>(bytes, 0));
}

// A few at a time, since every rank gathers all ranks' values.
void sum_in_parts(distributed::World& world, std::span<double> values) {
  constexpr size_t kPart = 4096;
  for (size_t first = 0; first < values.size(); first += kPart) {
    distributed::sum_over_ranks(world, values.subspan(first, std::min(kPart, values.size() - first)));
  }
}

}  // namespace

void TaskSet::add(const Example& example, const io::TokenSpec& tokens) {
  const bool is_choice = example.is_multiple_choice();
  tasks_.back().is_multiple_choice = is_choice;
  ExampleScore& own = tasks_.back().examples.emplace_back(ExampleScore{.line = example.line, .answer = example.answer});
  const auto first = std::ssize(passages_);
  for (size_t i = 0; i < example.endings.size(); ++i) {
    Passage passage = passage_of(example.prompt, example.endings[i], is_choice, tokens);
    const LossSum counts{0, static_cast<double>(passage.scored), text_bytes(example.endings[i], passage, tokens)};
    own.truncated = own.truncated || std::ssize(passage.ids) > tokens.context + 1;
    // A choice that is repeated is scored once, so that rounding cannot break the tie.
    const size_t index = std::find(passages_.begin() + first, passages_.end(), passage) - passages_.begin();
    if (index == passages_.size()) passages_.push_back(std::move(passage));
    own.endings.push_back({counts, is_choice ? example.characters[i] : 1, index});
  }
}

std::vector<TaskScore> TaskSet::score(inference::Inference& model, const std::vector<std::vector<Window>>& rows,
                                      ProgressBar& progress) const {
  std::vector<double> nats(passages_.size());
  const auto fill = [&](int64_t index, const PackedRow& row) {
    int64_t end = 0;
    for (const Window& window : rows[index]) {
      const auto inputs = passages_[window.passage].ids.begin() + window.inputs.begin;
      const int64_t count = window.inputs.size();
      std::copy_n(inputs, count, row.tokens.begin() + end);
      std::iota(row.positions.begin() + end, row.positions.begin() + end + count, 0);
      end += count;
      std::copy_n(inputs + count + 1 - window.scored, window.scored, row.targets.begin() + end - window.scored);
    }
    std::iota(row.positions.begin() + end, row.positions.end(), 0);
  };
  const auto take = [&](int64_t index, const PackedRow& /*row*/, std::span<const float> losses) {
    auto end = losses.begin();
    for (const Window& window : rows[index]) {
      end += window.inputs.size();
      nats[window.passage] += std::accumulate(end - window.scored, end, 0.0);
    }
  };
  score_rows(model, std::ssize(rows), fill, take, progress);
  sum_in_parts(model.world(), nats);

  std::vector<TaskScore> scores = tasks_;
  for (TaskScore& task : scores) {
    for (ExampleScore& example : task.examples) {
      for (EndingScore& ending : example.endings) ending.sum.nats = nats[ending.passage];
    }
  }
  return scores;
}

}  // namespace cinch::tools
