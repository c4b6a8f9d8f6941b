#include "parallel/runtime/executor.h"

#include <array>
#include <map>
#include <numeric>

namespace cinch::parallel {
namespace {

using device::Tensor;

constexpr std::array<const char*, kRegions> kRegionNames{"activations", "weights", "gradients", "tables",
                                                         "tokens",      "targets", "losses"};

}  // namespace

Executor::Executor(const Plan& plan, device::Backend& backend, distributed::World& world,
                   std::unique_ptr<distributed::Communicator> communicator)
    : plan_(plan),
      rank_(world.rank()),
      own_(make_rank_plan(plan, rank_)),
      stream_(backend.stream()),
      communicator_(std::move(communicator)),
      losses_(own_.reports_loss ? own_.region_sizes[kLosses] / kBytesPerToken : 0) {
  distributed::together(world, [&] {
    for (int region = 0; region < kRegions; ++region) {
      regions_.push_back(backend.allocate(own_.region_sizes[region], kRegionNames.at(region)));
    }
  });
  for (const auto& [table, offset] : own_.tables) {
    std::vector<float> values(table.rows * table.cols);
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = table.value(i / table.cols, i % table.cols);
    stream_.upload(tensor(own_.train, {kTables, -1, offset, table.rows, table.cols, table.cols}, 0), values.data());
  }
}

Tensor Executor::tensor(const Program& program, const Operand& operand, int micro) const {
  int64_t offset = operand.offset;
  if (operand.region == kArena) offset += program.buffer_offsets[program.slot(operand.buffer, micro)];
  if (operand.region >= kTokens) offset += micro * plan_.micro_tokens() * kBytesPerToken;
  return {regions_[operand.region].get() + offset, operand.rows, operand.cols, operand.stride, operand.dtype};
}

Tensor Executor::front(Region region, int64_t tokens) const {
  ensure(tokens * kBytesPerToken <= own_.region_sizes[region], "tokens fit their region");
  return Tensor::packed(regions_[region].get(), 1, tokens, region == kLosses ? device::DType::F32 : device::DType::I32);
}

Tensor Executor::block(const Block& block, Region region) const {
  return tensor(own_.train, block_operand(plan_, rank_, block, region), 0);
}

void Executor::set_tokens(std::span<const int32_t> tokens, std::span<const int32_t> targets) {
  if (own_.region_sizes[kTokens] > 0) stream_.upload(front(kTokens, std::ssize(tokens)), tokens.data());
  if (own_.region_sizes[kTargets] > 0) stream_.upload(front(kTargets, std::ssize(targets)), targets.data());
}

void Executor::run_op(const Program& program, const Action& action, const model::Pass& pass) {
  const Op& op = program.ops[action.op];
  operands_.clear();
  for (const Operand& operand : op.operands) operands_.push_back(tensor(program, operand, action.micro));
  op.run(pass, operands_);
}

void Executor::run(const Program& program, int micro_batches, const std::optional<model::Pass>& pass) {
  std::map<std::pair<int, int>, distributed::Communicator::Ticket> tickets;  // Of a Reserve, and then of its Post.
  for (const Action& action : program.actions) {
    if (action.micro >= micro_batches) continue;
    const Op& op = program.ops[action.op];
    const std::pair key(action.op, action.micro);
    switch (action.kind) {
      case Action::Kind::Run:
        if (pass) run_op(program, action, *pass);
        communicator_->poll();
        break;
      case Action::Kind::Reserve:
        tickets[key] = communicator_->mark();
        break;
      case Action::Kind::Post: {
        const auto mark = tickets.contains(key) ? std::optional(tickets[key]) : std::nullopt;
        tickets[key] = communicator_->post(op.exchange, tensor(program, op.operands.front(), action.micro), mark);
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

void Executor::warm_up_ops() {
  for (const Action& action : own_.train.actions) {
    if (action.kind == Action::Kind::Run && action.micro == 0) run_op(own_.train, action, {stream_, 0});
  }
  zero_gradients();
}

void Executor::warm_up_exchanges() {
  run(own_.train, 1, std::nullopt);
  publish_weights();
}

void Executor::zero_gradients() {
  // As rows of one aligned line, so that threads can share the work.
  const int64_t line = device::aligned_values(1);
  stream_.zero(
      Tensor::packed(regions_[kGradients].get(), own_.region_sizes[kGradients] / device::kF32Bytes / line, line));
}

void Executor::train(float loss_scale) {
  zero_gradients();
  run(own_.train, plan_.micro_batches(), model::Pass{stream_, loss_scale});
}

void Executor::evaluate(int micro_batches) { run(own_.evaluate, micro_batches, model::Pass{stream_, 0}); }

void Executor::publish_weights() { run(own_.publish, 1, std::nullopt); }

void Executor::sum_over_ranks(const Tensor& tensor) {
  if (plan_.everyone < 0) return;
  const distributed::Exchange sum{.kind = distributed::Exchange::Kind::AllReduce, .group = plan_.everyone};
  communicator_->wait(communicator_->post(sum, tensor, std::nullopt));
}

double Executor::summed_loss(int64_t tokens) {
  if (!own_.reports_loss || tokens == 0) {
    stream_.finish();
    return 0;
  }
  stream_.download(losses_.data(), front(kLosses, tokens));
  return std::accumulate(losses_.begin(), losses_.begin() + tokens, 0.0);
}

}  // namespace cinch::parallel
