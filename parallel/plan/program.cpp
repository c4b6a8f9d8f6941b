#include "parallel/plan/program.h"

#include <algorithm>
#include <deque>
#include <map>
#include <numeric>

#include "parallel/plan/memory_map.h"
#include "parallel/plan/muon.h"
#include "parallel/plan/stage_ops.h"

namespace cinch::parallel {
namespace {

using distributed::Collective;
using Kind = Action::Kind;

// Waiting later than one posts is always safe; this bounds the memory that it ties up.
constexpr int kSendsInFlight = 2;

bool touches(const Op& op, const Op& all_to_all) {
  return std::ranges::any_of(op.operands, [&](const Operand& operand) {
    return operand.buffer == all_to_all.operands[0].buffer || operand.buffer == all_to_all.operands[1].buffer;
  });
}

// Appends actions to a program.
class Writer {
 public:
  Writer(const Plan& plan, int rank, Program& program) : plan_(plan), rank_(rank), program_(program) {}

  void emit(Kind kind, const OpList& ops, int micro) {
    for (const int op : ops) program_.actions.push_back({kind, op, micro, event_});
  }

  void begin_pass(int event) {
    event_ = event;
    latest_pass_ = program_.actions.size();
  }

  // A message is due while the rank's latest pass runs, and should not have to wait for its end.
  void reserve(const OpList& ops, int micro) {
    for (const int op : ops) {
      program_.actions.insert(program_.actions.begin() + static_cast<ptrdiff_t>(latest_pass_),
                              {Kind::Reserve, op, micro, event_});
    }
  }

  // Ops whose result the next one needs, so a collective among them is awaited at once. An all-to-all is awaited only
  // by the first op that touches what it sends or receives.
  void run(const OpList& ops, int micro) {
    OpList in_flight;
    for (const int index : ops) {
      const Op& op = program_.ops[index];
      if (op.compute() != nullptr) {
        const auto unrelated = std::stable_partition(
            in_flight.begin(), in_flight.end(), [&](int all_to_all) { return touches(op, program_.ops[all_to_all]); });
        emit(Kind::Wait, {in_flight.begin(), unrelated}, micro);
        in_flight.erase(in_flight.begin(), unrelated);
        program_.actions.push_back({Kind::Run, index, micro, event_});
      } else if (op.communication()->collective.group >= 0) {
        program_.actions.push_back({Kind::Post, index, micro, event_});
        op.communication()->parts ? in_flight.push_back(index)
                                  : program_.actions.push_back({Kind::Wait, index, micro, event_});
      }
    }
    emit(Kind::Wait, in_flight, micro);
  }

  // Starts the collective of a block and of those that join it, if the rank takes part, and lets it overlap what
  // follows.
  void post_block(const Block& block, Collective::Kind kind, int group, Region region) {
    if (block.joins || !plan_.groups.contains(group, rank_)) return;
    wait_for_blocks(plan_.execution.traits().collectives_in_flight - 1);
    const Block* last = &block;
    while (last != &plan_.blocks.back() && last[1].joins) ++last;
    const Range extent{plan_.extent_of(rank_, block).begin, plan_.extent_of(rank_, *last).end};
    blocks_in_flight_.push_back(static_cast<int>(program_.ops.size()));
    program_.ops.push_back(
        collective_op({kind, block.owner, group}, {flat_operand(plan_, region, extent.begin, 1, extent.size())}));
    program_.actions.push_back({Kind::Post, blocks_in_flight_.back(), 0, event_});
  }

  void wait_for_blocks(size_t leave) {
    for (; blocks_in_flight_.size() > leave; blocks_in_flight_.pop_front()) {
      program_.actions.push_back({Kind::Wait, blocks_in_flight_.front(), 0, event_});
    }
  }

 private:
  const Plan& plan_;
  int rank_;
  Program& program_;
  std::deque<int> blocks_in_flight_;
  int event_ = -1;
  size_t latest_pass_ = 0;  // Its first action.
};

// Walks the plan's sequence of events, and writes out the rank's share of each.
class StepBuilder {
 public:
  StepBuilder(const Plan& plan, int rank, bool training, Program& program, std::vector<PlacedTable>& tables)
      : plan_(plan),
        training_(training),
        writer_(plan, rank, program),
        stages_(add_stage_ops(plan, rank, training, program, tables)),
        own_stages_(plan.stages.size()),
        expert_rank_(plan.replica_of(rank) % plan.layout.expert),
        last_micro_(plan.micro_batches() - 1) {
    program.micro_batches = plan.micro_batches();
    for (const auto& [index, ops] : stages_) own_stages_[index] = true;
    if (training) list_gradients(rank);
  }

  void build() {
    for (int index = 0; index < std::ssize(plan_.simulation.events); ++index) {
      const Event& event = plan_.simulation.events[index];
      if (!concerns_rank(event)) continue;
      if (event.kind == Event::Kind::Pass && stages_.contains(event.index)) writer_.begin_pass(index);
      event.kind == Event::Kind::Transfer ? transfer(event) : pass(event);
    }
    wait_for_last_sends(kForward);
    if (training_) wait_for_last_sends(kBackward);
    writer_.wait_for_blocks(0);
  }

 private:
  struct Gradient {
    std::vector<const Block*> blocks;
    int terms_left = 0;  // Units that have yet to add their last micro-batch.
  };

  // Of other stages' passes, only those that may finish a gradient.
  bool concerns_rank(const Event& event) const {
    if (event.part != kForward && !training_) return false;
    if (event.kind == Event::Kind::Pass) return own_stages_[event.index] || event.micro == last_micro_;
    const Route& route = plan_.routing.routes[event.index];
    return own_stages_[route.from] || own_stages_[route.to];
  }

  void list_gradients(int rank) {
    for (const Block& block : plan_.blocks) {
      if (plan_.groups.contains(block.contributors, rank))
        gradients_[plan_.parameters[block.parameter].shape.name].blocks.push_back(&block);
    }
    for (int stage = 0; stage < std::ssize(plan_.stages); ++stage) {
      for (int64_t unit = 0; unit < std::ssize(plan_.units[stage].front()); ++unit) {
        for_each_gradient(stage, unit, [](Gradient& gradient) { ++gradient.terms_left; });
      }
    }
  }

  // The ranks of a tensor group hold the same parameters. Expert-parallel ranks hold other experts, but in the same
  // weights of a unit, so all ranks meet the gradients that they share in one order.
  template <typename Visit>
  void for_each_gradient(int stage, int64_t unit, const Visit& visit) {
    for (const model::Weight& weight :
         plan_.units[stage][expert_rank_ * plan_.stages[stage].ranks.size()][unit].weights) {
      for (const model::WeightPart& part : weight.parts) {
        if (const auto found = gradients_.find(part.parameter.shape.name); found != gradients_.end())
          visit(found->second);
      }
    }
  }

  void wait_for_last_sends(Part direction) {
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
      const std::map<int, TransferOps>& departures = ops.departures[event.part];
      const std::map<int, TransferOps>& arrivals = ops.arrivals[event.part];
      if (departures.contains(event.index)) writer_.emit(Kind::Post, departures.at(event.index).messages, event.micro);
      if (!arrivals.contains(event.index)) continue;
      writer_.reserve(arrivals.at(event.index).messages, event.micro);
      writer_.emit(Kind::Post, arrivals.at(event.index).messages, event.micro);
    }
  }

  void pass(const Event& event) {
    const auto own = stages_.find(event.index);
    const StageOps* ops = own == stages_.end() ? nullptr : &own->second;
    const bool has_transfers = ops != nullptr && event.part != kWeightGradient;
    if (has_transfers) begin_pass(*ops, event);
    if (event.part != kForward) {
      backward(ops, event);
    } else if (ops != nullptr) {
      writer_.run(ops->forward, event.micro);
    }
    if (has_transfers) end_pass(*ops, event);
  }

  void begin_pass(const StageOps& ops, const Event& event) {
    writer_.run(ops.prepare[event.part], event.micro);
    for (const auto& [route, arrival] : ops.arrivals[event.part]) {
      writer_.emit(Kind::Wait, arrival.messages, event.micro);
      writer_.run(arrival.unpack, event.micro);
    }
  }

  // In the last micro-batch, a block's reduction follows the last unit that adds to it, and overlaps the rest. A rank
  // of another stage may take part too: that is how a tied head meets its embedding.
  void backward(const StageOps* ops, const Event& event) {
    const bool with_weights = event.part == kWeightGradient || plan_.simulation.tasks[event.index].unfinished == 0;
    const bool last = with_weights && event.micro == last_micro_;
    if (ops == nullptr && !last) return;
    for (auto unit = std::ssize(plan_.units[event.index].front()) - 1; unit >= 0; --unit) {
      if (ops != nullptr && event.part == kBackward) writer_.run(ops->backward[unit], event.micro);
      if (ops != nullptr && with_weights) writer_.run(ops->weight_gradient[unit], event.micro);
      if (last) for_each_gradient(event.index, unit, [&](Gradient& gradient) { finish_term(gradient); });
    }
  }

  void finish_term(Gradient& gradient) {
    if (--gradient.terms_left > 0) return;
    const auto kind = plan_.layout.shard_optimizer ? Collective::Kind::Reduce : Collective::Kind::AllReduce;
    for (const Block* block : gradient.blocks) writer_.post_block(*block, kind, block->contributors, kGradients);
  }

  void end_pass(const StageOps& ops, const Event& event) {
    for (const auto& [route, departure] : ops.departures[event.part]) {
      if (event.micro >= kSendsInFlight) writer_.emit(Kind::Wait, departure.messages, event.micro - kSendsInFlight);
      writer_.run(departure.pack, event.micro);
    }
  }

  const Plan& plan_;
  bool training_;
  Writer writer_;
  std::map<int, StageOps> stages_;
  std::vector<bool> own_stages_;
  int expert_rank_;
  int last_micro_;
  std::map<std::string, Gradient> gradients_;  // By parameter: those that the rank sums with others.
};

Program step_program(const Plan& plan, int rank, bool training, std::vector<PlacedTable>& tables) {
  Program program;
  StepBuilder(plan, rank, training, program, tables).build();
  map_memory(program);
  return program;
}

Program weight_all_gather_program(const Plan& plan, int rank) {
  Program program;
  Writer writer(plan, rank, program);
  for (const Block& block : plan.blocks) {
    if (!plan.layout.shard_optimizer && block.holders == block.contributors) continue;
    writer.post_block(block, Collective::Kind::Broadcast, block.holders, kWeights);
  }
  writer.wait_for_blocks(0);
  return program;
}

void add_cached_programs(const Plan& plan, RankPlan& own) {
  ensure(plan.forward_only && !plan.execution.documents && plan.layout.ranks() == 1 && plan.batch.sequence == 1 &&
             plan.micro_tokens() == device::kFewRows,
         "a plan with a cache is for a decoding step, on one rank");
  const auto program_for = [&](int64_t length, int64_t sequences) {
    Workload work = plan;
    Layout layout = plan.layout;
    work.batch = {length, sequences};
    layout.micro_batch = sequences;
    return SizedProgram{length * sequences, step_program(make_plan(work, layout), 0, false, own.tables)};
  };
  // The longer is enough for matmuls to be bound by arithmetic rather than by reading the weights.
  for (const int64_t length : {256, 64}) {
    if (length < plan.execution.cached_tokens) own.prefills.push_back(program_for(length, 1));
  }
  for (const int64_t rows : {1, 2, 4, 8, 12, 16, 24}) {
    if (plan.execution.traits().decodes_fewer_rows) own.decodes.push_back(program_for(1, rows));
  }
  own.decodes.push_back({device::kFewRows, own.evaluate});
}

bool uses(const Program& program, Region region) {
  return std::ranges::any_of(
      program.ops, [&](const Op& op) { return std::ranges::count(op.operands, region, &Operand::region) > 0; });
}

}  // namespace

Op collective_op(const Collective& collective, std::vector<Operand> operands, model::ListParts parts) {
  constexpr std::array kNames{"send", "receive", "all_reduce", "all_gather", "reduce", "broadcast", "all_to_all"};
  return {kNames.at(static_cast<size_t>(collective.kind)), std::move(operands),
          model::Communication<Collective>{collective, std::move(parts)}};
}

std::string program_text(const Program& program) {
  constexpr std::array kVerbs{"run", "reserve", "post", "wait for"};
  std::string text;
  for (const Action& action : program.actions) {
    text += fmt::format("{} {}, micro-batch {}\n", kVerbs.at(static_cast<size_t>(action.kind)),
                        program.ops[action.op].name, action.micro);
  }
  return text;
}

int64_t RankPlan::bytes() const { return std::accumulate(region_sizes.begin(), region_sizes.end(), int64_t{0}); }

int64_t RankPlan::pass_arena_size() const {
  int64_t size = std::max(train.arena_size, evaluate.arena_size);
  for (const auto* programs : {&prefills, &decodes}) {
    for (const SizedProgram& sized : *programs) size = std::max(size, sized.program.arena_size);
  }
  return size;
}

Program muon_program(const Plan& plan, int rank) {
  Program program = muon_rounds(plan, rank);
  if (!plan.layout.shard_optimizer) {
    // Every contributor takes the step, but only one rank has iterated.
    Writer writer(plan, rank, program);
    for (const Block& block : plan.blocks) {
      if (block.matrix >= 0) writer.post_block(block, Collective::Kind::Broadcast, block.contributors, kGradients);
    }
    writer.wait_for_blocks(0);
  }
  map_memory(program);
  return program;
}

Operand block_operand(const Plan& plan, int rank, const Block& block, Region region) {
  Operand operand =
      flat_operand(plan, region, plan.extent_of(rank, block).begin, block.box.rows.size(), block.box.cols.size());
  const LocalShards::Part& part = plan.shards_of(rank).part_of(plan.parameters[block.parameter].shape.name, block.box);
  ensure(!part.is_wide || part.box == block.box, "a wide weight is one block");
  operand.stride = part.stride;
  if (part.is_wide) operand.dtype = device::DType::F32;
  return operand;
}

RankPlan make_rank_plan(const Plan& plan, int rank) {
  RankPlan own;
  own.train = step_program(plan, rank, !plan.forward_only, own.tables);
  own.evaluate = step_program(plan, rank, false, own.tables);
  if (plan.execution.cached_tokens > 0) add_cached_programs(plan, own);
  if (plan.muon && !plan.forward_only) own.muon = muon_program(plan, rank);
  own.weight_all_gather = weight_all_gather_program(plan, rank);
  own.reports_loss = plan.rank_in_replica(rank) == plan.stages.back().ranks.begin;

  std::vector<int64_t>& sizes = own.region_sizes;
  sizes.resize(kRegions);
  sizes[kArena] = std::max(own.pass_arena_size(), own.muon.arena_size);
  const int64_t held = plan.shards_of(rank).padded_values;
  sizes[kWeights] = held * device::size_of(plan.execution.dtype);
  sizes[kGradients] = plan.forward_only ? 0 : held * device::kF32Bytes;
  sizes[kTables] = own.tables.empty() ? 0 : own.tables.back().end();
  sizes[kRouterSums] =
      plan.model.experts > 0 ? plan.model.layers() * (device::kRouterSums + plan.model.experts) * device::kF32Bytes : 0;
  const int64_t tokens =
      own.prefills.empty() ? plan.micro_batches() * plan.micro_tokens() : own.prefills.front().tokens;
  for (const Region region : {kTokens, kTargets, kPositions, kCacheRows, kLosses}) {
    sizes[region] = uses(own.train, region) ? tokens * kBytesPerToken : 0;
  }
  own.reads_tokens = sizes[kTokens] + sizes[kTargets] + sizes[kPositions] > 0;
  return own;
}

}  // namespace cinch::parallel
