#include "train/setup/length.h"

#include <algorithm>
#include <array>
#include <climits>
#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "train/setup/settings.h"

namespace cinch::train {
namespace {

constexpr std::array kLengthKeys{"train.steps", "train.tokens", "train.epochs"};
constexpr int64_t kMostTokens = int64_t{1} << 60;
constexpr const char* kScheduleStartKey = "optimizer.schedule.start";

// The token count must fit 64 bits.
int64_t most_steps(const RunSettings& run) { return std::min<int64_t>(INT32_MAX, INT64_MAX / run.batch.tokens()); }

// The first step after which the run has read `more` sequences than after `step`. That may be negative.
int64_t step_with(int64_t more, int64_t step, const RunSettings& run) {
  const BatchRamp& ramp = run.loop.ramp;
  const int64_t wanted = ramp.sequences_in(step) + more;
  Range steps{1, most_steps(run)};
  if (ramp.sequences_in(steps.end) < wanted) {
    throw InputError("{} takes over {}, the limit; lower it, or raise train.batch", run.loop.length.key(),
                     counted(steps.end, "step"));
  }
  while (!steps.empty()) {
    const int64_t middle = steps.begin + steps.size() / 2;
    steps = ramp.sequences_in(middle) < wanted ? Range{middle + 1, steps.end} : Range{steps.begin, middle};
  }
  return steps.begin;
}

int64_t steps_for_tokens(const io::RunPosition& position, const RunSettings& run) {
  const int64_t left = run.loop.length.tokens - position.tokens;
  const int64_t sequence = run.batch.sequence;
  return step_with(left / sequence + (left % sequence > 0 ? 1 : 0), position.step, run);
}

// A product such as 1.1 * 100 must not be rounded up for its last bit.
int64_t steps_for_epochs(const io::RunPosition& position, int64_t epoch_sequences, const RunSettings& run) {
  const double sequences = std::ceil(run.loop.length.epochs * static_cast<double>(epoch_sequences) * (1 - 1e-15));
  return step_with(std::llround(std::min<double>(sequences, kMostTokens)) - position.sequences, position.step, run);
}

}  // namespace

BatchRamp BatchRamp::read(Settings& settings, int64_t batch) {
  if (!settings.has("train.ramp.batch") && !settings.has("train.ramp.steps")) return {batch, batch};
  const BatchRamp ramp{batch, settings.integer("train.ramp.batch", {}), settings.integer("train.ramp.steps", {})};
  if (batch % ramp.from != 0) settings.refuse("train.ramp.batch", fmt::format("must divide train.batch = {}", batch));
  return ramp;
}

int64_t BatchRamp::sequences_after(int64_t finished) const {
  return finished >= steps ? batch : from * (1 + finished * (batch / from - 1) / steps);
}

int64_t BatchRamp::sequences_in(int64_t finished) const {
  const int64_t rises = batch / from - 1;
  int64_t multiples = finished;
  for (int64_t rise = 1; rise <= rises; ++rise)
    multiples += std::max<int64_t>(0, finished - ceil_div(rise * steps, rises));
  return multiples * from;
}

SettingsNode with_one_length(SettingsNode tree) {
  int last = INT_MIN;
  for (const char* key : kLengthKeys) last = std::max(last, tree.find(key) != nullptr ? tree.find(key)->layer : last);
  for (const std::string key : kLengthKeys) {
    if (tree.find(key) != nullptr && tree.find(key)->layer < last) tree = with(std::move(tree), {key + "=null"});
  }
  return tree;
}

void read_length(Settings& settings, bool is_required, RunSettings& run) {
  Length& length = run.loop.length;
  if (settings.has("train.tokens")) length.tokens = settings.count("train.tokens", {.max = kMostTokens});
  if (settings.has("train.epochs")) length.epochs = settings.real("train.epochs", kPositive);
  if (length.tokens > 0 && length.epochs > 0) settings.refuse("train.epochs", "train.tokens is given too; keep one");
  length.is_open = (length.tokens > 0 || length.epochs > 0) && !settings.has("train.steps");
  if (length.is_open) {
    run.loop.steps = length.tokens > 0 ? steps_for_tokens({}, run) : 1;
    return;
  }
  if (is_required && !settings.has("train.steps"))
    settings.refuse("train.steps", "pass train.steps=VALUE, train.tokens=VALUE or train.epochs=VALUE");
  run.loop.steps = settings.integer("train.steps", {.max = most_steps(run)}, 1);
}

void start_schedule_at(int64_t step, RunSettings& run) {
  if (!std::exchange(run.schedule.starts_at_branch, false)) return;
  run.schedule.lay_out(step, run.loop.steps);
  run.resolved.set(kScheduleStartKey, std::to_string(step));
}

void settle_length(const io::RunPosition& position, int64_t epoch_sequences, RunSettings& run) {
  if (run.schedule.starts_at_branch || run.schedule.start > position.step) {
    throw InputError("{} = {} is for a branch, and the run starts at step {}; remove it, or set train.resume_from",
                     kScheduleStartKey, *run.resolved.find(kScheduleStartKey), position.step);
  }
  Length& length = run.loop.length;
  if (length.tokens == 0 && length.epochs == 0) return;
  if (length.epochs > 0 && epoch_sequences == 0 && length.is_open)
    throw InputError("train.epochs needs the data; leave it out here, and give it to `cinch train`");
  const int64_t steps = length.tokens > 0     ? steps_for_tokens(position, run)
                        : epoch_sequences > 0 ? steps_for_epochs(position, epoch_sequences, run)
                                              : run.loop.steps;
  if (!std::exchange(length.is_open, false) && steps != run.loop.steps) {
    throw InputError("train.steps is {}, but {} = {} comes to {}; keep one of them", run.loop.steps, length.key(),
                     *run.resolved.find(length.key()), counted(steps, "step"));
  }
  run.loop.steps = steps;
  run.schedule.lay_out(run.schedule.start, steps);
  run.resolved.set("train.steps", std::to_string(steps));
  mark_as_planned("train.steps", run.resolved);
}

}  // namespace cinch::train
