#include "train/self_test/miniature.h"

#include <algorithm>
#include <functional>
#include <map>
#include <set>
#include <string>

#include "core/random.h"
#include "model/layers/context.h"
#include "model/model.h"
#include "train/self_test/arena.h"

namespace cinch::train {
namespace {

using device::Tensor;
using model::ModelSettings;
using model::Unit;

constexpr int64_t kMiniatureSequences = 2;
constexpr int64_t kMostUnitBytes = 128 << 20;
// A size keeps its remainder by this, which decides between aligned and unaligned kernels.
constexpr int64_t kKeptMultiple = 8;
// cuDNN has kernels for heads of each multiple of this.
constexpr int64_t kHeadKernelStep = 64;

// For sizes of up to `largest`.
int64_t shrunk(int64_t size, int64_t largest, int64_t extent) {
  return ceil_div(size / kKeptMultiple, ceil_div(largest, extent)) * kKeptMultiple + size % kKeptMultiple;
}

// The layers stay, since a design may treat some of them differently.
ModelSettings shrunk(ModelSettings model, int64_t extent, int64_t sequence) {
  const int64_t widest = std::max(model.width, std::ranges::max(model.widths));
  const int64_t largest_inner = model.kind == model::Kind::PlainMlp ? widest : std::ranges::max(model.inners);
  model.vocab = shrunk(model.vocab, model.vocab, extent);
  model.width = shrunk(model.width, widest, extent);
  for (int64_t& width : model.widths) width = shrunk(width, widest, extent);
  for (int64_t& inner : model.inners) inner = shrunk(inner, largest_inner, extent);
  for (int64_t& window : model.windows) window = std::min(window, ceil_div(sequence, 3));
  for (int64_t layer = 0; model.has_attention() && layer < model.layers(); ++layer) {
    const int64_t group = std::min<int64_t>(model.heads[layer] / model.kv_heads[layer], 2);
    model.kv_heads[layer] = std::min<int64_t>(model.kv_heads[layer], 2);
    model.heads[layer] = group * model.kv_heads[layer];
  }
  return model;
}

// A plan of cuDNN's takes a second to build, so a rank takes one head size for each of its kernels.
std::set<int> layers_for_heads(const ModelSettings& model, const model::Execution& execution, int rank) {
  std::map<int64_t, std::map<int64_t, int, std::greater<>>> by_kernel;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const int64_t size = round_up(model.head_sizes[layer], execution.head_multiple());
    by_kernel[ceil_div(size, kHeadKernelStep)].try_emplace(size, layer);
  }
  std::set<int> layers;
  for (const auto& [kernel, by_size] : by_kernel)
    layers.insert(std::next(by_size.begin(), rank % std::ssize(by_size))->second);
  return layers;
}

// Units with the same one run the same kernels, head sizes apart.
std::string signature_of(const ModelSettings& model, const Unit& unit) {
  std::string signature = unit.layer >= 0 && model.widths[unit.layer] % kKeptMultiple != 0 ? "unaligned" : "";
  if (unit.layer >= 0 && unit.position % 2 == 0 && model.windows[unit.layer] > 0) signature += " window";
  for (const auto* phases : {&unit.forward, &unit.backward, &unit.weight_gradient}) {
    for (const model::Phase& phase : *phases) signature.append(" ").append(phase.name);
  }
  return signature;
}

std::vector<Unit> sample_units(const ModelSettings& model, const model::Placement& placement, int rank) {
  std::vector<Unit> all = model::build_units(model, placement);
  const std::set<int> layers = layers_for_heads(model, placement.execution, rank);
  std::set<std::string> seen;
  for (const Unit& unit : all) {
    if (layers.contains(unit.layer)) seen.insert(signature_of(model, unit));
  }
  std::vector<Unit> units;
  for (Unit& unit : all) {
    if (layers.contains(unit.layer) || seen.insert(signature_of(model, unit)).second) units.push_back(std::move(unit));
  }
  return units;
}

// Within a stage, a unit's residual add runs inside the next one's norm. Here that is its own, run a second time.
void add_fused_norm(Unit& unit) {
  if (unit.forward.empty()) return;
  model::Phase fused = unit.forward.front();
  const model::Phase& last = unit.forward.back();
  if (fused.compute() == nullptr || last.compute() == nullptr) return;
  const std::optional<float> scale = last.compute()->residual_scale;
  if (!scale || !fused.compute()->with_residual) return;
  fused.operands.insert(fused.operands.end(), last.operands.begin(), last.operands.end());
  fused.work = model::Compute{fused.compute()->with_residual(*scale)};
  unit.forward.insert(unit.forward.begin() + 1, std::move(fused));
}

// Two steps, the second from the state that the first leaves.
void add_optimizer_steps(Unit& unit, const optim::OptimizerSettings& optimizer, const Parameter& parameter) {
  const int64_t values = parameter.shape.whole().size();
  const model::Ref gradient = unit.statistics(values, 1);
  const model::Ref squared_norm = unit.statistics(1, 1);
  std::vector<model::Ref> operands{unit.statistics(values, 1), gradient, unit.buffer(values, 1), squared_norm};
  for (size_t state = 0; state < optimizer.state_names(parameter).size(); ++state)
    unit.forward.push_back(model::zero_phase(operands.emplace_back(unit.statistics(values, 1))));
  unit.forward.push_back(model::phase("sum_losses", &device::Stream::sum_values, squared_norm, gradient));
  unit.forward.push_back(model::zero_phase(squared_norm));
  unit.forward.push_back(model::phase("sum_squares", &device::Stream::sum_squares, squared_norm, gradient));
  for (const int64_t update : {1, 2}) {
    const auto step = [=, rule = optim::rule_for(optimizer, parameter)](const model::Pass& pass,
                                                                        std::span<const Tensor> t) {
      const optim::Trainable weights{t[0], t[1], t[2].dtype == t[0].dtype ? Tensor{} : t[2], t[3], t.subspan(4)};
      optim::take_step(pass.stream, optimizer, rule, weights, 1, update);
      if (rule.kind == optim::OptimizerSettings::Kind::Muon) optim::finish_muon_step(pass.stream, rule, weights, 1);
    };
    unit.forward.push_back(model::list_phase("step", operands, step));
  }
}

Unit optimizer_unit(const optim::OptimizerSettings& optimizer, const model::Placement& placement, int64_t extent) {
  Unit unit{.name = "the optimizer", .placement = placement};
  const Parameter vector{.shape = {"", {extent - 1, extent - 1}}};
  Parameter hidden = vector;
  hidden.hidden_matrices = 1;
  add_optimizer_steps(unit, optimizer, hidden);
  if (optimizer.kind_for(vector) != optimizer.kind_for(hidden)) add_optimizer_steps(unit, optimizer, vector);
  return unit;
}

// The first sequence has more documents than one call of cuDNN takes, and the second two long ones.
parallel::TokenBatch sample_batch(int64_t vocab, const model::Placement& placement) {
  const int64_t sequence = placement.sequence;
  const auto [early, late] = model::context_chunks(sequence, placement.context_size, placement.context_rank);
  const Random random(0, "the self-test's tokens");
  parallel::TokenBatch batch;
  int32_t position = 0;
  for (int64_t t = 0; t < kMiniatureSequences * sequence; ++t) {
    const Random own = random.fork(t);
    const bool starts = t % sequence == 0 || (t < sequence ? own.bits(2) % 3 == 0 : t == sequence + sequence / 3);
    position = starts ? 0 : position + 1;
    if (!early.contains(t % sequence) && !late.contains(t % sequence)) continue;
    batch.tokens.push_back(static_cast<int32_t>(own.bits(0) % vocab));
    batch.targets.push_back(t % 7 == 3 ? device::kMasked : static_cast<int32_t>(own.bits(1) % vocab));
    batch.positions.push_back(position);
  }
  return batch;
}

}  // namespace

Miniature make_miniature(const RunSettings& run, MiniatureSize size, int rank) {
  model::Execution execution = run.execution;
  execution.norms = false;  // They take no kernel of their own.
  const model::Placement placement{.execution = execution,
                                   .tokens = kMiniatureSequences * size.sequence / size.context,
                                   .sequence = size.sequence,
                                   .context_rank = rank % size.context,
                                   .context_size = size.context};
  const auto is_too_large = [](const Unit& unit) { return ArenaLayout(unit).bytes > kMostUnitBytes; };
  for (int64_t extent = size.extent;; extent /= 2) {
    const ModelSettings model = shrunk(run.model, extent, size.sequence);
    std::vector<Unit> units = sample_units(model, placement, rank);
    if (extent > kKeptMultiple && std::ranges::any_of(units, is_too_large)) continue;
    for (Unit& unit : units) add_fused_norm(unit);
    units.push_back(optimizer_unit(run.optimizer, placement, size.extent));
    return {std::move(units), sample_batch(model.vocab, placement)};
  }
}

}  // namespace cinch::train
