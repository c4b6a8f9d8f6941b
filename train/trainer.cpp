#include "train/trainer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "device/experts.h"
#include "io/checkpoint/safetensors.h"
#include "train/setup/resume.h"

namespace cinch::train {
namespace {

using parallel::Block;
using parallel::Votes;

constexpr int64_t kDigit = 256;  // As in Votes::next_targets.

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

io::NamedValues layer_norms(const parallel::Executor& executor, int64_t tokens) {
  using parallel::Norm;
  const int64_t layers = executor.plan().model.layers();
  io::NamedValues norms;
  for (const auto& [key, norm] : {std::pair("weight_norm", Norm::Weights), std::pair("grad_norm", Norm::Gradients)}) {
    const std::span<const float> squares = executor.squares(norm);
    const auto add = [&, prefix = key](const auto& part, int64_t at) {
      norms.emplace_back(fmt::format("{}/{}", prefix, part), std::sqrt(double{squares[at]}));
    };
    add("embedding", layers);
    for (int64_t layer = 0; layer < layers; ++layer) add(layer, layer);
    add("head", layers + 1);
  }
  for (int64_t layer = 0; layer < layers; ++layer) {
    norms.emplace_back(fmt::format("stream_rms/{}", layer),
                       std::sqrt(executor.squares(Norm::Stream)[layer] / static_cast<double>(tokens)));
  }
  return norms;
}

// For a step that the devices take no part in.
Votes sum_on_hosts(distributed::World& world, const Votes& own) {
  auto values = std::bit_cast<std::array<float, sizeof(Votes) / sizeof(float)>>(own);
  std::vector<double> sums(values.begin(), values.end());
  distributed::sum_over_ranks(world, sums);
  std::ranges::copy(sums, values.begin());
  return std::bit_cast<Votes>(values);
}

}  // namespace

Trainer::Trainer(const RunSettings& run, const parallel::Plan& plan, const io::Dataset& data, const Device& device,
                 distributed::World& world, std::unique_ptr<distributed::Communicator> connected)
    : run_(run),
      plan_(plan),
      data_(data),
      stream_(device.backend->stream()),
      world_(world),
      executor_(plan, *device.backend, world, connected ? std::move(connected) : device.connect(world, plan)),
      samples_(run.data) {
  step_targets_ = plan.batch.tokens();  // For an update on gradients that the caller has filled in.
  if (plan.execution.on_gpu) warm_up(executor_, stream_, world);
}

std::optional<device::Tensor> Trainer::state_of(const Block& block, const std::string& state) const {
  if (state == io::kWeightsState) return executor_.master(block);
  if (run_.optimizer.freezes(plan_.parameters[block.parameter])) return std::nullopt;
  const std::vector<std::string> names = run_.optimizer.state_names(plan_.parameters[block.parameter]);
  const auto found = std::ranges::find(names, state);
  return found == names.end() ? std::nullopt : std::optional(executor_.state(block, found - names.begin()));
}

void Trainer::initialize() {
  together(world_, [&] {
    if (run_.model.init_from.empty()) {
      return executor_.load_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
        initial_values(parameter, run_.loop.seed, box, values);
      });
    }
    io::naming("model.init_from", [&] {
      const io::SafetensorsReader file(run_.model.init_from);
      file.expect(plan_.tensor_shapes());
      executor_.load_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
        file.read(parameter.shape, box, values);
      });
    });
  });
}

void Trainer::restore(io::CheckpointReader& checkpoint, const io::RunPosition& position, bool with_optimizer) {
  read_checkpoint(world_, [&] {
    ensure(checkpoint.manifest().tensors == plan_.tensor_shapes(), "equal settings give equal tensors");
    executor_.load_weights([&](const Parameter& parameter, const Box& box, std::span<float> values) {
      checkpoint.read(io::kWeightsState, parameter.shape.name, box, values);
    });
    if (!with_optimizer) return;
    std::vector<float> values;
    for (const std::string& state : run_.optimizer.state_names()) {
      for (const Block& block : executor_.blocks()) {
        const std::optional<device::Tensor> place = state_of(block, state);
        if (!place) continue;
        values.resize(block.box.size());
        checkpoint.read(state, plan_.parameters[block.parameter].shape.name, block.box, values);
        stream_.upload(*place, values.data());
        if (heartbeat_ != nullptr) heartbeat_->beat();
      }
    }
  });
  position_ = position;
}

std::vector<Trainer::State> Trainer::owned_states() const {
  std::vector<State> states;
  for (const std::string& state : stored_states(run_.optimizer)) {
    for (const Block& block : executor_.blocks()) {
      const std::optional<device::Tensor> values = state_of(block, state);
      if (values && block.is_owned) states.push_back({state, &plan_.parameters[block.parameter], block.box, *values});
    }
  }
  return states;
}

void Trainer::watch(distributed::Heartbeat& heartbeat, std::function<bool()> must_abandon) {
  heartbeat_ = &heartbeat;
  executor_.watch(heartbeat, std::move(must_abandon));
}

bool Trainer::is_abandoned() { return distributed::on_any_rank(world_, executor_.has_abandoned()); }

bool Trainer::takes_norms() const {
  return run_.loop.norms_every > 0 && (position_.step == 0 || (position_.step + 1) % run_.loop.norms_every == 0);
}

void Trainer::read_batch(Range sequences) {
  if (batch_read_ == sequences || !executor_.rank_plan().reads_tokens) return;
  batch_read_.reset();
  const Range own = plan_.micro_batches_of(world_.rank(), sequences.size()).scaled(plan_.layout.micro_batch);
  samples_.reset(own.size());
  for (int64_t row = 0; row < own.size(); ++row) data_.read(sequences.begin + own.begin + row, samples_, row);
  batch_read_ = sequences;
}

void Trainer::upload() {
  if (!samples_.tokens().empty()) executor_.set_tokens(samples_.tokens(), samples_.targets(), samples_.positions());
}

int64_t Trainer::own_targets() const {
  if (!executor_.rank_plan().reports_loss) return 0;
  const int64_t rows = plan_.micro_batches_of(world_.rank(), batch_read_->size()).size() * plan_.layout.micro_batch;
  return data_.masks_targets() ? samples_.counted({0, rows}) : rows * plan_.batch.sequence;
}

void Trainer::compute_gradients() {
  if (!next_targets_) {
    together(world_, [&] { read_batch(next_batch()); });
    std::array count{static_cast<double>(own_targets())};
    distributed::sum_over_ranks(world_, count);
    next_targets_ = static_cast<int64_t>(count[0]);
  }
  step_targets_ = *std::exchange(next_targets_, std::nullopt);
  if (step_targets_ == 0) return;
  upload();
  executor_.train(static_cast<float>(1 / static_cast<double>(step_targets_)), {next_batch().size(), takes_norms()});
}

// The step that needs a batch that cannot be read meets the error again, together with all ranks.
void Trainer::read_ahead(Votes& votes) {
  try {
    read_batch(Range{0, run_.loop.ramp.sequences_after(position_.step + 1)}.shifted(next_batch().end));
  } catch (const Error&) {
    votes.lacks_next_batch = 1;
    return;
  }
  int64_t targets = own_targets();
  for (float& digit : votes.next_targets) digit = static_cast<float>(std::exchange(targets, targets / kDigit) % kDigit);
  if (targets > 0) votes.lacks_next_batch = 1;  // The hosts can count further.
}

bool Trainer::take_optimizer_step(Votes& votes, io::StepMetrics& result) {
  executor_.update(result.lr, position_.updates + 1, votes);
  const parallel::Agreement all = executor_.agreement();
  votes = all.votes;
  if (all.has_abandoned > 0) return false;
  if (plan_.model.experts > 0) {
    result.experts =
        summarize_routers(executor_.router_sums(), plan_.model.experts, next_batch().size() / plan_.layout.micro_batch);
  }
  if (takes_norms()) result.norms = layer_norms(executor_, next_batch().size() * plan_.batch.sequence);
  // The sign of a NaN means nothing, but would be printed.
  result.loss = std::isnan(all.loss) ? NAN : all.loss / static_cast<double>(result.targets);
  result.grad_norm = std::sqrt(std::abs(double{all.squared_norm}));
  result.skipped = !std::isfinite(all.squared_norm);
  position_.updates += result.skipped ? 0 : 1;
  position_.skipped_in_a_row = result.skipped ? position_.skipped_in_a_row + 1 : 0;
  return true;
}

std::optional<io::StepMetrics> Trainer::update(Votes& votes) {
  io::StepMetrics result{.lr = run_.schedule.lr(position_.step), .targets = step_targets_};
  if (!executor_.has_abandoned()) read_ahead(votes);  // While the device works.
  if (result.targets == 0) votes = sum_on_hosts(world_, votes);
  if (result.targets > 0 && !take_optimizer_step(votes, result)) return std::nullopt;
  if (votes.lacks_next_batch == 0) {
    next_targets_ =
        std::accumulate(votes.next_targets.rbegin(), votes.next_targets.rend(), int64_t{0},
                        [](int64_t sum, float digit) { return sum * kDigit + static_cast<int64_t>(digit); });
  }
  const int64_t sequences = next_batch().size();
  result.step = ++position_.step;
  position_.sequences += sequences;
  result.tokens = position_.tokens += sequences * plan_.batch.sequence;
  return result;
}

void Trainer::score_round(Range round, int micro_batches, std::span<double> losses, std::span<double> targets) {
  const io::HeldOut& valid = data_.valid();
  const int64_t length = plan_.batch.sequence;
  batch_read_.reset();
  next_targets_.reset();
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
  const int64_t replicas = plan_.layout.data_replicas();
  const int64_t per_round = plan_.micro_batches() * plan_.layout.micro_batch;
  const int64_t most = ceil_div(valid.count(), replicas);
  const Range own = shard(valid.count(), replicas, plan_.data_replica_of(world_.rank()));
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
