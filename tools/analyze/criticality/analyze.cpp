#include "tools/analyze/criticality/analyze.h"

#include <algorithm>

#include "core/progress_bar.h"
#include "core/text.h"
#include "device/cpu/backend.h"
#include "inference/inference.h"
#include "io/checkpoint/safetensors.h"
#include "io/file/replace.h"
#include "model/model.h"
#include "tools/analyze/criticality/results.h"
#include "tools/analyze/criticality/view.h"
#include "tools/analyze/results_folder.h"
#include "tools/analyze/windows.h"
#include "train/setup/initial_weights.h"
#include "train/setup/memory.h"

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
  return train::RunSettings::read(needs_gpu ? train::with(tree, {"device=cuda"}) : tree, std::nullopt,
                                  train::Purpose::Plan);
}

Stack::Shape shape_for(const Request& request, int64_t sequence) {
  const Stack::Shape shape{request.windows.value_or(4), request.length.value_or(std::min<int64_t>(64, sequence))};
  if (shape.windows * shape.length > kMostTokens) {
    throw InputError("--windows {} of --length {} are over the limit of {} tokens; lower one", shape.windows,
                     shape.length, with_commas(kMostTokens));
  }
  return shape;
}

Findings predictions(const Request& request, const train::RunSettings& run, const Stack::Shape& shape) {
  Findings findings{.path = request.common.run, .run = run, .stack = Stack(run.model, shape)};
  findings.predicted = predict(findings.stack);
  return findings;
}

std::string as_blocks(int64_t count) { return counted(count, "block"); }
std::string as_steps(int64_t count) { return counted(count, "step"); }

// Runs `work` with trials that show their progress.
template <typename Work>
auto metered(const char* verb, Trials trials, const Stack& stack, std::FILE* log, const Work& work) {
  ProgressBar progress(log, verb, trials.count * std::ssize(stack.rows), as_blocks);
  trials.progress = [&] { progress.add(1); };
  return work(trials);
}

// The streams that a pass keeps, and those of tuning's draws, are what grows with the flags.
void check_memory(const Stack& stack, int64_t streams, const device::Backend& backend, distributed::World& world) {
  double values = 0;
  for (const Row& row : stack.rows)
    values += static_cast<double>(row.width * (stack.rows.back().after.averaged ? 4 : 1));
  for (const Bench::Term& term : stack.rows.back().after.all)
    values += static_cast<double>((streams + 3) * term.cols.size());
  double buffers = 0;
  for (const Row& row : stack.rows) {
    double own = 0;
    for (const model::Buffer& buffer : row.unit.buffers) own += static_cast<double>(buffer.box.size());
    buffers = std::max(buffers, own);
  }
  const double bytes = device::kF32Bytes * (values * static_cast<double>(stack.placement.tokens) + buffers);
  const int64_t free = train::gather_pools(backend, world).front().free_bytes;
  if (bytes <= static_cast<double>(free)) return;
  throw InputError("the measurement needs {}, and {} are free; lower --windows, --length or --draws",
                   as_bytes(static_cast<int64_t>(bytes)), as_bytes(free));
}

void add_measurements(Findings& findings, device::Backend& backend, const Trials& trials, std::FILE* log) {
  const Stack& stack = findings.stack;
  findings.measured =
      metered("measured", trials, stack, log, [&](const Trials& own) { return measure(stack, backend, own); });
  if (trials.stored) return;
  std::vector<double> added;
  added.reserve(findings.measured.size());
  for (const Measurement& row : findings.measured) added.push_back(row.added.mean);
  findings.predicted = predict(stack, added);
}

std::vector<std::string> file_names() {
  std::vector<std::string> names{kCriticalityFile};
  for (const std::string& name : criticality_picture_names()) names.push_back(name + ".svg");
  return names;
}

std::string conclude(const Request& request, const Findings& findings, const std::optional<ResultsFolder>& folder) {
  std::string json = findings_json(findings);
  if (folder) {
    folder->create();
    folder->remove_results();
    io::write_atomically(folder->path() / kCriticalityFile, json);
    for (const auto& [name, svg] : criticality_pictures(json))
      io::write_atomically(folder->path() / (name + ".svg"), svg);
  }
  if (request.common.json) return json;
  return text_of(criticality_view(json)) + (folder ? fmt::format("\nwrote {}\n", folder->path().string()) : "");
}

void check_tuning(const Request& request, const model::ModelSettings& model) {
  const fs::path file = expand_home(request.tune);
  io::check_replaceable("--tune", file, kTunedMark);
  if (io::is_present(file) && !request.common.force) {
    throw InputError("--tune {}: it exists; name another, or replace it with --force", request.tune);
  }
  if (std::ssize(model::tensors_of(model)) > kMostTunedTensors) {
    throw InputError("--tune: a settings file holds the deviations of {} tensors at most; lower model.moe.experts",
                     with_commas(kMostTunedTensors));
  }
  if (model.kind == model::Kind::PlainMlp && model.skip >= 1) {
    throw InputError("--tune: no scale is critical at model.skip = {}; lower it", model.skip);
  }
}

// A model that is yet to be trained, on its device.
class Workshop {
 public:
  Workshop(const Request& request, const SettingsNode& tree, const train::RunSettings& run, distributed::World& world,
           std::FILE* log)
      : request_(request),
        tree_(tree),
        run_(run),
        world_(world),
        log_(log),
        shape_(shape_for(request, run.data.sequence)),
        batches_(run, request.common.sources, shape_, request.common.seed),
        trials_{.count = request.draws.value_or(kUsualDraws),
                .seed = static_cast<uint64_t>(request.common.seed),
                .batch = [this](int64_t index) { return batches_.read(index); }} {
    shape_.documents = batches_.settings().documents;
    batches_.read(0);  // Finds a bad token before the work begins.
    const std::vector<train::Affinity> affinities = train::gather_affinities(world);
    const train::EarlySettings early = train::EarlySettings::read(tree);
    device_ = train::open_device(early.device, early.deterministic, affinities, world);
    device::cpu::use_threads(train::choose_threads(affinities, 0, run.loop.threads).count);
    if (!run.model.init_from.empty()) open_weights();
    prepare_checks();
    if (request.measure || !request.tune.empty()) {
      check_memory(Stack(run.model, shape_), request.tune.empty() ? 0 : trials_.count, *device_.backend, world);
    }
  }

  Findings run() {
    Findings findings = request_.tune.empty() ? predictions(request_, run_, shape_) : tuned();
    const bool measures = request_.measure || findings.tuning;
    findings.method = {file_.has_value(), measures ? trials_.count : 0, batches_.name(), device_.kind, trials_.seed};
    if (measures) add_measurements(findings, *device_.backend, trials_, log_);
    if (checkers_.empty()) return findings;
    ProgressBar progress(log_, "trained",
                         std::ssize(checkers_) * std::ssize(CoordinateChecker::kFactors) * check_.draws * check_.steps,
                         as_steps);
    check_.progress = [&] { progress.add(1); };
    for (CoordinateChecker& checker : checkers_) findings.checks.push_back(checker.run());
    return findings;
  }

 private:
  void open_weights() {
    if (!request_.tune.empty() || !request_.coordinates.empty()) {
      throw InputError("--tune and --coordinates draw the weights; set model.init_from=null");
    }
    train::check_weights_fit(file_.emplace(run_.model.init_from), run_.model, run_.resolved);
    train::check_within_window(run_.resolved, "--length", shape_.length);
    trials_.stored = [this](const Parameter& parameter, const Box& box, std::span<float> values) {
      file_->read(parameter.shape, box, values);
    };
  }

  void prepare_checks() {
    if (!request_.coordinates.empty() && batches_.dataset() == nullptr) {
      throw InputError("--coordinates trains, and so needs data; name a file of text or tokens, or set data.train");
    }
    check_ = {shape_, request_.steps, request_.draws.value_or(kUsualCheckDraws), trials_.seed};
    checkers_.reserve(request_.coordinates.size());
    for (const char* axis : {"width", "depth", "both"}) {
      if (std::count(request_.coordinates.begin(), request_.coordinates.end(), axis) == 0) continue;
      checkers_.emplace_back(tree_, axis, check_, batches_, device_, world_);
    }
  }

  // What follows is of the file's own text, as training will read it.
  Findings tuned() {
    const Stack stack(run_.model, shape_);
    Tuning tuning = metered("tuned", trials_, stack, log_,
                            [&](const Trials& own) { return tune(stack, *device_.backend, own, request_.added); });
    const std::string yaml = tuned_settings(tree_, run_, tuning);
    Findings findings = predictions(request_, read_run(parse_settings(yaml, request_.tune)), shape_);
    io::write_atomically(expand_home(request_.tune), yaml);
    findings.tuning = std::move(tuning);
    findings.tuned_file = request_.tune;
    return findings;
  }

  const Request& request_;
  const SettingsNode& tree_;
  const train::RunSettings& run_;
  distributed::World& world_;
  std::FILE* log_;
  Stack::Shape shape_;
  Batches batches_;
  Trials trials_;
  train::Device device_;
  std::optional<io::SafetensorsReader> file_;
  CoordinateRequest check_;
  std::vector<CoordinateChecker> checkers_;
};

}  // namespace

std::string analyze_settings(const Request& request, const SettingsNode& tree, distributed::World& world,
                             std::FILE* log) {
  const train::RunSettings run = read_run(tree);
  std::optional<ResultsFolder> folder;
  if (!request.common.output.empty())
    folder.emplace(expand_home(request.common.output), file_names(), request.common.force);
  if (!request.tune.empty()) check_tuning(request, run.model);
  if (!request.measure && request.tune.empty() && request.coordinates.empty()) {
    return conclude(request, predictions(request, run, {}), folder);
  }
  Workshop workshop(request, tree, run, world, log);
  if (folder) folder->create();
  return conclude(request, workshop.run(), folder);
}

std::string analyze_stored(const Request& request, distributed::World& world, std::FILE* log) {
  inference::Inference model(request.common.run, request.common.overrides, world);
  inference::StoredModel& stored = model.stored();
  depth::Windows windows(model, request.common);
  Stack::Shape shape = shape_for(request, std::min(stored.sequence(), windows.most_tokens()));
  shape.documents = windows.has_documents();
  train::check_within_window(stored.model_keys(), "--length", shape.length);
  if (shape.length > windows.most_tokens()) {
    throw InputError("--length {}: {} holds windows of {} at most", shape.length, windows.name(),
                     windows.most_tokens());
  }
  const std::optional<ResultsFolder> folder(std::in_place,
                                            request.common.output.empty()
                                                ? usual_results_folder(request.common.run, stored.step())
                                                : expand_home(request.common.output),
                                            file_names(), request.common.force);

  Trials trials{.count = request.draws.value_or(kUsualDraws), .seed = static_cast<uint64_t>(request.common.seed)};
  trials.stored = [&](const Parameter& parameter, const Box& box, std::span<float> values) {
    stored.read(parameter.shape, box, values);
  };
  const std::vector<int64_t> starts = windows.starts(trials.count * shape.windows, shape.length);
  trials.batch = [&](int64_t index) {
    Batch batch;
    for (const int64_t start : std::span(starts).subspan(index * shape.windows, shape.windows)) {
      const depth::Passage passage = windows.read(start, shape.length);
      batch.tokens.insert(batch.tokens.end(), passage.tokens.begin(), passage.tokens.end());
      batch.positions.insert(batch.positions.end(), passage.positions.begin(), passage.positions.end());
    }
    return batch;
  };
  for (int64_t index = 0; index < trials.count; ++index)
    trials.batch(index);  // Finds a bad token before the work begins.

  Findings findings =
      predictions(request, read_run(train::with(stored.settings(), {"parallel=null", "train.recompute=null"})), shape);
  findings.step = stored.step();
  findings.method = {true, trials.count, windows.name(), model.settings().loop.device, trials.seed};
  check_memory(findings.stack, 0, model.backend(), world);
  folder->create();
  add_measurements(findings, model.backend(), trials, log);
  return conclude(request, findings, folder);
}

}  // namespace cinch::tools::criticality
