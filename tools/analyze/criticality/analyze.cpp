#include <algorithm>
#include <memory>

#include "core/parse_number.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "core/transformed.h"
#include "inference/inference.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/atomic_output.h"
#include "model/model.h"
#include "tools/analyze/command.h"
#include "tools/analyze/criticality/coordinates.h"
#include "tools/analyze/criticality/results.h"
#include "tools/analyze/results_folder.h"
#include "tools/analyze/view.h"
#include "tools/analyze/windows.h"
#include "train/setup/initial_weights.h"

namespace cinch::tools::criticality {
namespace {

namespace fs = io::fs;

constexpr int64_t kUsualDraws = 16;
constexpr int64_t kUsualCheckDraws = 4;
constexpr int64_t kMostTokens = 1 << 16;
// A settings file holds 1 MiB.
constexpr int64_t kMostTunedTensors = 12'000;

// Settings for a GPU can be analysed anywhere.
train::RunSettings read_run(const SettingsNode& tree) {
  const bool needs_gpu = tree.find("log.profile") != nullptr;
  train::EarlySettings::read(tree);
  return train::RunSettings::read(needs_gpu ? train::with_device(tree, train::DeviceKind::Cuda) : tree, std::nullopt,
                                  train::Purpose::Plan);
}

std::optional<int64_t> one_count(const char* flag, const std::vector<std::string>& words) {
  if (words.empty()) return std::nullopt;
  const std::string text = join(words, ",");
  const int64_t count = parse_number<int64_t>(text).value_or(0);
  if (count < 1 || count > kMostTokens) {
    throw InputError("{} {}: for criticality, give one whole number from 1 to {}", flag, printable(text), kMostTokens);
  }
  return count;
}

Stack::Shape shape_for(const AnalyzeRequest& request, int64_t sequence) {
  const Stack::Shape shape{one_count("--windows", request.windows).value_or(4),
                           one_count("--length", request.lengths).value_or(std::min<int64_t>(64, sequence))};
  if (shape.windows * shape.length > kMostTokens) {
    throw InputError("--windows {} of --length {} are over the limit of {} tokens; lower one", shape.windows,
                     shape.length, with_commas(kMostTokens));
  }
  return shape;
}

Results predictions(const AnalyzeRequest& request, const train::RunSettings& run, const Stack::Shape& shape) {
  return {.path = request.run, .run = run, .stack = Stack(run.model, shape)};
}

// The streams that a pass keeps, and those of tuning's draws, are what grows with the flags.
void check_memory(const Stack& stack, int64_t streams, const device::Backend& backend) {
  double values = 0;
  for (const Row& row : stack.rows)
    values += static_cast<double>(row.width * (stack.rows.back().after.averaged ? 4 : 1));
  for (const StackRunner::Term& term : stack.rows.back().after.all)
    values += static_cast<double>((streams + 3) * term.cols.size());
  double buffers = 0;
  for (const Row& row : stack.rows) {
    double own = 0;
    for (const model::Buffer& buffer : row.unit.buffers) own += static_cast<double>(buffer.box.size());
    buffers = std::max(buffers, own);
  }
  const double bytes = device::kF32Bytes * (values * static_cast<double>(stack.placement.tokens) + buffers);
  const int64_t free = backend.info().free_bytes.value_or(INT64_MAX);
  if (bytes <= static_cast<double>(free)) return;
  throw InputError("the measurement needs {}, and {} are free; lower --windows, --length or --draws",
                   as_bytes(static_cast<int64_t>(bytes)), as_bytes(free));
}

void add_measurements(Results& results, device::Backend& backend, const Trials& trials) {
  results.measured = measure(results.stack, backend, trials);
  results.is_stored = trials.stored != nullptr;
  if (results.is_stored) return;
  const auto added = transformed(results.measured, [](const Measurement& row) { return row.added.mean; });
  results.predicted = predict(results.stack, added);
}

io::Json method_json(const Trials& trials, bool measures, const Stack::Shape& shape, const std::string& data,
                     train::DeviceKind device) {
  return {{"weights", trials.stored ? "stored" : "drawn"},
          {"draws", measures ? trials.count : 0},
          {"windows", shape.windows},
          {"length", shape.length},
          {"data", data},
          {"seed", trials.seed},
          {"device", train::device_name(device)}};
}

std::string conclude(const AnalyzeRequest& request, const Results& results, ResultsFolder* folder) {
  std::string text = results_json(results);
  const io::Json json = io::parse_json(text);
  if (folder != nullptr) folder->write(text, criticality_pictures(json));
  if (request.json) return text;
  return text_of(criticality_view(json)) +
         (folder != nullptr ? fmt::format("\nwrote {}\n", folder->path().string()) : "");
}

void check_tuning(const AnalyzeRequest& request, const model::ModelSettings& model) {
  const fs::path file = expand_home(request.tune);
  io::check_replaceable("--tune", file, kTunedMark);
  if (io::is_present(file) && !request.force) {
    throw InputError("--tune {}: it exists; name another, or replace it with --force", request.tune);
  }
  if (std::ssize(model::tensors_of(model)) > kMostTunedTensors) {
    throw InputError(
        "--tune: a settings file holds the standard deviations of {} tensors at most; lower model.moe.experts",
        with_commas(kMostTunedTensors));
  }
  if (model.kind == model::Kind::PlainMlp && model.skip >= 1) {
    throw InputError("--tune: no scale is critical at model.skip = {}; lower it", model.skip);
  }
}

parallel::ReadWeights initial_weights(const AnalyzeRequest& request, const train::RunSettings& run) {
  if (!request.tune.empty() || !request.coordinates.empty()) {
    throw InputError("--tune and --coordinates draw the weights; set model.init_from=null");
  }
  const auto file = std::make_shared<io::SafetensorsReader>(run.model.init_from);
  train::check_weights_fit(*file, run.model);
  return [file](const Parameter& parameter, const Box& box, std::span<float> values) {
    file->read(parameter.shape, box, values);
  };
}

// Of a model that is yet to be trained, on its device. All input is checked before the folder is made.
Results run_trials(const AnalyzeRequest& request, const SettingsNode& tree, const train::RunSettings& run,
                   const ResultsFolder* folder, distributed::World& world) {
  Stack::Shape shape = shape_for(request, run.data.sequence);
  const Batches batches(run, request.sources, shape, request.seed);
  batches.read(0);  // Finds a bad token before the work begins.
  const train::EarlySettings early = train::EarlySettings::read(tree);
  train::Device device = train::open_device(early.device, early.deterministic, world);
  device.use_threads(0, run.loop.threads);
  shape.execution = {.on_gpu = device.gpu != nullptr, .documents = batches.settings().documents};

  Trials trials{.count = request.draws.value_or(kUsualDraws), .seed = static_cast<uint64_t>(request.seed)};
  trials.batch = [&](int64_t index) { return batches.read(index); };
  if (!run.model.init_from.empty()) trials.stored = initial_weights(request, run);

  if (!request.coordinates.empty() && batches.dataset() == nullptr) {
    throw InputError("--coordinates trains, and so needs data; name a file of text or tokens, or set data.train");
  }
  const int64_t check_draws = request.draws.value_or(kUsualCheckDraws);
  const CoordinateCheck::Setup setup{shape, request.steps, check_draws, trials.seed, batches, device, world};
  std::vector<CoordinateCheck> checks;
  for (const char* axis : {"width", "depth", "both"}) {
    if (std::ranges::count(request.coordinates, axis) > 0) checks.emplace_back(tree, axis, setup);
  }

  Results results = predictions(request, run, shape);
  const bool measures = request.measure || !request.tune.empty();
  if (measures) check_memory(results.stack, request.tune.empty() ? 0 : trials.count, *device.backend);
  if (folder != nullptr) folder->create();
  if (!request.tune.empty()) {
    Tuning tuning = tune(results.stack, *device.backend, trials, request.added);
    const std::string yaml = tuned_settings(tree, run, tuning);
    // What follows is of the file's own text, as training will read it.
    results = predictions(request, read_run(parse_settings(yaml, request.tune)), shape);
    io::write_atomically(expand_home(request.tune), yaml);
    results.tuning = std::move(tuning);
    results.tuned_file = request.tune;
  }
  results.method = method_json(trials, measures, shape, batches.name(), device.kind);
  if (measures) add_measurements(results, *device.backend, trials);
  if (checks.empty()) return results;
  const int64_t steps = std::ssize(checks) * std::ssize(CoordinateCheck::kFactors) * check_draws * request.steps;
  ProgressBar progress(stderr, "trained", steps, [](int64_t count) { return counted(count, "step"); });
  for (CoordinateCheck& check : checks) results.coordinate_checks.push_back(check.run(progress));
  return results;
}

}  // namespace

std::string analyze_settings(const AnalyzeRequest& request, const SettingsNode& tree, distributed::World& world) {
  const train::RunSettings run = read_run(tree);
  std::unique_ptr<ResultsFolder> folder;
  if (!request.output.empty()) {
    folder = std::make_unique<ResultsFolder>(request, std::nullopt, kCriticalityFile, criticality_picture_names());
  }
  if (!request.tune.empty()) check_tuning(request, run.model);
  if (request.runs_trials())
    return conclude(request, run_trials(request, tree, run, folder.get(), world), folder.get());
  if (folder) folder->create();
  return conclude(request, predictions(request, run, {}), folder.get());
}

std::string analyze_stored(const AnalyzeRequest& request, distributed::World& world) {
  inference::Inference model(request.run, request.overrides, world);
  inference::StoredModel& stored = model.stored();
  const Windows windows(model, request);
  Stack::Shape shape = shape_for(request, std::min(stored.sequence(), windows.most_tokens()));
  shape.execution = {.on_gpu = model.settings().execution.on_gpu, .documents = windows.has_documents()};
  if (shape.length > windows.most_tokens()) {
    throw InputError("--length {}: {} holds windows of {} at most", shape.length, windows.name(),
                     windows.most_tokens());
  }
  ResultsFolder folder(request, stored.step(), kCriticalityFile, criticality_picture_names());

  Trials trials{.count = request.draws.value_or(kUsualDraws), .seed = static_cast<uint64_t>(request.seed)};
  trials.stored = [&](const Parameter& parameter, const Box& box, std::span<float> values) {
    stored.read(parameter.shape, box, values);
  };
  trials.batch = [&](int64_t index) {
    return windows.read(Range{index, index + 1}.scaled(shape.windows), shape.length);
  };
  // Finds a bad token before the work begins.
  for (int64_t index = 0; index < trials.count; ++index) trials.batch(index);

  Results results =
      predictions(request, read_run(train::with(stored.settings(), {"parallel=null", "train.recompute=null"})), shape);
  results.step = stored.step();
  results.method = method_json(trials, true, shape, windows.name(), model.settings().loop.device);
  check_memory(results.stack, 0, model.backend());
  folder.create();
  add_measurements(results, model.backend(), trials);
  return conclude(request, results, &folder);
}

}  // namespace cinch::tools::criticality
