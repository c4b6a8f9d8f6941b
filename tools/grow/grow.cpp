#include "tools/grow/grow.h"

#include <fmt/ranges.h>
#include <omp.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/output.h"
#include "core/random.h"
#include "core/text.h"
#include "device/cpu/backend.h"
#include "inference/stored_model.h"
#include "io/file/json.h"
#include "parallel/view/view.h"
#include "tools/checkpoint/reshard.h"
#include "tools/grow/loss.h"
#include "train/setup/resume.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokenizer.h"

namespace cinch::tools::grow {
namespace {

constexpr int kFormat = 1;
// Each reads through all before it.
constexpr size_t kMostOperations = 32;
// Far more would drown the weights in rounding.
constexpr double kMostNoise = 10;

// A closed log is no reason to fail.
void say(const std::string& line) { std::fprintf(stderr, "%s\n", line.c_str()); }

void check_request(const GrowRequest& request) {
  if (request.operations.empty()) {
    throw InputError("name what to do, with one or more of {}; see `cinch grow --help`",
                     fmt::join(transformed(operators(), &Operator::flag), ", "));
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

// Layers change their names, so new values must repeat neither the run's first draws nor those of another growth.
uint64_t seed_for(uint64_t run_seed, int64_t step, const Architecture& before) {
  const Random random(run_seed, "grow " + join(before.overrides(), " "));
  return random.fork(step).bits(before.parameter_count());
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

// The model before or after.
struct Side {
  const char* name;
  ModelSizes shape;
  int64_t parameters = 0;
  std::optional<double> loss;
};

struct Size {
  const char* key;
  const char* label;
  int64_t Layer::*member;
};
constexpr std::array<Size, 4> kSizes{{{"widths", "width", &Layer::width},
                                      {"units", "MLP units", &Layer::units},
                                      {"heads", "heads", &Layer::heads},
                                      {"kv_heads", "key/value heads", &Layer::kv_heads}}};

std::string extent_of(const std::vector<int64_t>& values) {
  const auto [least, most] = std::ranges::minmax(values);
  return with_commas(least) + (least == most ? "" : " to " + with_commas(most));
}

std::string comparison_table(const Side& before, const Side& after) {
  std::string text;
  const auto add_row = [&](const char* label, const auto& cell) {
    text += fmt::format("{:<16}{:>18}{:>18}\n", label, cell(before), cell(after));
  };
  add_row("", [](const Side& side) { return side.name; });
  add_row("layers", [](const Side& side) { return side.shape.layers.size(); });
  for (const Size& size : kSizes) {
    if (before.shape.layers.front().*size.member == 0) continue;
    add_row(size.label, [&](const Side& side) { return extent_of(side.shape.sizes(size.member)); });
  }
  add_row("parameters", [](const Side& side) { return with_commas(side.parameters); });
  if (before.loss) add_row("loss", [](const Side& side) { return fmt::format("{:.6f}", *side.loss); });
  return text;
}

io::Json side_json(const Side& side) {
  io::Json json{{"layers", side.shape.layers.size()}, {"width", side.shape.width}};
  for (const Size& size : kSizes) json[size.key] = side.shape.sizes(size.member);
  json["parameters"] = side.parameters;
  json["loss"] = io::or_null(side.loss);
  return json;
}

// A tensor that is trained may be made of one that was frozen, and so has no state.
ReadBox with_frozen_states(io::CheckpointReader& checkpoint) {
  return [read = reader_of(checkpoint), rules = train::saved_settings(checkpoint).optimizer.tensors](
             const std::string& state, const std::string& tensor, const Box& box, std::span<float> values) {
    if (state == io::kWeightsState || !rules.freezes(tensor)) return read(state, tensor, box, values);
    std::ranges::fill(values, 0);
  };
}

}  // namespace

void grow_command(const GrowRequest& request) {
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
  std::vector<SourceModel> sources{{first, with_frozen_states(*input)}};
  for (const Operation& operation : request.operations) {
    const SourceModel& source = sources.back();
    sources.push_back(remapped(source, operation.kind.apply(source, operation),
                               seed_for(seed, position.step, source.architecture), request.noise));
  }
  const Architecture& last = sources.back().architecture;
  const train::RunSettings run =
      resharded_settings(*input, request.new_run, request.ranks, request.overrides, last.overrides());
  if (run.loop.threads > 0) device::cpu::use_threads(std::min(run.loop.threads, omp_get_max_threads()));
  std::optional<LossCheck> check;
  if (request.tokens > 0) check.emplace(open_loss_check(request, run, stored, *input));

  Rewrite rewrite(*input, run, request.new_run);
  Side before{"before", first.shape(), first.parameter_count()};
  Side after{"after", last.shape(), last.parameter_count()};
  say(fmt::format("growing {} from {} to {} parameters ({}), for {}: {}", input->folder().string(),
                  with_commas(before.parameters), with_commas(after.parameters), as_bytes(rewrite.bytes()),
                  counted(request.ranks, "rank"), parallel::summary(rewrite.plan().layout)));
  if (check) before.loss = check->loss(sources.front());
  const io::fs::path draft = rewrite.write(sources.back().read, stderr);
  if (check) {
    // From the files, so that the figure vouches for them.
    io::CheckpointReader written(draft);
    after.loss = check->loss({last, reader_of(written)});
  }
  const io::fs::path checkpoint = rewrite.commit(stderr);
  if (run.loop.steps <= position.step) {
    say(fmt::format("note: the run has reached train.steps = {}; raise that to train on", run.loop.steps));
  }

  std::string text = comparison_table(before, after);
  if (check)
    text += fmt::format("The loss is over {} of {}.\n", counted(check->sequences(), "sequence"), check->name());
  const io::Json json{{"format", kFormat},
                      {"checkpoint", checkpoint.string()},
                      {"step", position.step},
                      {"data", check ? io::Json(check->name()) : io::Json()},
                      {"sequences", check ? check->sequences() : 0},
                      {"before", side_json(before)},
                      {"after", side_json(after)}};
  print(request.json ? json.dump(-1, ' ', false, io::Json::error_handler_t::replace) + "\n" : text, "the results");
}

}  // namespace cinch::tools::grow
