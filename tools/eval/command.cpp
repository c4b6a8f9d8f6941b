#include "tools/eval/command.h"

#include "core/output.h"
#include "io/data/token_formats.h"
#include "io/file/files.h"
#include "train/setup/config_file.h"

namespace cinch::tools {
namespace {

// A path may hold '=', as in split=test/part.jsonl.
TaskName task_named(const std::string& word) {
  const size_t equals = word.find('=');
  if (equals == std::string::npos || io::is_present(word)) return {"", word};
  return {word.substr(0, equals), word.substr(equals + 1)};
}

EvalRequest request_of(const EvalArguments& arguments) {
  EvalRequest request = arguments.request;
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
  request.presets = train::presets_folder() / "tasks";
  return request;
}

}  // namespace

void eval_command(const EvalArguments& arguments, distributed::World& world) {
  const Scores scores = evaluate(request_of(arguments), world, stderr);
  if (world.rank() != 0) return;
  print(arguments.json ? scores_json(scores, arguments.per_example) : scores_text(scores), "the scores");
}

}  // namespace cinch::tools
