#include "train/trainer.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "io/safetensors.h"
#include "train/routers.h"

namespace cinch::train {
namespace {

using distributed::together;
using optim::Trainable;

constexpr int kWeights = -1;

std::string state_name(const RunSettings& run, int state) {
  return state == kWeights ? io::kWeightsState : run.optimizer.state_names()[state];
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

Trainer::Trainer(const RunSettings& run, const parallel::Plan& plan, const io::Dataset& data, Device& device,
                 distributed::World& world)
    : run_(run),
      plan_(plan),
      data_(data),
      stream_(device.backend->stream()),
      world_(world),
      executor_(plan, *device.backend, world, device.connect(world, plan.groups.all())),
      optimizer_(run.optimizer, updated_parts(plan, executor_, world.rank()), plan.execution.dtype, *device.backend) {
  if (plan.execution.on_gpu) warm_up();
}

// On zero weights and gradients, which leave the optimizer's state at zero.
void Trainer::warm_up() {
  together(world_, [&] {
    executor_.warm_up_ops();
    optimizer_.refresh_weights();
    optimizer_.measure_gradient();
    optimizer_.step(0, 1);
    stream_.finish();
  });
  executor_.warm_up_exchanges();
  executor_.sum_over_ranks(optimizer_.measure_gradient());
  stream_.finish();
}

void Trainer::publish_loaded_weights() {
  optimizer_.refresh_weights();
  executor_.publish_weights();
  stream_.finish();
}

device::Tensor Trainer::state_of(size_t part, int state) const {
  return state == kWeights ? optimizer_.master(part) : optimizer_.state(part, state);
}

void Trainer::load(int state, const Source& source) {
  std::vector<float> values;
  for (size_t part = 0; part < optimizer_.parts().size(); ++part) {
    values.resize(optimizer_.parts()[part].box.size());
    source(optimizer_.parts()[part], values);
    stream_.upload(state_of(part, state), values.data());
    if (pulse_ != nullptr) pulse_->beat();
  }
}

void Trainer::initialize() {
  together(world_, [&] {
    if (run_.model.init_from.empty()) {
      return load(kWeights, [&](const Trainable& part, std::span<float> values) {
        initial_values(*part.parameter, run_.loop.seed, part.box, values);
      });
    }
    try {
      const io::SafetensorsReader file(run_.model.init_from);
      file.expect(plan_.tensor_shapes());
      load(kWeights,
           [&](const Trainable& part, std::span<float> values) { file.read(part.parameter->shape, part.box, values); });
    } catch (const InputError& error) {
      throw InputError("model.init_from: {}", error.what());
    }
  });
  publish_loaded_weights();
}

void Trainer::restore(io::CheckpointReader& checkpoint, const io::Position& position, bool with_optimizer,
                      int exit_status) {
  together(world_, [&] {
    ensure(checkpoint.manifest().tensors == plan_.tensor_shapes(), "equal settings give equal tensors");
    try {
      for (int state = kWeights; state < (with_optimizer ? std::ssize(run_.optimizer.state_names()) : 0); ++state) {
        load(state, [&, name = state_name(run_, state)](const Trainable& part, std::span<float> values) {
          checkpoint.read(name, part.parameter->shape.name, part.box, values);
        });
      }
    } catch (const InputError& error) {
      throw Error(exit_status, error.what());
    }
  });
  position_ = position;
  publish_loaded_weights();
}

std::vector<Trainer::State> Trainer::owned_states() const {
  std::vector<State> states;
  for (int state = kWeights; state < std::ssize(run_.optimizer.state_names()); ++state) {
    for (size_t index = 0; index < optimizer_.parts().size(); ++index) {
      const Trainable& part = optimizer_.parts()[index];
      if (!part.is_copy) states.push_back({state_name(run_, state), &part, state_of(index, state)});
    }
  }
  return states;
}

void Trainer::watch(distributed::Pulse& pulse, std::function<bool()> must_abandon) {
  pulse_ = &pulse;
  executor_.watch(pulse, std::move(must_abandon));
}

void Trainer::read(const io::Sequences& sequences, int64_t count, const std::function<int64_t(int64_t)>& index_of) {
  batch_read_.reset();
  if (!executor_.rank_plan().reads_tokens) return;
  const int64_t length = plan_.batch.sequence;
  tokens_.assign(round_up(count, plan_.layout.micro_batch) * length, 0);
  targets_.assign(tokens_.size(), 0);
  std::vector<int32_t> ids(length + 1);
  for (int64_t i = 0; i < count; ++i) {
    sequences.read(index_of(i), ids);
    std::copy_n(ids.begin(), length, &tokens_[i * length]);
    std::copy_n(ids.begin() + 1, length, &targets_[i * length]);
  }
}

void Trainer::read_batch(int64_t position) {
  if (batch_read_ == position) return;
  const Range own = share(plan_.batch.sequences, plan_.layout.replicas, plan_.replica_of(world_.rank()));
  read(data_.train(), own.size(), [&](int64_t i) { return data_.sequence_at(position + own.begin + i); });
  batch_read_ = position;
}

void Trainer::upload() {
  if (!tokens_.empty()) executor_.set_tokens(tokens_, targets_);
}

void Trainer::compute_gradients() {
  together(world_, [&] { read_batch(position_.sequences); });
  upload();
  executor_.train(static_cast<float>(1 / static_cast<double>(plan_.batch.tokens())));
}

StepResult Trainer::update() {
  StepResult result{.rate = run_.schedule.rate(position_.step)};
  executor_.enter({parallel::Activity::kUpdate});
  const device::Tensor squared_norm = optimizer_.measure_gradient();
  executor_.sum_over_ranks(squared_norm);
  optimizer_.step(result.rate, position_.updates + 1);
  executor_.publish_weights();
  try {
    read_batch(position_.sequences + plan_.batch.sequences);  // While the device works.
  } catch (const InputError&) {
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
  result.loss = loss[0] / static_cast<double>(plan_.batch.tokens());
  result.grad_norm = std::sqrt(std::abs(double{squares}));  // abs clears the sign of a NaN.
  result.skipped = !std::isfinite(squares);
  position_.updates += result.skipped ? 0 : 1;
  position_.skipped_in_a_row = result.skipped ? position_.skipped_in_a_row + 1 : 0;
  position_.step += 1;
  position_.sequences += plan_.batch.sequences;
  position_.tokens += plan_.batch.tokens();
  return result;
}

int64_t Trainer::validation_sequences() const {
  const int64_t cap = run_.loop.valid_sequences;
  return cap > 0 ? std::min(cap, data_.valid().count()) : data_.valid().count();
}

double Trainer::validate() {
  const int64_t total = validation_sequences();
  const int64_t replicas = plan_.layout.replicas;
  const int64_t per_round = plan_.batch.sequences / replicas;
  const Range own = share(total, replicas, plan_.replica_of(world_.rank()));
  std::array sum{0.0};
  // Every replica takes as many rounds and micro-batches as the one with the most sequences, which may need its
  // experts.
  for (int64_t first = 0; first < ceil_div(total, replicas) && !is_abandoned(); first += per_round) {
    const Range round = intersect(Range{first, first + per_round}.shifted(own.begin), own);
    together(world_, [&] { read(data_.valid(), round.size(), [&](int64_t i) { return round.begin + i; }); });
    upload();
    executor_.evaluate(
        static_cast<int>(ceil_div(std::min(per_round, ceil_div(total, replicas) - first), plan_.layout.micro_batch)));
    sum[0] += executor_.summed_loss(round.size() * plan_.batch.sequence);
  }
  distributed::sum_over_ranks(world_, sum);
  return sum[0] / static_cast<double>(total * plan_.batch.sequence);
}

}  // namespace cinch::train
