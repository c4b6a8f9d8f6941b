#include "tools/analyze/criticality/coordinates.h"

#include <algorithm>

#include "core/text.h"
#include "core/yaml.h"
#include "tools/analyze/statistics.h"
#include "train/setup/memory.h"
#include "train/trainer.h"

namespace cinch::tools::criticality {
namespace {

// In the order of the forward pass.
constexpr std::array kLines{"embedding", "attention", "hidden", "router", "stream", "logits"};
// The most that a change may differ between the sizes.
constexpr double kFlat = 1.5;

using Changes = std::array<Estimate, CoordinateCheck::kFactors.size()>;

// A list in which each layer's value, times `factor`, stands so many times.
std::string repeated(const std::vector<int64_t>& by_layer, int64_t times, int64_t factor) {
  std::vector<int64_t> values;
  for (const int64_t value : by_layer) values.insert(values.end(), times, value * factor);
  return as_list(values);
}

// As a user would change them: the settings that are given grow, and those that follow from them follow.
std::vector<std::string> resized(const SettingsNode& tree, const model::ModelSettings& model, int64_t wider,
                                 int64_t deeper) {
  std::vector<std::string> words{fmt::format("model.width={}", model.width * wider),
                                 fmt::format("model.layers={}", model.layers() * deeper)};
  const auto grow = [&](const char* key, const std::vector<int64_t>& by_layer, int64_t alone) {
    const SettingsNode* node = tree.find(key);
    if (node == nullptr) return;
    const bool is_one = node->kind == SettingsNode::Kind::Scalar;
    words.push_back(
        fmt::format("{}={}", key, is_one ? std::to_string(alone * wider) : repeated(by_layer, deeper, wider)));
  };
  Settings given(io::DataSettings::without_lists(tree), train::RunSettings::keys());
  const auto scalar = [&](const char* key) {
    return given.has(key) && !given.is_list(key) ? given.integer(key, {}) : 0;
  };
  grow("model.widths", model.widths, 0);
  grow("model.moe.inner", model.inners, scalar("model.moe.inner"));
  if (model.kind != model::Kind::PlainMlp) grow("model.mlp_inner", model.inners, scalar("model.mlp_inner"));
  if (model.has_attention()) {
    grow("model.heads", model.heads, model.heads.front());
    grow("model.kv_heads", model.kv_heads, model.kv_heads.front());
  }
  // Heads grow in number, and keep their sizes.
  if (given.is_list("model.head_size")) words.push_back("model.head_size=" + repeated(model.head_sizes, deeper, 1));
  if (model.scaling.kind == model::Scaling::Kind::Mup) {
    words.push_back("model.scaling.width_mult=" + number_yaml(model.scaling.width_mult * static_cast<double>(wider)));
  }
  return words;
}

using Tensors = std::map<std::string, Values>;

Tensors weights_of(const train::Trainer& trainer, device::Stream& stream) {
  Tensors tensors;
  for (const train::Trainer::State& state : trainer.owned_states()) {
    if (state.name != io::kWeightsState) continue;
    const Box whole = state.parameter->shape.whole();
    ensure(state.box.cols == whole.cols, "one rank holds whole rows");
    Values& values = tensors[state.parameter->shape.name];
    values.resize(whole.size());
    stream.download(values.data() + state.box.rows.begin * whole.cols.size(), state.values);
  }
  return tensors;
}

// An expert's rows follow the routing, and so cannot be compared between two passes.
const char* line_of(const Row& row, Role role) {
  if (row.kind == Kind::Experts) return role == Role::Router ? "router" : nullptr;
  if (!row.is_branch() || is_branch_output(role)) return nullptr;
  return row.kind == Kind::Attention || role == Role::DepthKeysValues ? "attention" : "hidden";
}

using Observer = std::function<void(const char* line, Values values)>;

void observe(const Stack& stack, StackRunner& runner, const Tensors& tensors, const Observer& observer) {
  runner.set_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
    std::copy_n(tensors.at(parameter.shape.name).begin() + box.rows.begin * box.cols.size(), box.size(),
                values.begin());
  });
  runner.clear_stream();
  for (const Row& row : stack.rows) {
    runner.forward(row.unit, [&](const Parameter& matrix, const Values& output) {
      if (const char* line = line_of(row, matrix.role)) observer(line, output);
    });
    if (row.kind == Kind::Embedding) observer("embedding", runner.read_stream(row.after, row.width));
    if (row.kind == Kind::Linear) observer("hidden", runner.read_stream(row.after, row.width));
  }
  observer("stream", runner.read_stream(stack.rows.back().after, stack.rows.back().width));
  const model::UnitBuilder builder(stack.model, stack.placement);
  for (const model::ProbedUnit& probed : builder.ending()) runner.forward(probed.unit);
  const model::ProbedUnit head = builder.logits().front();
  runner.forward(head.unit);
  observer("logits", runner.read(*head.probes.logits));
}

// Of RMS changes by size: the largest over the least, which is NaN if training diverged, and their power of the size.
io::Json line_json(std::string_view name, const Changes& changes) {
  const auto [least, most] = std::ranges::minmax(changes, {}, &Estimate::mean);
  const bool is_finite = std::ranges::all_of(changes, [](const Estimate& one) { return std::isfinite(one.mean); });
  const double spread = is_finite ? most.mean / least.mean : NAN;
  const double exponent =
      std::log(changes.back().mean / changes.front().mean) / std::log(CoordinateCheck::kFactors.back());
  // Part of the logits' change is from chance overlaps of tokens, and rightly falls as one over the root of the width.
  const double limit = name == "logits" && exponent < 0 ? std::sqrt(CoordinateCheck::kFactors.back()) : kFlat;
  return {{"spread", spread}, {"exponent", exponent}, {"flat", spread <= limit}, {"changes", changes}};
}

}  // namespace

CoordinateCheck::CoordinateCheck(const SettingsNode& given, std::string axis, const Setup& setup)
    : axis_(std::move(axis)), setup_(setup) {
  const SettingsNode tree = train::with(
      train::with_device(given, setup.device.kind),
      {"parallel=null", "log=null", "optimizer.schedule=null", fmt::format("data.sequence={}", setup.shape.length),
       fmt::format("train={{steps: {0}, batch: {1}, micro_batch: {1}, precision: fp32, recompute: none}}", setup.steps,
                   setup.shape.windows)});
  const model::ModelSettings model = train::RunSettings::read(tree, 1, train::Purpose::Plan).model;
  if (!model.scaling.stds.empty()) {
    throw InputError("--coordinates: model.scaling.stds suits one size alone; set model.scaling.stds=null");
  }
  const std::vector<train::MemoryPool> pools = train::gather_pools(*setup.device.backend, setup.world);
  for (const int64_t factor : kFactors) {
    const std::vector<std::string> words =
        resized(tree, model, axis_ == "depth" ? 1 : factor, axis_ == "width" ? 1 : factor);
    const std::string size = fmt::format("--coordinates {} takes the model to {} {}", axis_, words[0], words[1]);
    try {
      runs_.push_back(train::RunSettings::read(train::with(tree, words), 1, train::Purpose::Plan));
    } catch (const InputError& error) {
      throw InputError("{}: {}", size, error.what());
    }
    train::RunSettings& run = runs_.back();
    run.data = setup.batches.settings();
    run.execution.documents = run.data.documents;
    plans_.push_back(run.choose().plan);
    // The copies of the weights and values that are compared take less than training does.
    const int64_t bytes = 2 * parallel::rank_bytes(plans_.back()).front();
    if (!train::fits(plans_.back(), {bytes}, pools)) {
      throw InputError("{}, which needs about {}; start from a smaller model.width or model.layers", size,
                       as_bytes(bytes));
    }
  }
}

std::map<std::string, double> CoordinateCheck::train_once(size_t size, int64_t draw, ProgressBar& progress) {
  train::RunSettings& run = runs_[size];
  run.loop.seed = Random(setup_.seed, "initializations").bits(draw);
  train::Trainer trainer(run, plans_[size], *setup_.batches.dataset(), setup_.device, setup_.world);
  trainer.initialize();
  const Stack stack(run.model, setup_.shape);
  StackRunner runner(stack, *setup_.device.backend);
  runner.set_batch(setup_.batches.read(0));

  std::vector<Values> before;
  observe(stack, runner, weights_of(trainer, setup_.device.backend->stream()),
          [&](const char* /*line*/, Values values) { before.push_back(std::move(values)); });
  bool diverged = false;
  for (int64_t step = 0; step < setup_.steps; ++step) {
    trainer.compute_gradients();
    diverged = trainer.update().skipped || diverged;
    progress.add(1);
  }
  std::map<std::string, Estimate> squares;
  auto earlier = before.begin();
  observe(stack, runner, weights_of(trainer, setup_.device.backend->stream()), [&](const char* line, Values values) {
    std::transform(values.begin(), values.end(), (earlier++)->begin(), values.begin(), std::minus());
    squares[line].add(mean_square(values));
  });
  std::map<std::string, double> changes;
  for (const auto& [line, square] : squares) changes[line] = diverged ? NAN : std::sqrt(square.mean);
  return changes;
}

io::Json CoordinateCheck::run(ProgressBar& progress) {
  io::Json json{{"axis", axis_}, {"steps", setup_.steps}, {"draws", setup_.draws}, {"rate", runs_[0].schedule.peak}};
  std::map<std::string, Changes> changes;
  for (size_t size = 0; size < kFactors.size(); ++size) {
    const model::ModelSettings& model = runs_[size].model;
    json["sizes"].push_back({{"factor", kFactors.at(size)},
                             {"width", model.width},
                             {"layers", model.layers()},
                             {"parameters", plans_[size].parameter_count()}});
    for (int64_t draw = 0; draw < setup_.draws; ++draw) {
      for (const auto& [line, change] : train_once(size, draw, progress)) changes[line].at(size).add(change);
    }
  }
  io::Json lines = io::Json::object();
  bool is_flat = true;
  for (const char* name : kLines) {
    // What a learning rate of zero freezes says nothing.
    if (!changes.contains(name) || std::ranges::count(changes[name], 0, &Estimate::mean) == std::ssize(kFactors))
      continue;
    lines[name] = line_json(name, changes[name]);
    is_flat = is_flat && lines[name]["flat"].get<bool>();
  }
  json.update({{"lines", lines}, {"limit", kFlat}, {"transfers", is_flat && !lines.empty()}});
  return json;
}

}  // namespace cinch::tools::criticality
