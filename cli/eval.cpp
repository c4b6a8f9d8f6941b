#include "cli/command.h"
#include "tools/eval/evaluate.h"

namespace cinch::cli {

Command declare_eval(CLI::App& app) {
  const auto request = std::make_shared<tools::EvalRequest>();
  const CLI::Range counts(1, INT32_MAX);
  CLI::App& command = *app.add_subcommand("eval", "Score a model on token files and tasks; under mpirun, on all ranks");
  add_positional(command, "RUN", request->run, kStoredModelHelp)->required();
  add_positional(command, "WORDS", request->words,
                 "Token files (default: the run's held-out data), .jsonl tasks, and key=value, such as "
                 "parallel.tensor=2");
  command.add_option("--task", request->tasks, "A task in JSON Lines; FORMAT is a YAML file, or a preset such as arc")
      ->allow_extra_args(false)
      ->type_name("[FORMAT=]FILE");
  command.add_option("--tokenizer", request->tokenizer, "In place of the model's own: a file, a folder or `bytes`")
      ->type_name("PATH");
  command.add_option("--bos", request->bos, "Put this token before every prompt (default: the model's)")
      ->check(CLI::Range(0, INT32_MAX));
  command.add_option("--limit", request->limit, "Score only so many sequences of each file, and examples of each task")
      ->check(counts);
  CLI::Option* json = add_json(command, request->json);
  command.add_flag("--per-example", request->per_example, "Add each example's scores to it")->needs(json);
  CLI::Option* logits =
      command.add_option("--logits", request->logits, "Write the logits of the first sequences")->type_name("FILE.npy");
  command.add_option("--logits-sequences", request->logits_sequences, "How many (default: 1,024 tokens, at least one)")
      ->check(counts)
      ->needs(logits);
  return on_all_ranks(command, request, tools::eval_command);
}

}  // namespace cinch::cli
