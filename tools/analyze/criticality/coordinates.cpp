#include "tools/analyze/criticality/coordinates.h"

#include <algorithm>

#include "core/text.h"
#include "core/yaml.h"
#include "train/setup/memory.h"
#include "train/trainer.h"

namespace cinch::tools::criticality {
namespace {

// In the order of the forward pass.
constexpr std::array kLines{"embedding", "attention", "hidden", "router", "stream", "logits"};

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
    const Box whole = state.part->parameter->shape.whole();
    ensure(state.part->box.cols == whole.cols, "one rank holds whole rows");
    Values& values = tensors[state.part->parameter->shape.name];
    values.resize(whole.size());
    stream.download(values.data() + state.part->box.rows.begin * whole.cols.size(), state.values);
  }
  return tensors;
}

// An expert's rows follow the routing, and so cannot be compared between two passes.
const char* line_of(const Row& row, const std::string& group) {
  if (row.kind == Kind::Experts) return group.ends_with("mlp.gate.weight") ? "router" : nullptr;
  if (!row.is_branch() || group == group_of(row.last_matrix()->shape.name)) return nullptr;
  return row.kind == Kind::Attention || group.ends_with("depth_kv.weight") ? "attention" : "hidden";
}

using Observer = std::function<void(const char* line, Values values)>;

void observe(const Stack& stack, Bench& bench, const Tensors& tensors, const Observer& observer) {
  bench.set_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
    std::copy_n(tensors.at(parameter.shape.name).begin() + box.rows.begin * box.cols.size(), box.size(),
                values.begin());
  });
  bench.clear_stream();
  for (const Row& row : stack.rows) {
    bench.forward(row.unit, [&](const std::string& group, const Values& output) {
      if (const char* line = line_of(row, group)) observer(line, output);
    });
    if (row.kind == Kind::Embedding) observer("embedding", bench.read_stream(row.after, row.width));
    if (row.kind == Kind::Linear) observer("hidden", bench.read_stream(row.after, row.width));
  }
  observer("stream", bench.read_stream(stack.rows.back().after, stack.rows.back().width));
  for (const model::ProbedUnit& step : stack.ending) bench.forward(step.unit);
  observer("logits", bench.read(*stack.ending.back().probes.logits));
}

}  // namespace

double CoordinateCheck::Line::spread() const {
  double least = INFINITY;
  double most = 0;
  for (const Estimate& change : changes) {
    if (!std::isfinite(change.mean)) return NAN;
    least = std::min(least, change.mean);
    most = std::max(most, change.mean);
  }
  return most / least;
}

// The logits' change has a part from chance overlaps of tokens, which rightly falls as one over the root of the width.
bool CoordinateCheck::Line::is_flat() const {
  return spread() <= (name == "logits" && exponent() < 0 ? std::sqrt(CoordinateChecker::kFactors.back()) : kFlat);
}

double CoordinateCheck::Line::exponent() const {
  return std::log(changes.back().mean / changes.front().mean) / std::log(CoordinateChecker::kFactors.back());
}

CoordinateChecker::CoordinateChecker(const SettingsNode& given, std::string axis, const CoordinateRequest& request,
                                     const Batches& batches, train::Device& device, distributed::World& world)
    : axis_(std::move(axis)), request_(request), batches_(batches), device_(device), world_(world) {
  const SettingsNode tree = train::with(
      given, {"parallel=null", "log=null", "optimizer.schedule=null", "device=" + device.kind,
              fmt::format("data.sequence={}", request.shape.length),
              fmt::format("train={{steps: {0}, batch: {1}, micro_batch: {1}, precision: fp32, recompute: none}}",
                          request.steps, request.shape.windows)});
  const model::ModelSettings model = train::RunSettings::read(tree, 1, train::Purpose::Plan).model;
  if (!model.scaling.stds.empty()) {
    throw InputError("--coordinates: model.scaling.stds suits one size alone; set model.scaling.stds=null");
  }
  const std::vector<train::MemoryPool> pools = train::gather_pools(*device.backend, world);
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
    run.data = batches.settings();
    run.execution.documents = run.data.documents;
    plans_.push_back(run.choose().plan);
    // The copies of the weights and values that are compared take less than training does.
    const int64_t bytes = 2 * parallel::rank_bytes(plans_.back()).front();
    if (!train::fits(run, plans_.back(), {bytes}, pools)) {
      throw InputError("{}, which needs about {}; start from a smaller model.width or model.layers", size,
                       as_bytes(bytes));
    }
  }
}

std::map<std::string, double> CoordinateChecker::train_once(size_t size, int64_t draw) {
  train::RunSettings& run = runs_[size];
  run.loop.seed = Random(request_.seed, "initializations").bits(draw);
  train::Trainer trainer(run, plans_[size], *batches_.dataset(), device_, world_);
  trainer.initialize();
  Stack::Shape shape = request_.shape;
  shape.with_ending = true;
  const Stack stack(run.model, shape);
  Bench bench(stack, *device_.backend);
  bench.set_batch(batches_.read(0));

  std::vector<Values> before;
  observe(stack, bench, weights_of(trainer, device_.backend->stream()),
          [&](const char* /*line*/, Values values) { before.push_back(std::move(values)); });
  bool diverged = false;
  for (int64_t step = 0; step < request_.steps; ++step) {
    trainer.compute_gradients();
    diverged = trainer.update().skipped || diverged;
    request_.progress();
  }
  std::map<std::string, Mean> squares;
  auto earlier = before.begin();
  observe(stack, bench, weights_of(trainer, device_.backend->stream()), [&](const char* line, Values values) {
    std::transform(values.begin(), values.end(), (earlier++)->begin(), values.begin(), std::minus());
    squares[line].add(mean_square(values));
  });
  std::map<std::string, double> changes;
  for (const auto& [line, square] : squares) changes[line] = diverged ? NAN : std::sqrt(square.estimate().mean);
  return changes;
}

CoordinateCheck CoordinateChecker::run() {
  CoordinateCheck check{axis_, request_.steps, request_.draws, runs_.front().schedule.peak};
  std::map<std::string, std::array<Mean, kFactors.size()>> means;
  for (size_t size = 0; size < kFactors.size(); ++size) {
    int64_t parameters = 0;
    for (const Parameter& parameter : plans_[size].parameters) parameters += parameter.shape.whole().size();
    check.sizes.push_back({kFactors.at(size), runs_[size].model.width, runs_[size].model.layers(), parameters});
    for (int64_t draw = 0; draw < request_.draws; ++draw) {
      for (const auto& [line, change] : train_once(size, draw)) means[line].at(size).add(change);
    }
  }
  for (const char* name : kLines) {
    if (!means.contains(name)) continue;
    CoordinateCheck::Line line{name};
    for (const Mean& mean : means[name]) line.changes.push_back(mean.estimate());
    // What a rate of zero freezes says nothing.
    const auto is_still = [](const Estimate& change) { return change.mean == 0; };
    if (!std::all_of(line.changes.begin(), line.changes.end(), is_still)) check.lines.push_back(std::move(line));
  }
  return check;
}

}  // namespace cinch::tools::criticality
