#include "train/tasks/task_set.h"

#include <algorithm>
#include <numeric>

#include "core/text.h"
#include "core/transformed.h"
#include "train/setup/config_file.h"

namespace cinch::train {
namespace {

using Ids = std::vector<int32_t>;

Passage passage_of(Ids context, std::span<const int32_t> scored, const io::TokenSpec& tokens) {
  if (context.empty() && tokens.eos) context.push_back(*tokens.eos);
  if (context.empty()) {
    throw InputError("the prompt is empty, and the model has no token to start from; name one with --bos ID");
  }
  context.insert(context.end(), scored.begin(), scored.end());
  return {std::move(context), std::ssize(scored)};
}

[[noreturn]] void refuse_ending(const char* kind, const std::string& ending) {
  throw InputError("the {} '{}' adds no token to the prompt, so there is nothing to score", kind, printable(ending));
}

// It is tokenized alone.
Passage target_passage(const Example& example, const io::TokenSpec& tokens) {
  Ids target;
  tokens.tokenizer.encode(example.endings.front(), target,
                          example.prompt.empty() ? io::Tokenizer::Part::First : io::Tokenizer::Part::Later);
  if (target.empty()) refuse_ending("target", example.endings.front());
  return passage_of(tokens.encode(example.prompt), target, tokens);
}

// A choice is what lm-evaluation-harness takes: the ids of prompt and choice together, less as many as the prompt has
// without its last white space. That leaves nothing of a choice that merges into the prompt's last token. All choices
// are then scored from the first id in which any differs from the prompt, so that they stay comparable.
std::vector<Passage> choice_passages(const Example& example, const io::TokenSpec& tokens) {
  Ids prompt = tokens.encode(strip_right(example.prompt));
  const std::vector<Ids> wholes =
      transformed(example.endings, [&](const std::string& ending) { return tokens.encode(example.prompt + ending); });
  if (std::ranges::any_of(wholes, [&](const Ids& whole) { return whole.size() <= prompt.size(); })) {
    const Ids alone = prompt;
    for (size_t i = 0; i < wholes.size(); ++i) {
      const auto [same, rest] = std::ranges::mismatch(alone, wholes[i]);
      if (rest == wholes[i].end()) refuse_ending("choice", example.endings[i]);
      prompt.resize(std::min<size_t>(prompt.size(), same - alone.begin()));
    }
  }
  return transformed(
      wholes, [&](const Ids& whole) { return passage_of(prompt, std::span(whole).subspan(prompt.size()), tokens); });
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

void TaskSet::read(const TaskSource& source, const std::string& name, int64_t limit, const io::TokenSpec& tokens) {
  std::optional<TaskFormat> format;
  if (!source.format.empty()) format = TaskFormat::read(load_settings(source.format, presets_folder() / "tasks"));
  tasks_.push_back({name});
  read_task(expand_home(source.file), format, limit, [&](const Example& example) { add(example, tokens); });
}

void TaskSet::add(const Example& example, const io::TokenSpec& tokens) {
  const bool is_choice = example.is_multiple_choice();
  tasks_.back().is_multiple_choice = is_choice;
  ExampleScore& own = tasks_.back().examples.emplace_back(ExampleScore{.line = example.line, .answer = example.answer});
  const auto first = std::ssize(passages_);
  std::vector<Passage> passages =
      is_choice ? choice_passages(example, tokens) : std::vector{target_passage(example, tokens)};
  for (size_t i = 0; i < passages.size(); ++i) {
    Passage& passage = passages[i];
    const LossSum counts{0, static_cast<double>(passage.scored), text_bytes(example.endings[i], passage, tokens)};
    own.truncated = own.truncated || std::ssize(passage.ids) > tokens.context + 1;
    // A choice that is repeated is scored once, so that rounding cannot break the tie.
    const size_t index = std::find(passages_.begin() + first, passages_.end(), passage) - passages_.begin();
    if (index == passages_.size()) passages_.push_back(std::move(passage));
    own.endings.push_back({counts, is_choice ? example.characters[i] : 1, index});
  }
}

int64_t TaskSet::truncated() const {
  int64_t count = 0;
  for (const TaskScore& task : tasks_) count += std::ranges::count(task.examples, true, &ExampleScore::truncated);
  return count;
}

std::vector<TaskScore> TaskSet::score(parallel::Executor& executor, distributed::World& world,
                                      const std::vector<std::vector<Window>>& rows, ProgressBar& progress) const {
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
  score_rows(executor, world, std::ssize(rows), fill, take, progress);
  sum_in_parts(world, nats);

  std::vector<TaskScore> scores = tasks_;
  for (TaskScore& task : scores) {
    for (ExampleScore& example : task.examples) {
      for (EndingScore& ending : example.endings) ending.sum.nats = nats[ending.passage];
    }
  }
  return scores;
}

}  // namespace cinch::train
