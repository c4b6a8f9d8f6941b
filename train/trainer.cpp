#include "train/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "device/experts.h"
#include "io/checkpoint/safetensors.h"
#include "train/setup/resume.h"

namespace cinch::train {
namespace {

using optim::Trainable;

std::vector<std::string> stored_states(const optim::OptimizerSettings& optimizer) {
  std::vector<std::string> states = optimizer.state_names();
  states.insert(states.begin(), io::kWeightsState);
  return states;
}

// From the routers' sums over a step of `micro_batches` on all replicas: a row of device::kRouterSums + E per layer.
io::ExpertMetrics summarize_routers(std::span<const float> sums, int64_t experts, int64_t micro_batches) {
  const int64_t cols = device::kRouterSums + experts;
  const int64_t layers = std::ssize(sums) / cols;
  io::ExpertMetrics metrics;
  for (int64_t layer = 0; layer < layers; ++layer) {
    const std::span<const float> row = sums.subspan(layer * cols, cols);
    const std::vector<int64_t>& load = metrics.load.emplace_back(row.begin() + device::kRouterSums, row.end());
    const double mean = std::accumulate(load.begin(), load.end(), 0.0) / static_cast<double>(experts);
    metrics.aux_loss += row[0] / static_cast<double>(micro_batches);
    metrics.router_entropy += row[1] / static_cast<double>(micro_batches * layers);
    metrics.imbalance = std::max(metrics.imbalance, static_cast<double>(std::ranges::max(load)) / mean);
    metrics.unused += std::ranges::count(load, 0);
  }
  return metrics;
}

}  // namespace

std::vector<Trainable> updated_parts(const parallel::Plan& plan, const parallel::Executor& executor, int rank) {
  std::vector<Trainable> parts;
  for (const parallel::Block& block : plan.blocks) {
    if (!plan.updates(rank, block)) continue;
    parts.push_back({&plan.parameters[block.parameter], block.box, executor.block(block, parallel::kWeights),
                     executor.block(block, parallel::kGradients), plan.extent_of(rank, block).size(),
                     block.owner != rank});
  }
  return parts;
}

Trainer::Trainer(const RunSettings& run, const parallel::Plan& plan, const io::Dataset& data, const Device& device,
                 distributed::World& world)
    : run_(run),
      plan_(plan),
      data_(data),
      stream_(device.backend->stream()),
      world_(world),
      executor_(plan, *device.backend, world, device.connect(world, plan.groups.all())),
      optimizer_(run.optimizer, updated_parts(plan, executor_, world.rank()), plan.execution.dtype, *device.backend),
      samples_(run.data) {
  step_targets_ = plan.batch.tokens();  // For an update on gradients that the caller has filled in.
  if (!plan.execution.on_gpu) return;
  // On zero weights and gradients, which leave the optimizer's state at zero.
  warm_up(executor_, stream_, world, [&] {
    optimizer_.refresh_weights();
    optimizer_.measure_gradient();
    optimizer_.step(0, 1, [] {});
  });
  executor_.sum_over_ranks(optimizer_.measure_gradient());
  stream_.finish();
}

void Trainer::all_gather_loaded_weights() {
  optimizer_.refresh_weights();
  executor_.all_gather_weights();
  stream_.finish();
}

std::optional<device::Tensor> Trainer::state_of(size_t part, const std::string& state) const {
  if (state == io::kWeightsState) return optimizer_.master(part);
  const std::vector<std::string> names = run_.optimizer.state_names(*optimizer_.parts()[part].parameter);
  const auto found = std::ranges::find(names, state);
  return found == names.end() ? std::nullopt : std::optional(optimizer_.state(part, found - names.begin()));
}

void Trainer::load(const std::string& state, const Source& source) {
  std::vector<float> values;
  for (size_t part = 0; part < optimizer_.parts().size(); ++part) {
    const std::optional<device::Tensor> place = state_of(part, state);
    if (!place) continue;
    values.resize(optimizer_.parts()[part].box.size());
    source(optimizer_.parts()[part], values);
    stream_.upload(*place, values.data());
    if (heartbeat_ != nullptr) heartbeat_->beat();
  }
}

void Trainer::initialize() {
  together(world_, [&] {
    if (run_.model.init_from.empty()) {
      return load(io::kWeightsState, [&](const Trainable& part, std::span<float> values) {
        initial_values(*part.parameter, run_.loop.seed, part.box, values);
      });
    }
    io::naming("model.init_from", [&] {
      const io::SafetensorsReader file(run_.model.init_from);
      file.expect(plan_.tensor_shapes());
      load(io::kWeightsState,
           [&](const Trainable& part, std::span<float> values) { file.read(part.parameter->shape, part.box, values); });
    });
  });
  all_gather_loaded_weights();
}

void Trainer::restore(io::CheckpointReader& checkpoint, const io::RunPosition& position, bool with_optimizer) {
  read_checkpoint(world_, [&] {
    ensure(checkpoint.manifest().tensors == plan_.tensor_shapes(), "equal settings give equal tensors");
    for (const std::string& state : stored_states(run_.optimizer)) {
      if (!with_optimizer && state != io::kWeightsState) break;
      load(state, [&](const Trainable& part, std::span<float> values) {
        checkpoint.read(state, part.parameter->shape.name, part.box, values);
      });
    }
  });
  position_ = position;
  all_gather_loaded_weights();
}

std::vector<Trainer::State> Trainer::owned_states() const {
  std::vector<State> states;
  for (const std::string& state : stored_states(run_.optimizer)) {
    for (size_t index = 0; index < optimizer_.parts().size(); ++index) {
      const Trainable& part = optimizer_.parts()[index];
      const std::optional<device::Tensor> values = state_of(index, state);
      if (values && !part.is_copy) states.push_back({state, &part, *values});
    }
  }
  return states;
}

void Trainer::watch(distributed::Heartbeat& heartbeat, std::function<bool()> must_abandon) {
  heartbeat_ = &heartbeat;
  executor_.watch(heartbeat, std::move(must_abandon));
}

bool Trainer::is_abandoned() {
  // Another rank's host may be waiting for its experts' counts, and so for work that this one has only queued.
  if (plan_.model.experts > 0) stream_.finish();
  return distributed::on_any_rank(world_, executor_.has_abandoned());
}

void Trainer::read_batch(int64_t position) {
  if (batch_read_ == position || !executor_.rank_plan().reads_tokens) return;
  batch_read_.reset();
  const Range own = shard(plan_.batch.sequences, plan_.layout.replicas, plan_.replica_of(world_.rank()));
  samples_.reset(own.size());
  for (int64_t row = 0; row < own.size(); ++row) data_.read(position + own.begin + row, samples_, row);
  batch_read_ = position;
}

void Trainer::upload() {
  if (!samples_.tokens().empty()) executor_.set_tokens(samples_.tokens(), samples_.targets(), samples_.positions());
}

int64_t Trainer::count_targets() {
  if (!data_.masks_targets()) return plan_.batch.tokens();
  const Range rows{0, plan_.batch.sequences / plan_.layout.replicas};
  std::array count{static_cast<double>(executor_.rank_plan().reports_loss ? samples_.counted(rows) : 0)};
  distributed::sum_over_ranks(world_, count);
  return static_cast<int64_t>(count[0]);
}

void Trainer::compute_gradients() {
  together(world_, [&] { read_batch(position_.sequences); });
  step_targets_ = count_targets();
  if (step_targets_ == 0) return;
  upload();
  executor_.train(static_cast<float>(1 / static_cast<double>(step_targets_)));
}

void Trainer::take_optimizer_step(io::StepMetrics& result) {
  executor_.enter({parallel::Activity::kUpdate});
  const device::Tensor squared_norm = optimizer_.measure_gradient();
  executor_.sum_over_ranks(squared_norm);
  optimizer_.step(result.lr, position_.updates + 1, [&] { executor_.orthogonalize(); });
  executor_.all_gather_weights();
  try {
    read_batch(position_.sequences + plan_.batch.sequences);  // While the device works.
  } catch (const Error&) {
    batch_read_.reset();  // The step that needs the batch will meet the error again, together with all ranks.
  }

  std::array loss{executor_.summed_loss(plan_.batch.tokens() / plan_.layout.replicas)};
  float squares = 0;
  stream_.download(&squares, squared_norm);
  if (plan_.model.experts > 0) {
    result.experts = summarize_routers(executor_.router_sums(), plan_.model.experts,
                                       plan_.batch.sequences / plan_.layout.micro_batch);
  }
  distributed::sum_over_ranks(world_, loss);
  result.loss = loss[0] / static_cast<double>(result.targets);
  result.grad_norm = std::sqrt(std::abs(double{squares}));  // abs clears the sign of a NaN.
  result.skipped = !std::isfinite(squares);
  position_.updates += result.skipped ? 0 : 1;
  position_.skipped_in_a_row = result.skipped ? position_.skipped_in_a_row + 1 : 0;
}

io::StepMetrics Trainer::update() {
  io::StepMetrics result{.lr = run_.schedule.lr(position_.step), .targets = step_targets_};
  if (result.targets > 0) take_optimizer_step(result);
  result.step = ++position_.step;
  position_.sequences += plan_.batch.sequences;
  result.tokens = position_.tokens += plan_.batch.tokens();
  return result;
}

void Trainer::score_round(Range round, int micro_batches, std::span<double> losses, std::span<double> targets) {
  const io::HeldOut& valid = data_.valid();
  const int64_t length = plan_.batch.sequence;
  batch_read_.reset();
  together(world_, [&] {
    if (!executor_.rank_plan().reads_tokens) return;
    samples_.reset(micro_batches * plan_.layout.micro_batch);
    for (int64_t row = 0; row < round.size(); ++row) valid.read(round.begin + row, samples_, row);
  });
  upload();
  executor_.evaluate(micro_batches);
  const std::span<const float> each = executor_.losses(round.size() * length);
  for (int64_t row = 0; row < std::ssize(each) / length; ++row) {
    const size_t part = valid.part_of(round.begin + row);
    losses[part] = std::accumulate(each.begin() + row * length, each.begin() + (row + 1) * length, losses[part]);
    targets[part] += static_cast<double>(samples_.counted({row, row + 1}));
  }
}

double Trainer::validate() {
  const io::HeldOut& valid = data_.valid();
  const int64_t replicas = plan_.layout.replicas;
  const int64_t per_round = plan_.batch.sequences / replicas;
  const int64_t most = ceil_div(valid.count(), replicas);
  const Range own = shard(valid.count(), replicas, plan_.replica_of(world_.rank()));
  std::vector<double> sums(2 * valid.parts().size());
  const std::span<double> losses = std::span(sums).first(valid.parts().size());
  const std::span<double> targets = std::span(sums).last(valid.parts().size());
  // Every replica takes as many rounds and micro-batches as the one with the most sequences, which may need its
  // experts.
  for (int64_t first = 0; first < most && !is_abandoned(); first += per_round) {
    score_round(intersect(Range{first, first + per_round}.shifted(own.begin), own),
                static_cast<int>(ceil_div(std::min(per_round, most - first), plan_.layout.micro_batch)), losses,
                targets);
  }
  distributed::sum_over_ranks(world_, sums);
  validated_targets_ = static_cast<int64_t>(std::accumulate(targets.begin(), targets.end(), 0.0));
  set_losses_.clear();
  const std::vector<std::string> names = io::short_names(run_.data.valid.empty() ? run_.data.train : run_.data.valid);
  for (size_t set = 0; set < losses.size() && losses.size() > 1; ++set) {
    if (targets[set] > 0) set_losses_.emplace_back(names[set], losses[set] / targets[set]);
  }
  return valid.mean(losses, targets);
}

}  // namespace cinch::train
