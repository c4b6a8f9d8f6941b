#include "tools/eval/evaluate.h"

#include <algorithm>

#include "core/output.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "core/transformed.h"
#include "io/data/token_formats.h"
#include "parallel/view/view.h"
#include "tools/eval/logits.h"
#include "tools/eval/token_set.h"
#include "train/tasks/task_set.h"

namespace cinch::tools {
namespace {

using distributed::together;
using train::Window;

struct EvalSets {
  std::optional<TokenSet> tokens;
  train::TaskSet tasks;
  int64_t context = 0;
  int64_t length = 0;  // Of a row.
  std::vector<std::vector<Window>> task_rows;

  int64_t rows() const { return (tokens ? tokens->sequences() : 0) + std::ssize(task_rows); }
};

// The tasks among them come before those of --task.
void sort_words(EvalRequest& request) {
  auto next_task = request.tasks.begin();
  for (const std::string& word : request.words) {
    const bool has_key = word.find('=') < word.find('/') && !io::is_present(word);
    const bool is_setting = has_key && (word.starts_with("data.") || word.starts_with("parallel."));
    if (io::is_named_json_lines(word) && !is_setting) {
      next_task = request.tasks.insert(next_task, word) + 1;
    } else {
      (has_key ? request.overrides : request.sources).push_back(word);
    }
  }
}

// The key of data.valid or data.split, if an override sets one.
std::string held_out_key(const EvalRequest& request) {
  const SettingsNode given = train::with({}, request.overrides);
  for (const char* key : {"data.valid", "data.split"}) {
    if (given.find(key) != nullptr) return key;
  }
  return "";
}

io::DataSources sources_of(const EvalRequest& request, const inference::Inference& model) {
  if (!request.sources.empty() && !held_out_key(request).empty()) {
    throw InputError("both {} and {} say what to score; keep one of them", printable(request.sources.front()),
                     held_out_key(request));
  }
  if (held_out_key(request) == "data.valid") return model.settings().data.valid;
  return transformed(request.sources, [](const auto& path) { return io::DataSource{.paths = {expand_home(path)}}; });
}

void add_tasks(const EvalRequest& request, const inference::Inference& model, io::TokenSpec tokens, EvalSets& sets) {
  const train::RunSettings& run = model.settings();
  if (request.bos >= run.model.vocab) {
    throw InputError("--bos {}: an id must be below model.vocab = {}", *request.bos, run.model.vocab);
  }
  if (request.bos) tokens.bos = request.bos;
  sets.context = tokens.context;
  for (const std::string& word : request.tasks) {
    const train::TaskSource source = train::TaskSource::parse(word);
    sets.tasks.read(source, source.word(), request.limit, tokens);
  }
}

TokenSet open_tokens(const EvalRequest& request, const inference::Inference& model,
                     const std::optional<io::Tokenizer>& tokenizer) {
  const TokenSources data(model, sources_of(request, model), tokenizer);
  TokenSet tokens(data, tokenizer, request.limit);
  tokens.scan();
  data.check_tokenizer(tokenizer, !request.tokenizer.empty());
  for (const std::string& warning : tokens.warnings()) fmt::print(stderr, "warning: {}\n", warning);
  if (!data.left_out.empty()) {
    fmt::print(stderr, "leaving out {}, such as {}; name one by itself to score it\n",
               counted(std::ssize(data.left_out), "training file"), data.left_out.front().string());
  }
  return tokens;
}

// Collective. Only rank 0 lists and scans token files.
EvalSets prepare(const EvalRequest& request, const inference::Inference& model) {
  distributed::World& world = model.world();
  EvalSets sets;
  std::optional<io::Tokenizer> tokenizer;
  together(world,
           [&] { tokenizer = tokenizer_of(model, request.overrides, request.tokenizer, !request.tasks.empty()); });
  if (request.tasks.empty() || !request.sources.empty() || !held_out_key(request).empty()) {
    on_first_rank(world, [&] { sets.tokens = open_tokens(request, model, tokenizer); });
    from_first_rank(
        world, [&] { return sets.tokens->describe(); },
        [&](const auto& described) { sets.tokens.emplace(described, model); });
    sets.context = sets.tokens->context();
  }
  if (!request.tasks.empty()) {
    // A run that recorded no start token is looked up in its training data.
    io::DataSettings data = model.settings().data;
    data.bos = on_first_rank(world, [&] { return model.stored().tokens(*tokenizer, data).bos; });
    data.names_bos = true;
    together(world, [&] {
      if (!request.logits.empty() && !sets.tokens) throw InputError("--logits is for token files, not tasks; name one");
      add_tasks(request, model, model.stored().tokens(*tokenizer, data), sets);
    });
  }

  std::vector<Window> windows = train::cut_windows(sets.tasks.passages(), sets.context);
  sets.length = sets.tokens ? sets.tokens->longest() : train::row_length_for(windows);
  for (const Window& window : windows) sets.length = std::max(sets.length, window.inputs.size());
  sets.task_rows = train::pack(std::move(windows), sets.length);
  return sets;
}

void check_finite(const Scores& scores) {
  double sum = 0;
  for (const SourceScore& source : scores.sources) sum += source.sum.nats;
  for (const train::TaskScore& task : scores.tasks) sum += task.total().nats;
  if (std::isfinite(sum)) return;
  throw distributed::SharedError(kExitFailure,
                                 "the model's losses are not finite; if its run diverged, name an earlier checkpoint");
}

Scores evaluate(const EvalRequest& request, distributed::World& world) {
  together(world, [&] {
    if (!request.logits.empty()) check_logits_file(request.logits, world.size());
  });
  inference::Inference model(request.run, request.overrides, world);
  EvalSets sets = prepare(request, model);
  // Ranks that read different files under the same name would hang.
  require_same(world, std::vector<int64_t>{sets.rows(), std::ssize(sets.task_rows), std::ssize(sets.tasks.passages())},
               "the ranks find different data; all need the same files and working directory");
  model.load({sets.length, sets.rows(), !sets.tasks.empty() || sets.tokens->has_documents()});

  Scores scores{model.stored().step(), sets.context};
  if (world.rank() == 0) {
    fmt::print(stderr, "scoring {} of {} on {} in {}: {}\n", counted(sets.rows(), "sequence"),
               counted(sets.length, "token"), train::device_name(model.settings().loop.device),
               device::precision_name(model.plan().execution.dtype), parallel::summary(model.plan().layout));
  }
  ProgressBar progress(world.rank() == 0 ? stderr : nullptr, "scored", sets.rows() * sets.length,
                       [](int64_t tokens) { return counted(tokens, "token"); });
  if (sets.tokens) scores.sources = sets.tokens->score(model, progress);
  scores.tasks = sets.tasks.score(model.executor(), world, sets.task_rows, progress);
  check_finite(scores);
  if (!request.logits.empty()) write_logits(request.logits, request.logits_sequences, *sets.tokens, model);
  return scores;
}

}  // namespace

void eval_command(EvalRequest request, distributed::World& world) {
  sort_words(request);
  const Scores scores = evaluate(request, world);
  if (world.rank() != 0) return;
  print(request.json ? scores_json(scores, request.per_example) : scores_text(scores), "the scores");
}

}  // namespace cinch::tools
