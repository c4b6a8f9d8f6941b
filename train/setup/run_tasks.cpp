#include "train/setup/run_tasks.h"

#include "core/parse_number.h"
#include "core/text.h"
#include "train/setup/run_tokenizer.h"

namespace cinch::train {
namespace {

TaskSet read_tasks(const RunSettings& run, const io::Tokenizer& tokenizer) {
  if (run.data.tokenizer.empty() && !kByteVocabularies.contains(run.model.vocab)) {
    throw InputError("tasks are text, and the run names no tokenizer for its {}; set data.tokenizer",
                     counted(run.model.vocab, "token"));
  }
  const io::TokenSpec tokens{.tokenizer = tokenizer,
                             .bos = parse_number<int32_t>(run.resolved.find("data.bos").value_or("")),
                             .eos = run.data.eos,
                             .context = run.data.sequence};
  TaskSet set;
  for (const TaskSource& source : run.tasks.sources) set.read(source, source.name(), run.tasks.examples, tokens);
  return set;
}

}  // namespace

RunTasks::RunTasks(const RunSettings& run, const io::Tokenizer& tokenizer, distributed::World& world) {
  if (run.tasks.sources.empty()) return;
  set_ = on_first_rank(world, [&] { return io::naming("train.tasks", [&] { return read_tasks(run, tokenizer); }); });
  rows_ = pack(cut_windows(set_.passages(), run.data.sequence), run.data.sequence);
}

io::NamedValues RunTasks::score(parallel::Executor& executor, distributed::World& world) const {
  ProgressBar silent(nullptr, "", 0);
  executor.score_documents(true);
  const std::vector<TaskScore> scores = set_.score(executor, world, rows_, silent);
  executor.score_documents(false);
  io::NamedValues figures;
  for (const TaskScore& task : scores) {
    if (task.is_multiple_choice) {
      figures.emplace_back(task.name + "/acc", task.accuracy(false));
      figures.emplace_back(task.name + "/acc_norm", task.accuracy(true));
    } else {
      figures.emplace_back(task.name + "/loss", task.total().loss());
      figures.emplace_back(task.name + "/bits_per_byte", task.total().bits_per_byte());
    }
  }
  return figures;
}

}  // namespace cinch::train
