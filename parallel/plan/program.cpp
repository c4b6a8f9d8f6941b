#include "parallel/plan/program.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>

#include "parallel/plan/memory_map.h"
#include "parallel/plan/stage_ops.h"

namespace cinch::parallel {
namespace {

using distributed::Exchange;
using Kind = Action::Kind;

// Waiting later than one posts is always safe; these bound the memory that it ties up. MPI takes a buffer for
// each reduction in flight, and NCCL takes none.
constexpr size_t kMpiBlocksInFlight = 64;
constexpr int kSendsInFlight = 2;

// Appends actions to a program.
class Writer {
 public:
  Writer(const Plan& plan, int rank, Program& program) : plan_(plan), rank_(rank), program_(program) {}

  void emit(Kind kind, const OpList& ops, int micro) {
    for (const int op : ops) program_.actions.push_back({kind, op, micro});
  }

  size_t size() const { return program_.actions.size(); }

  void reserve(const OpList& ops, int micro, size_t before) {
    for (const int op : ops) {
      program_.actions.insert(program_.actions.begin() + static_cast<ptrdiff_t>(before), {Kind::Reserve, op, micro});
    }
  }

  // Ops whose result the next one needs, so an exchange among them is awaited at once.
  void run(const OpList& ops, int micro) {
    for (const int op : ops) {
      if (program_.ops[op].run) {
        program_.actions.push_back({Kind::Run, op, micro});
      } else {
        program_.actions.insert(program_.actions.end(), {{Kind::Post, op, micro}, {Kind::Wait, op, micro}});
      }
    }
  }

  // Starts a block's collective, if the rank takes part in it, and lets it run behind what follows.
  void post_block(const Block& block, Exchange::Kind kind, int group, Region region) {
    if (!plan_.groups.contains(group, rank_)) return;
    if (!plan_.execution.on_gpu) wait_for_blocks(kMpiBlocksInFlight - 1);
    blocks_in_flight_.push_back(static_cast<int>(program_.ops.size()));
    program_.ops.push_back(
        {.operands = {block_operand(plan_, rank_, block, region)}, .exchange = {kind, block.owner, group}});
    program_.actions.push_back({Kind::Post, blocks_in_flight_.back(), 0});
  }

  void wait_for_blocks(size_t leave) {
    for (; blocks_in_flight_.size() > leave; blocks_in_flight_.pop_front()) {
      program_.actions.push_back({Kind::Wait, blocks_in_flight_.front(), 0});
    }
  }

 private:
  const Plan& plan_;
  int rank_;
  Program& program_;
  std::deque<int> blocks_in_flight_;
};

// Walks the plan's sequence of events, and writes out the rank's share of each.
class StepBuilder {
 public:
  StepBuilder(const Plan& plan, int rank, bool training, Program& program, std::vector<PlacedTable>& tables)
      : plan_(plan), training_(training), writer_(plan, rank, program) {
    program.micro_batches = plan.micro_batches();
    for (int stage = 0; stage < std::ssize(plan.stages); ++stage) {
      if (!plan.stages[stage].places.contains(plan.place_of(rank))) continue;
      stages_[stage] = add_stage_ops(plan, rank, stage, training, program, tables);
    }
    for (const Block& block : plan.blocks) finished_by_[{block.stage, block.unit}].push_back(&block);
  }

  void build() {
    for (const Event& event : plan_.events) {
      if (event.direction == kBackward && !training_) continue;
      event.kind == Event::Kind::Transfer ? transfer(event) : pass(event);
    }
    wait_for_last_sends(kForward);
    if (training_) wait_for_last_sends(kBackward);
    writer_.wait_for_blocks(0);
  }

 private:
  void wait_for_last_sends(Direction direction) {
    for (int micro = std::max(0, plan_.micro_batches() - kSendsInFlight); micro < plan_.micro_batches(); ++micro) {
      for (const auto& [index, ops] : stages_) {
        for (const auto& [route, departure] : ops.departures[direction]) {
          writer_.emit(Kind::Wait, departure.messages, micro);
        }
      }
    }
  }

  void transfer(const Event& event) {
    for (const auto& [index, ops] : stages_) {
      const std::map<int, TransferOps>& departures = ops.departures[event.direction];
      const std::map<int, TransferOps>& arrivals = ops.arrivals[event.direction];
      if (departures.contains(event.index)) writer_.emit(Kind::Post, departures.at(event.index).messages, event.micro);
      if (!arrivals.contains(event.index)) continue;
      // The message is due while the rank's latest pass runs, and should not have to wait for its end.
      writer_.reserve(arrivals.at(event.index).messages, event.micro, latest_pass_);
      writer_.emit(Kind::Post, arrivals.at(event.index).messages, event.micro);
    }
  }

  void pass(const Event& event) {
    const auto own = stages_.find(event.index);
    const StageOps* ops = own == stages_.end() ? nullptr : &own->second;
    if (ops != nullptr) begin_pass(*ops, event);
    if (event.direction == kBackward) {
      backward(ops, event);
    } else if (ops != nullptr) {
      writer_.run(ops->forward, event.micro);
    }
    if (ops != nullptr) end_pass(*ops, event);
  }

  void begin_pass(const StageOps& ops, const Event& event) {
    latest_pass_ = writer_.size();
    writer_.run(ops.prepare[event.direction], event.micro);
    for (const auto& [route, arrival] : ops.arrivals[event.direction]) {
      writer_.emit(Kind::Wait, arrival.messages, event.micro);
      writer_.run(arrival.unpack, event.micro);
    }
  }

  // In the last micro-batch, a block's reduction follows the last unit that adds to it, and overlaps the rest. A rank
  // of another stage may take part too: that is how a tied head meets its embedding.
  void backward(const StageOps* ops, const Event& event) {
    const bool last = event.micro == plan_.micro_batches() - 1;
    if (ops == nullptr && !last) return;
    for (int unit = static_cast<int>(plan_.stages[event.index].shares.front().size()) - 1; unit >= 0; --unit) {
      if (ops != nullptr) writer_.run(ops->backward[unit], event.micro);
      if (!last) continue;
      for (const Block* block : finished_by_[{event.index, unit}]) {
        writer_.post_block(*block, Exchange::Kind::Reduce, block->contributors, kGradients);
      }
    }
  }

  void end_pass(const StageOps& ops, const Event& event) {
    for (const auto& [route, departure] : ops.departures[event.direction]) {
      if (event.micro >= kSendsInFlight) writer_.emit(Kind::Wait, departure.messages, event.micro - kSendsInFlight);
      writer_.run(departure.pack, event.micro);
    }
  }

  const Plan& plan_;
  bool training_;
  Writer writer_;
  size_t latest_pass_ = 0;  // Its first action.
  std::map<int, StageOps> stages_;
  std::map<std::pair<int, int>, std::vector<const Block*>> finished_by_;  // By stage and unit.
};

Program step_program(const Plan& plan, int rank, bool training, std::vector<PlacedTable>& tables) {
  Program program;
  StepBuilder(plan, rank, training, program, tables).build();
  map_memory(program);
  return program;
}

Program publish_program(const Plan& plan, int rank) {
  Program program;
  Writer writer(plan, rank, program);
  for (const Block& block : plan.blocks) writer.post_block(block, Exchange::Kind::Broadcast, block.holders, kWeights);
  writer.wait_for_blocks(0);
  return program;
}

bool uses(const Program& program, Region region) {
  return std::any_of(program.ops.begin(), program.ops.end(), [&](const Op& op) {
    return std::any_of(op.operands.begin(), op.operands.end(),
                       [&](const Operand& operand) { return operand.region == region; });
  });
}

}  // namespace

int64_t RankPlan::bytes() const { return std::accumulate(region_sizes.begin(), region_sizes.end(), int64_t{0}); }

Operand block_operand(const Plan& plan, int rank, const Block& block, Region region) {
  const int64_t offset =
      plan.holdings[plan.place_of(rank)].offset_of(plan.parameters[block.parameter].shape.name, block.box);
  return flat_operand(plan, region, offset, block.box.rows.size(), block.box.cols.size());
}

RankPlan make_rank_plan(const Plan& plan, int rank) {
  RankPlan own;
  own.train = step_program(plan, rank, true, own.tables);
  own.evaluate = step_program(plan, rank, false, own.tables);
  own.publish = publish_program(plan, rank);
  own.reports_loss = plan.place_of(rank) == plan.stages.back().places.begin;

  std::vector<int64_t>& sizes = own.region_sizes;
  sizes.resize(kRegions);
  sizes[kArena] = std::max(own.train.arena_size, own.evaluate.arena_size);
  const int64_t held = plan.holdings[plan.place_of(rank)].padded_values;
  sizes[kWeights] = held * device::size_of(plan.execution.dtype);
  sizes[kGradients] = held * device::kF32Bytes;
  sizes[kTables] = own.tables.empty() ? 0 : own.tables.back().end();
  for (const Region region : {kTokens, kTargets, kLosses}) {
    sizes[region] = uses(own.train, region) ? plan.micro_batches() * plan.micro_tokens() * kBytesPerToken : 0;
  }
  own.reads_tokens = sizes[kTokens] + sizes[kTargets] > 0;
  return own;
}

}  // namespace cinch::parallel
