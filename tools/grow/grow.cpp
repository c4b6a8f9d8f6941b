#include "tools/grow/grow.h"

#include <omp.h>

#include <cmath>
#include <deque>

#include "core/random.h"
#include "core/text.h"
#include "device/cpu/backend.h"
#include "inference/stored_model.h"
#include "parallel/view/view.h"
#include "tools/checkpoint/reshard.h"
#include "tools/grow/growth_operators.h"
#include "tools/grow/loss.h"
#include "train/setup/resume.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokenizer.h"

namespace cinch::tools::grow {
namespace {

// Each reads through all before it.
constexpr size_t kMostOperations = 32;
// Far more would drown the weights in rounding.
constexpr double kMostNoise = 10;

// A closed log is no reason to fail.
void say(std::FILE* log, const std::string& line) { std::fprintf(log, "%s\n", line.c_str()); }

void check_request(const GrowRequest& request) {
  if (request.operations.empty()) {
    std::vector<std::string> flags;
    flags.reserve(spellings().size());
    for (const Spelling& spelling : spellings()) flags.emplace_back(spelling.flag);
    throw InputError("name what to do, with one or more of {}; see `cinch grow --help`", join(flags, ", "));
  }
  if (request.operations.size() > kMostOperations) {
    throw InputError("one command takes at most {} operations; grow the result again", kMostOperations);
  }
  if (std::isnan(request.noise) || request.noise < 0 || request.noise > kMostNoise) {
    throw InputError("--noise {}: expected a number from 0 to {}, such as 0.1", request.noise, kMostNoise);
  }
  for (const std::string& word : request.overrides) {
    if (!word.starts_with("model.") && !word.starts_with("model=")) continue;
    throw InputError("command line: {} follows from the operations; remove that override",
                     printable(word.substr(0, word.find('='))));
  }
  if (request.tokens == 0 && !request.data.empty()) {
    throw InputError("--tokens 0 measures no loss, so --data has no use; keep one of them");
  }
}

Growth apply(const Operation& operation, const SourceModel& before, double noise) {
  switch (operation.kind) {
    case Kind::Glue:
      return glue(before, operation);
    case Kind::Split:
      return split(before, operation);
    case Kind::AppendLayers:
      return append_layers(before, operation);
    case Kind::AppendUnits:
    case Kind::AppendHeads:
      return append_channels(before.architecture, operation);
    case Kind::CloneStream:
      return clone_stream(before.architecture, operation, noise);
    default:
      return clone_channels(before.architecture, operation, noise);
  }
}

GrowResult::Side side_of(const Architecture& architecture) {
  GrowResult::Side side{architecture.shape()};
  for (const auto& [name, parameter] : architecture.parameters()) side.parameters += parameter.shape.whole().size();
  return side;
}

// Layers change their names, so new values must repeat neither the run's first draws nor those of another growth.
uint64_t seed_for(uint64_t run_seed, int64_t step, const Architecture& before) {
  const Random random(run_seed, "grow " + join(before.overrides(), " "));
  return random.fork(step).bits(side_of(before).parameters);
}

LossCheck open_loss_check(const GrowRequest& request, train::RunSettings run, const inference::StoredModel& stored,
                          const io::CheckpointReader& input) {
  try {
    if ((run.data.documents || run.data.valid_documents) && !run.data.eos && stored.has_tokenizer()) {
      run.data.eos = train::end_of_document(run.data, stored.tokenizer());
    }
    return {run, request.data, request.tokens, train::manifest_for(run, input)};
  } catch (const InputError& error) {
    throw InputError("cannot measure the loss: {}. Name other data with --data, or do without by --tokens 0",
                     error.what());
  }
}

}  // namespace

GrowResult grow(const GrowRequest& request, std::FILE* log) {
  check_request(request);
  const inference::StoredModel stored(request.run);
  if (!stored.step()) {
    throw InputError("{} is an imported model, and has no checkpoint; train it for a step, and grow that run",
                     request.run.string());
  }
  const std::unique_ptr<io::CheckpointReader> input = open_to_rewrite(request.run, request.new_run);
  const io::RunPosition position = input->manifest().position;
  const SettingsNode tree = train::settings_in(*input);
  const uint64_t seed = Settings(tree, train::RunSettings::keys()).integer("train.seed", {0, INT64_MAX}, 0);

  const Architecture first(tree);
  std::vector<SourceModel> sources{{first, reader_of(*input)}};
  sources.reserve(request.operations.size() + 1);
  std::deque<Remapping> steps;
  for (const Operation& operation : request.operations) {
    const SourceModel& before = sources.back();
    steps.emplace_back(before, apply(operation, before, request.noise),
                       seed_for(seed, position.step, before.architecture));
    sources.push_back(steps.back().source());
  }
  const Architecture& last = sources.back().architecture;
  const train::RunSettings run =
      resharded_settings(*input, request.new_run, request.ranks, request.overrides, last.overrides());
  if (run.loop.threads > 0) device::cpu::use_threads(std::min(run.loop.threads, omp_get_max_threads()));
  std::optional<LossCheck> check;
  if (request.tokens > 0) check.emplace(open_loss_check(request, run, stored, *input));

  Rewrite rewrite(*input, run, request.new_run);
  GrowResult result{.step = position.step, .before = side_of(first), .after = side_of(last)};
  say(log,
      fmt::format("growing {} from {} to {} parameters ({}), for {}: {}", input->folder().string(),
                  with_commas(result.before.parameters), with_commas(result.after.parameters),
                  as_bytes(rewrite.bytes()), counted(request.ranks, "rank"), parallel::summary(rewrite.plan().layout)));
  if (check) result.before.loss = check->loss(sources.front(), log);
  const io::fs::path draft = rewrite.write(sources.back().read, log);
  if (check) {
    // From the files, so that the figure vouches for them.
    io::CheckpointReader written(draft);
    result.after.loss = check->loss({last, reader_of(written)}, log);
    result.data = check->name();
    result.sequences = check->sequences();
  }
  result.checkpoint = rewrite.publish(log);
  if (run.loop.steps <= position.step) {
    say(log, fmt::format("note: the run has reached train.steps = {}; raise that to train on", run.loop.steps));
  }
  return result;
}

}  // namespace cinch::tools::grow
