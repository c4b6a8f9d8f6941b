#include "parallel/runtime/executor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "model/layers/context.h"
#include "parallel/runtime/tables.h"

namespace cinch::parallel {
namespace {

using device::Tensor;

constexpr std::array<const char*, kRegions> kRegionNames{
    "activations", "weights",    "gradients", "the optimizer's state", "tables", "sums", "tokens", "targets",
    "positions",   "cache rows", "losses"};

}  // namespace

Executor::Executor(const Plan& plan, device::Backend& backend, distributed::World& world,
                   std::unique_ptr<distributed::Communicator> communicator)
    : plan_(plan),
      rank_(world.rank()),
      tokens_(plan.tokens_of(rank_)),
      own_(make_rank_plan(plan, rank_)),
      blocks_(blocks_of(plan, own_.shares)),
      backend_(backend),
      stream_(backend.stream()),
      communicator_(std::move(communicator)),
      gathered_losses_(own_.reports_loss ? own_.region_sizes[kLosses] / kBytesPerToken : 0),
      losses_(gathered_losses_.size()),
      sums_(own_.region_sizes[kSums] / device::kF32Bytes) {
  distributed::together(world, [&] {
    for (int region = 0; region < kRegions; ++region) {
      regions_.push_back(backend.allocate(own_.region_sizes[region], kRegionNames.at(region)));
    }
  });
  for (const PlacedTable& placed : own_.tables) {
    upload_table(stream_, placed.table, tensor(own_.train, placed.operand(), 0));
  }
  reset_positions();
}

// Without documents, these stay. With them, they serve the warm-up, and micro-batches that run before they are set.
void Executor::reset_positions() {
  std::vector<int32_t> positions(own_.region_sizes[kPositions] > 0 ? plan_.micro_batches() * plan_.micro_tokens() : 0);
  for (size_t t = 0; t < positions.size(); ++t) positions[t] = static_cast<int32_t>(t % plan_.batch.sequence);
  upload_own(kPositions, positions, positions_);
}

Tensor Executor::tensor(const Program& program, const Operand& operand, int micro) const {
  int64_t offset = operand.offset;
  if (operand.region == kArena) offset += program.buffer_offsets[program.slot(operand.buffer, micro)];
  if (operand.region >= kTokens) offset += micro * tokens_ * kBytesPerToken;
  return {regions_[operand.region].get() + offset, operand.rows, operand.cols, operand.stride, operand.dtype};
}

Tensor Executor::front(Region region, int64_t tokens) const {
  ensure(tokens * kBytesPerToken <= own_.region_sizes[region], "tokens fit their region");
  return Tensor::packed(regions_[region].get(), 1, tokens, region == kLosses ? device::DType::F32 : device::DType::I32);
}

// Without master weights, narrower ones pass through an f32 buffer on the device, and are rounded as in training.
void Executor::load_weights(const ReadWeights& read) {
  int64_t largest = 0;
  for (const Block& block : blocks_) {
    if (plan_.forward_only && share_of(block).has_master()) largest = std::max(largest, block.box.size());
  }
  const device::Memory buffer = backend_.allocate(largest * device::kF32Bytes, "reading weights");
  std::vector<float> values;
  for (const Block& block : blocks_) {
    values.resize(block.box.size());
    read(plan_.parameters[block.parameter], block.box, values);
    const bool rounds = share_of(block).has_master();
    const Tensor wide = rounds && plan_.forward_only
                            ? Tensor::packed(buffer.get(), block.box.rows.size(), block.box.cols.size())
                            : master(block);
    stream_.upload(wide, values.data());
    if (rounds) stream_.copy(weights(block), wide, 1);
    if (heartbeat_ != nullptr) heartbeat_->beat();
  }
  stream_.finish();
  are_weights_shared_ = are_frozen_shared_ = false;
}

void Executor::for_each_chunk(int64_t count, int context_rank, const std::function<void(Range, int64_t)>& visit) const {
  const std::array<Range, 2> chunks = model::context_chunks(plan_.batch.sequence, plan_.layout.context, context_rank);
  for (int64_t first = 0, place = 0; first < count; first += plan_.batch.sequence) {
    for (const Range chunk : chunks) visit(chunk.shifted(first), std::exchange(place, place + chunk.size()));
  }
}

void Executor::upload_own(Region region, std::span<const int32_t> values, std::vector<int32_t>& own) {
  if (own_.region_sizes[region] == 0 || values.empty()) return;
  ensure(std::ssize(values) % plan_.micro_tokens() == 0, "tokens fill whole micro-batches");
  const Tensor place = front(region, std::ssize(values) / plan_.micro_tokens() * tokens_);
  own.resize(own_.region_sizes[region] / kBytesPerToken);
  for_each_chunk(std::ssize(values), plan_.context_rank_of(rank_), [&](Range tokens, int64_t first) {
    std::ranges::copy(values.subspan(tokens.begin, tokens.size()), own.begin() + first);
  });
  stream_.upload(place, own.data());
}

std::span<const int32_t> Executor::positions_in(int micro) const {
  if (!has_documents() || positions_.empty()) return {};
  return std::span(positions_).subspan(micro * tokens_, tokens_);
}

void Executor::set_tokens(std::span<const int32_t> tokens, std::span<const int32_t> targets,
                          std::span<const int32_t> positions) {
  ensure(!has_documents() || positions.size() == tokens.size(), "with documents, tokens have positions");
  for (int64_t t = 0; t < std::ssize(positions); ++t) {
    ensure(positions[t] == 0 || (t % plan_.batch.sequence > 0 && positions[t] == positions[t - 1] + 1),
           "positions count up from the start of a document, and every sequence starts one");
  }
  if (has_documents()) upload_own(kPositions, positions, positions_);
  upload_own(kTokens, tokens, ids_);
  upload_own(kTargets, targets, ids_);
}

std::span<const Tensor> Executor::operands_of(const Program& program, const Action& action) {
  operands_.clear();
  for (const Operand& operand : program.ops[action.op].operands)
    operands_.push_back(tensor(program, operand, action.micro));
  return operands_;
}

Executor::Ticket Executor::post(const Op& op, std::span<const Tensor> operands, const model::Pass& pass,
                                std::optional<Ticket> reserved) {
  const auto& [collective, list_parts] = *op.communication();
  if (!list_parts) return communicator_->post(collective, operands[0], reserved);
  std::vector<device::AllToAllPart> parts;
  list_parts(pass, operands, parts);
  return communicator_->post_all_to_all(collective.group, parts);
}

void Executor::watch(distributed::Heartbeat& heartbeat, std::function<bool()> must_abandon) {
  heartbeat_ = &heartbeat;
  must_abandon_ = std::move(must_abandon);
}

void Executor::show(const Action& action, const Op& op) const {
  constexpr std::array kPasses{"computing forward", "computing backward", "computing weight gradients"};
  // In the order of Collective::Kind.
  constexpr std::array kWaits{"waiting for a send to",     "waiting for a receive from",   "waiting for an all-reduce",
                              "waiting for an all-gather", "waiting for a reduce-scatter", "waiting for an all-to-all"};
  if (const auto* communication = op.communication()) {
    const distributed::Collective& collective = communication->collective;
    return heartbeat_->act(kWaits.at(static_cast<size_t>(collective.kind)), true, collective.peer, action.micro);
  }
  if (action.event < 0) return heartbeat_->act(action.event == Action::kMuon ? "orthogonalizing" : "working", false);
  heartbeat_->act(kPasses.at(plan_.timetable.events[action.event].part), false, -1, action.micro);
}

void Executor::run(const Program& program, MicroBatches micro_batches, model::Pass pass) {
  std::map<std::pair<int, int>, Ticket> tickets;  // Of a Reserve, and then of its Post.
  for (const Action& action : program.actions) {
    if (action.micro >= (action.of_bucket ? micro_batches.most : micro_batches.own)) continue;
    const Op& op = program.ops[action.op];
    const std::pair key(action.op, action.micro);
    if (tracer_ != nullptr) tracer_->enter({action.event, action.op, action.kind == Action::Kind::Wait});
    if (heartbeat_ != nullptr) show(action, op);
    switch (action.kind) {
      case Action::Kind::Run:
        pass.positions = positions_in(action.micro);
        has_abandoned_ = has_abandoned_ || (action.event >= 0 && must_abandon_ && must_abandon_());
        if (!has_abandoned_ || op.compute()->sizes_collectives) op.compute()->run(pass, operands_of(program, action));
        communicator_->poll();
        break;
      case Action::Kind::Reserve:
        tickets[key] = communicator_->reserve(op.communication()->collective, operands_of(program, action)[0]);
        break;
      case Action::Kind::Post: {
        const auto reserved = tickets.contains(key) ? std::optional(tickets[key]) : std::nullopt;
        tickets[key] = post(op, operands_of(program, action), pass, reserved);
        break;
      }
      case Action::Kind::Wait:
        communicator_->wait(tickets.at(key));
        tickets.erase(key);
        break;
    }
  }
  ensure(tickets.empty(), "a program waits for all that it posts");
}

// The update meets zero weights and gradients, which leave the optimizer's state at zero.
void Executor::warm_up_ops() {
  for (const Program* program : {&own_.evaluate_documents, &own_.train, &own_.update}) {
    scores_documents_ = program == &own_.evaluate_documents;
    for (const Action& action : program->actions) {
      if (action.kind == Action::Kind::Run && action.micro == 0)
        program->ops[action.op].compute()->run({.stream = stream_, .positions = positions_in(0), .takes_norms = true},
                                               operands_of(*program, action));
    }
    clear(kGradients);
    clear(kArena);
    stream_.zero(tensor(*program, sums_operand(plan_), 0));
  }
}

void Executor::clear(Region region) {
  const int64_t line = device::kAlignment / device::kF32Bytes;
  stream_.zero(Tensor::packed(regions_[region].get(), own_.region_sizes[region] / device::kAlignment, line));
}

void Executor::train(float loss_scale, Step step) {
  ensure(!plan_.forward_only && !scores_documents_, "training has its memory, and its own positions");
  if (!std::exchange(are_frozen_shared_, true) && plan_.model.frozen) run(own_.weight_all_gather, {}, {stream_});
  const int64_t sequences = step.sequences > 0 ? step.sequences : plan_.batch.sequences;
  // The update sums the losses of a whole batch.
  if (sequences < plan_.batch.sequences && has_losses(plan_, rank_))
    stream_.zero(front(kLosses, own_.region_sizes[kLosses] / kBytesPerToken));
  takes_norms_ = step.takes_norms;
  const float mean_scale = static_cast<float>(plan_.layout.micro_batch) / static_cast<float>(sequences);
  run(own_.train,
      {static_cast<int>(plan_.micro_batches_of(rank_, sequences).size()),
       static_cast<int>(ceil_div(plan_.micro_batches() * sequences, plan_.batch.sequences))},
      {.stream = stream_,
       .loss_scale = loss_scale,
       .mean_scale = mean_scale,
       .read_backs = &read_backs_,
       .takes_norms = takes_norms_});
}

void Executor::update(double lr, int64_t update, const Votes& votes) {
  const Agreement own{has_abandoned_ ? INFINITY : 0, 0, has_abandoned_ ? 1.0F : 0, votes};
  stream_.upload(Tensor::packed(regions_[kSums].get(), 1, sizeof own / device::kF32Bytes), &own);
  run(own_.update, {}, {.stream = stream_, .lr = lr, .update = update, .takes_norms = takes_norms_});
  are_weights_shared_ = false;
}

Agreement Executor::agreement() {
  stream_.download(sums_.data(), tensor(own_.update, sums_operand(plan_), 0));
  Agreement all;
  std::memcpy(static_cast<void*>(&all), sums_.data(), sizeof all);
  return all;
}

std::span<const float> Executor::router_sums() const {
  const int64_t bytes = norm_sums(plan_, Norm::Weights).offset - kRouterSumsOffset;
  return std::span(sums_).subspan(kRouterSumsOffset / device::kF32Bytes, bytes / device::kF32Bytes);
}

std::span<const float> Executor::squares(Norm norm) const {
  const Operand place = norm_sums(plan_, norm);
  return std::span(sums_).subspan(place.offset / device::kF32Bytes, place.cols);
}

void Executor::score_documents(bool wanted) {
  if (!plan_.execution.scores_documents) return;
  scores_documents_ = wanted;
  if (!wanted) reset_positions();
}

void Executor::evaluate(int micro_batches) {
  if (!std::exchange(are_weights_shared_, true)) run(own_.weight_all_gather, {}, {stream_});
  run(scores_documents_ ? own_.evaluate_documents : own_.evaluate, {micro_batches, micro_batches},
      {stream_, 0, 0, &read_backs_});
}

std::span<const float> Executor::losses(int64_t tokens) {
  if (!own_.reports_loss || tokens == 0) {
    stream_.finish();
    return {};
  }
  stream_.download(gathered_losses_.data(), front(kLosses, std::ssize(gathered_losses_)));
  for (int rank = 0; rank < plan_.layout.context; ++rank) {
    const float* own = &gathered_losses_[rank * all_losses(plan_).cols];
    for_each_chunk(tokens, rank, [&](Range chunk, int64_t first) {
      std::copy_n(own + first, chunk.size(), losses_.begin() + chunk.begin);
    });
  }
  return std::span(losses_).first(tokens);
}

void Executor::run_cached(const Program& program, const CachedTokens& tokens) {
  for (const auto& [region, values] :
       {std::pair(kTokens, &tokens.ids), {kPositions, &tokens.positions}, {kCacheRows, &tokens.rows}}) {
    if (own_.region_sizes[region] > 0) stream_.upload(front(region, std::ssize(*values)), values->data());
  }
  run(program, {}, {.stream = stream_, .read_backs = &read_backs_});
}

std::vector<float> Executor::logits(int64_t row) {
  const auto placed = std::ranges::find_if(
      own_.tables, [](const PlacedTable& one) { return one.table.kind == model::Table::Kind::Logits; });
  std::vector<float> values(placed->table.cols);
  stream_.download(values.data(), tensor(own_.evaluate, placed->operand(), 0).row_range({row, row + 1}));
  return values;
}

}  // namespace cinch::parallel
