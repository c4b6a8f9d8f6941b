#include "parallel/runtime/executor.h"

#include <array>
#include <map>
#include <numeric>

namespace cinch::parallel {
namespace {

using device::Tensor;

constexpr std::array<const char*, kRegions> kRegionNames{"activations", "weights", "gradients", "tables",
                                                         "tokens",      "targets", "losses"};

device::DType dtype_of(Region region) {
  return region == kTokens || region == kTargets ? device::DType::I32 : device::DType::F32;
}

}  // namespace

Executor::Executor(const Plan& plan, device::Backend& backend, distributed::World& world)
    : plan_(plan),
      rank_(world.rank()),
      own_(make_rank_plan(plan, rank_)),
      stream_(backend.stream()),
      communicator_(world.connect(plan.groups.all())),
      losses_(own_.reports_loss ? own_.region_sizes[kLosses] : 0) {
  distributed::together(world, [&] {
    for (int region = 0; region < kRegions; ++region) {
      regions_.push_back(backend.allocate(own_.region_sizes[region] * device::kF32Bytes, kRegionNames.at(region)));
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
  if (operand.region >= kTokens) offset += micro * plan_.micro_tokens();
  const device::DType dtype = dtype_of(operand.region);
  return {regions_[operand.region].get() + offset * device::size_of(dtype), operand.rows, operand.cols, operand.stride,
          dtype};
}

Tensor Executor::front(Region region, int64_t values) const {
  ensure(values <= own_.region_sizes[region], "values fit their region");
  return Tensor::packed(regions_[region].get(), 1, values, dtype_of(region));
}

Tensor Executor::block(const Block& block, Region region) const {
  return tensor(own_.train, block_operand(plan_, rank_, block, region), 0);
}

void Executor::set_tokens(std::span<const int32_t> tokens, std::span<const int32_t> targets) {
  if (own_.region_sizes[kTokens] > 0) stream_.upload(front(kTokens, std::ssize(tokens)), tokens.data());
  if (own_.region_sizes[kTargets] > 0) stream_.upload(front(kTargets, std::ssize(targets)), targets.data());
}

void Executor::run(const Program& program, int micro_batches, float loss_scale) {
  const model::Pass pass{stream_, loss_scale};
  std::map<std::pair<int, int>, distributed::Communicator::Ticket> tickets;
  std::vector<Tensor> tensors;
  for (const Action& action : program.actions) {
    if (action.micro >= micro_batches) continue;
    const Op& op = program.ops[action.op];
    tensors.clear();
    for (const Operand& operand : op.operands) tensors.push_back(tensor(program, operand, action.micro));
    switch (action.kind) {
      case Action::Kind::Run:
        op.run(pass, tensors);
        communicator_->poll();
        break;
      case Action::Kind::Post:
        tickets[{action.op, action.micro}] = communicator_->post(op.exchange, tensors.front());
        break;
      case Action::Kind::Wait:
        communicator_->wait(tickets.at({action.op, action.micro}));
        tickets.erase({action.op, action.micro});
        break;
    }
  }
  ensure(tickets.empty(), "a program waits for all that it posts");
}

void Executor::train(float loss_scale) {
  // As rows of one aligned line, so that threads can share the work.
  const int64_t line = device::aligned_values(1);
  stream_.zero(Tensor::packed(regions_[kGradients].get(), own_.region_sizes[kGradients] / line, line));
  run(own_.train, plan_.micro_batches(), loss_scale);
}

void Executor::evaluate(int micro_batches) { run(own_.evaluate, micro_batches, 0); }

void Executor::publish_weights() { run(own_.publish, 1, 0); }

double Executor::summed_loss(int64_t tokens) {
  if (!own_.reports_loss) return 0;
  stream_.download(losses_.data(), front(kLosses, tokens));
  return std::accumulate(losses_.begin(), losses_.begin() + tokens, 0.0);
}

}  // namespace cinch::parallel
