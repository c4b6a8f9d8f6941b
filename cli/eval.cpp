#include "cli/eval.h"

#include <CLI/CLI.hpp>

#include "core/output.h"
#include "io/data/token_formats.h"
#include "io/file/files.h"
#include "launch/commands.h"

namespace cinch::launch {
namespace {

// A path may hold '=', as in split=test/part.jsonl.
tools::TaskName task_named(const std::string& word) {
  const size_t equals = word.find('=');
  if (equals == std::string::npos || io::is_present(word)) return {"", word};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

tools::EvalRequest request_of(const EvalArguments& arguments) {
  tools::EvalRequest request = arguments.request;
  for (const std::string& word : arguments.words) {
    const bool has_key = word.find('=') < word.find('/') && !io::is_present(word);
    const bool is_setting = has_key && (word.starts_with("data.") || word.starts_with("parallel."));
    if (io::is_named_json_lines(word) && !is_setting) {
      request.tasks.push_back(task_named(word));
    } else {
      (has_key ? request.overrides : request.sources).push_back(word);
    }
  }
  for (const std::string& word : arguments.tasks) request.tasks.push_back(task_named(word));
  request.presets = presets_folder() / "tasks";
  return request;
}

}  // namespace

void declare_eval(CLI::App& app, EvalArguments& arguments) {
  tools::EvalRequest& request = arguments.request;
  const CLI::Range counts(1, INT32_MAX);
  CLI::App* command = app.add_subcommand("eval", "Score a model on token files and tasks; under mpirun, on all ranks");
  command->add_option("RUN", request.run, "A run's folder, one of its checkpoints, or an imported model")
      ->required()
      ->type_name("");
  command
      ->add_option("WORDS", arguments.words,
                   "Token files (default: the run's held-out data), .jsonl tasks, and key=value, such as "
                   "parallel.tensor=2")
      ->type_name("");
  command->add_option("--task", arguments.tasks, "A task in JSON Lines; FORMAT is a YAML file, or a preset such as arc")
      ->allow_extra_args(false)
      ->type_name("[FORMAT=]FILE");
  command->add_option("--tokenizer", request.tokenizer, "In place of the model's own: a file, a folder or `bytes`")
      ->type_name("PATH");
  command->add_option("--bos", request.bos, "Put this token before every prompt (default: the model's)")
      ->check(CLI::Range(0, INT32_MAX));
  command->add_option("--limit", request.limit, "Score only so many sequences of each file, and examples of each task")
      ->check(counts);
  CLI::Option* json = command->add_flag("--json", arguments.json, "Print one JSON value");
  command->add_flag("--per-example", arguments.per_example, "Add each example's scores to it")->needs(json);
  CLI::Option* logits =
      command->add_option("--logits", request.logits, "Write the logits of the first sequences")->type_name("FILE.npy");
  command->add_option("--logits-sequences", request.logits_sequences, "How many (default: 1,024 tokens, at least one)")
      ->check(counts)
      ->needs(logits);
}

int eval_command(const EvalArguments& arguments) {
  return on_all_ranks([&](distributed::World& world) {
    const tools::Scores scores = tools::evaluate(request_of(arguments), world, stderr);
    if (world.rank() != 0) return;
    print(arguments.json ? tools::scores_json(scores, arguments.per_example) : tools::scores_text(scores),
          "the scores");
  });
}

}  // namespace cinch::launch
