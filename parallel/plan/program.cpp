#include "parallel/plan/program.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "device/experts.h"
#include "model/layers/cache.h"
#include "parallel/plan/bucket_actions.h"
#include "parallel/plan/memory_map.h"
#include "parallel/plan/stage_ops.h"
#include "parallel/plan/update.h"

namespace cinch::parallel {
namespace {

using distributed::Collective;
using Kind = Action::Kind;

// Waiting later than one posts is always safe; this bounds the memory that it ties up.
constexpr int kSendsInFlight = 2;

// Two all-to-alls that share a buffer have different rows of it.
bool must_wait(const Op& op, const Op& collective) {
  const bool is_all_to_all = collective.communication()->parts != nullptr;
  if (is_all_to_all && op.communication() != nullptr && op.communication()->parts) return false;
  return std::ranges::any_of(op.operands, [&](const Operand& operand) {
    return operand.buffer == collective.operands[0].buffer ||
           operand.buffer == collective.operands[is_all_to_all ? 1 : 0].buffer;
  });
}

// Appends actions to a program.
class Writer {
 public:
  explicit Writer(Program& program) : program_(program) {}

  void emit(Kind kind, const OpList& ops, int micro) {
    for (const int op : ops) emit({.kind = kind, .op = op, .micro = micro});
  }

  void emit(Action action) {
    action.event = event_;
    program_.actions.push_back(action);
  }

  void begin_pass(int event) {
    event_ = event;
    latest_pass_ = program_.actions.size();
  }

  // A message is due while the rank's latest pass runs, and should not have to wait for its end.
  void reserve(const OpList& ops, int micro) {
    for (const int op : ops) {
      program_.actions.insert(program_.actions.begin() + static_cast<ptrdiff_t>(latest_pass_++),
                              {Kind::Reserve, false, op, micro, event_});
    }
  }

  // A collective is awaited only by the first op that touches what it sends or receives.
  void run(const OpList& ops, int micro) {
    OpList in_flight;
    for (const int index : ops) {
      const Op& op = program_.ops[index];
      const auto unrelated = std::stable_partition(
          in_flight.begin(), in_flight.end(), [&](int collective) { return must_wait(op, program_.ops[collective]); });
      emit(Kind::Wait, {in_flight.begin(), unrelated}, micro);
      in_flight.erase(in_flight.begin(), unrelated);
      if (op.compute() != nullptr) {
        emit(Kind::Run, {index}, micro);
      } else if (op.communication()->collective.group >= 0) {
        emit(Kind::Post, {index}, micro);
        in_flight.push_back(index);
      }
    }
    emit(Kind::Wait, in_flight, micro);
  }

 private:
  Program& program_;
  int event_ = Action::kStart;
  size_t latest_pass_ = 0;  // Its first action but for reservations.
};

// Walks the plan's sequence of events, and writes out the rank's share of each.
class StepBuilder {
 public:
  StepBuilder(const Plan& plan, int rank, const Shares& shares, bool training, Program& program,
              std::vector<PlacedTable>& tables)
      : plan_(plan),
        training_(training),
        writer_(program),
        stages_(add_stage_ops(plan, rank, shares, training, program, tables)) {
    program.micro_batches = plan.micro_batches();
    std::vector<UnitPass> passes;
    for (const Event& event : plan.timetable.events) {
      if (event.kind != Event::Kind::Pass || !concerns_rank(event)) continue;
      for (const UnitOps& unit : units_in(event)) passes.push_back({event.micro, unit.uses});
    }
    bucket_actions_ = bucket_actions(plan, rank, shares, passes, training, program);
  }

  void build() {
    emit_bucket_actions(0);
    writer_.begin_pass(Action::kStart);
    for (int index = 0; index < std::ssize(plan_.timetable.events); ++index) {
      const Event& event = plan_.timetable.events[index];
      if (!concerns_rank(event)) continue;
      if (event.kind == Event::Kind::Pass) writer_.begin_pass(index);
      event.kind == Event::Kind::Transfer ? transfer(event) : pass(stages_.at(event.index), event);
    }
    writer_.begin_pass(Action::kReduce);
    emit_bucket_actions(PlacedAction::before(unit_passes_));
    wait_for_last_sends(kForward);
    if (training_) wait_for_last_sends(kBackward);
  }

 private:
  bool concerns_rank(const Event& event) const {
    if (event.part != kForward && !training_) return false;
    if (event.kind == Event::Kind::Pass) return stages_.contains(event.index);
    const Route& route = plan_.routing.routes[event.index];
    return stages_.contains(route.from) || stages_.contains(route.to);
  }

  const std::vector<UnitOps>& units_in(const Event& pass) const {
    const StageOps& ops = stages_.at(pass.index);
    const bool is_last_backward = pass.part == kBackward && pass.micro + 1 == plan_.micro_batches();
    return is_last_backward ? ops.last_backward : ops.passes.at(pass.part);
  }

  void emit_bucket_actions(int64_t position) {
    for (; emitted_ < bucket_actions_.size() && bucket_actions_[emitted_].position == position; ++emitted_)
      writer_.emit(bucket_actions_[emitted_].action);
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

  void pass(const StageOps& ops, const Event& event) {
    if (event.part != kWeightGradient) begin_pass(ops, event);
    for (const UnitOps& unit : units_in(event)) {
      emit_bucket_actions(PlacedAction::before(unit_passes_));
      writer_.run(unit.ops, event.micro);
      emit_bucket_actions(PlacedAction::after(unit_passes_++));
    }
    if (event.part != kWeightGradient) end_pass(ops, event);
  }

  void begin_pass(const StageOps& ops, const Event& event) {
    writer_.run(ops.prepare[event.part], event.micro);
    for (const auto& [route, arrival] : ops.arrivals[event.part]) {
      writer_.emit(Kind::Wait, arrival.messages, event.micro);
      writer_.run(arrival.unpack, event.micro);
    }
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
  std::vector<PlacedAction> bucket_actions_;
  size_t emitted_ = 0;       // Of those.
  int64_t unit_passes_ = 0;  // So far.
};

Program step_program(const Plan& plan, int rank, bool training, RankPlan& own) {
  Program program;
  StepBuilder(plan, rank, own.shares, training, program, own.tables).build();
  if (!training && has_losses(plan, rank))
    program.append(collective_op({Collective::Kind::AllGather, -1, plan.context_groups[rank]}, {all_losses(plan)}));
  map_memory(program);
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
    return SizedProgram{length * sequences, step_program(make_plan(work, layout), 0, false, own)};
  };
  // The longer is enough for matmuls to be bound by arithmetic rather than by reading the weights.
  for (const int64_t length : {model::kLongestCachedPass, int64_t{64}}) {
    if (length < plan.execution.cached_tokens) own.prefills.push_back(program_for(length, 1));
  }
  for (const int64_t rows : {1, 2, 4, 8, 12, 16, 24}) {
    if (plan.execution.traits().decodes_fewer_rows) own.decodes.push_back(program_for(1, rows));
  }
  own.decodes.push_back({device::kFewRows, own.evaluate});
}

// Documents change no weight, slice or route, so all of the plan holds but for its units.
Program documents_program(Plan plan, int rank, RankPlan& own) {
  plan.execution.documents = true;
  plan.built_replicas.clear();
  return step_program(plan, rank, false, own);
}

// Of kSums.
int64_t values_before_norms(const Plan& plan) {
  const int64_t of_routers =
      plan.model.experts > 0 ? plan.model.layers() * (device::kRouterSums + plan.model.experts) : 0;
  return kRouterSumsOffset / device::kF32Bytes + of_routers;
}

bool uses(const Program& program, Region region) {
  return std::ranges::any_of(
      program.ops, [&](const Op& op) { return std::ranges::count(op.operands, region, &Operand::region) > 0; });
}

}  // namespace

Op collective_op(const Collective& collective, std::vector<Operand> operands, model::ListParts parts) {
  constexpr std::array kNames{"send", "receive", "all_reduce", "all_gather", "reduce_scatter", "all_to_all"};
  return {kNames.at(static_cast<size_t>(collective.kind)), std::move(operands),
          model::Communication<Collective>{collective, std::move(parts)}};
}

Op zero_op(const Operand& x) { return {"zero", {x}, *model::zero_phase({}).compute()}; }
Op copy_op(const Operand& to, const Operand& from) {
  return {"copy", {to, from}, *model::copy_phase({}, {}).compute()};
}
Op add_op(const Operand& to, const Operand& from) { return {"add", {to, from}, *model::add_phase({}, {}).compute()}; }

int Program::add(Op op) {
  ops.push_back(std::move(op));
  return static_cast<int>(ops.size()) - 1;
}

int Program::add_buffer(int64_t bytes) {
  buffer_sizes.push_back(bytes);
  return static_cast<int>(buffer_sizes.size()) - 1;
}

void Program::append(Op op) {
  if (op.compute() != nullptr) return actions.push_back({.kind = Kind::Run, .op = add(std::move(op))});
  if (op.communication()->collective.group < 0) return;
  const int index = add(std::move(op));
  for (const Kind kind : {Kind::Post, Kind::Wait}) actions.push_back({.kind = kind, .op = index});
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

bool has_losses(const Plan& plan, int rank) { return plan.rank_in_replica(rank) == plan.stages.back().ranks.begin; }

Operand all_losses(const Plan& plan) {
  const int64_t most = plan.micro_batches() * plan.tokens_of(0);
  return {kLosses, -1, 0, plan.layout.context, most, most};
}

Operand own_losses(const Plan& plan, int rank) {
  const int64_t row = plan.context_rank_of(rank);
  const int64_t tokens = plan.micro_batches_of(rank).size() * plan.tokens_of(rank);
  return all_losses(plan).view({{row, row + 1}, {0, tokens}}).reshaped(1);
}

Operand sums_operand(const Plan& plan) {
  const Operand last = norm_sums(plan, Norm::Stream);
  const int64_t values = last.offset / device::kF32Bytes + last.cols;
  return {kSums, -1, 0, 1, values, values};
}

Operand norm_sums(const Plan& plan, Norm norm) {
  const int64_t parts = plan.execution.norms ? plan.model.layers() + 2 : 0;
  return {kSums, -1, (values_before_norms(plan) + static_cast<int>(norm) * parts) * device::kF32Bytes, 1, parts, parts};
}

Program train_program(const Plan& plan, int rank) {
  Program program;
  std::vector<PlacedTable> tables;
  StepBuilder(plan, rank, shares_of(plan, rank), true, program, tables).build();
  return program;
}

RankPlan make_rank_plan(const Plan& plan, int rank) {
  RankPlan own{shares_of(plan, rank)};
  own.train = step_program(plan, rank, !plan.forward_only, own);
  own.evaluate = step_program(plan, rank, false, own);
  if (plan.execution.scores_documents) own.evaluate_documents = documents_program(plan, rank, own);
  if (plan.execution.cached_tokens > 0) add_cached_programs(plan, own);
  if (!plan.forward_only) own.update = update_program(plan, rank, own.shares);
  map_memory(own.update);
  // Also where the rank has no part in a round, so that all replicas take the same.
  for (const int64_t bytes : own.update.buffer_sizes) own.update.arena_size = std::max(own.update.arena_size, bytes);
  own.weight_all_gather = weight_all_gather_program(plan, rank, own.shares);
  own.reports_loss = has_losses(plan, rank) && plan.context_rank_of(rank) == 0;

  std::vector<int64_t>& sizes = own.region_sizes;
  sizes.resize(kRegions);
  sizes[kArena] = std::max(
      {own.train.arena_size, own.evaluate.arena_size, own.evaluate_documents.arena_size, own.update.arena_size});
  for (const auto* programs : {&own.prefills, &own.decodes}) {
    for (const SizedProgram& sized : *programs) sizes[kArena] = std::max(sizes[kArena], sized.program.arena_size);
  }
  sizes[kWeights] = own.shares.weight_bytes;
  sizes[kGradients] = plan.forward_only ? 0 : own.shares.gradient_bytes;
  sizes[kStates] = plan.forward_only ? 0 : own.shares.state_bytes;
  sizes[kTables] = own.tables.empty() ? 0 : own.tables.back().end();
  sizes[kSums] = sums_operand(plan).cols * device::kF32Bytes;
  const int64_t tokens = own.prefills.empty() ? plan.micro_batches() * plan.tokens_of(0) : own.prefills.front().tokens;
  for (const Region region : {kTokens, kTargets, kPositions, kCacheRows, kLosses}) {
    sizes[region] = uses(own.train, region) || uses(own.evaluate_documents, region) ? tokens * kBytesPerToken : 0;
  }
  sizes[kLosses] *= plan.layout.context;
  own.reads_tokens = sizes[kTokens] + sizes[kTargets] + sizes[kPositions] > 0;
  return own;
}

}  // namespace cinch::parallel
