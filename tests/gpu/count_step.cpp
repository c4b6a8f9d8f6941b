// Counts one rank's training step from its programs, and prices it by the planner's H100. Nothing runs.
// Usage: count_step PRESET RANKS RANK [key=value ...]
#include <map>

#include "parallel/plan/program.h"
#include "parallel/plan/recorder.h"
#include "tests/support/runs.h"

namespace cinch::test {
namespace {

using device::Tensor;
using parallel::Action;
using parallel::Work;

class Tally {
 public:
  explicit Tally(const parallel::Plan& plan) : plan_(plan) {}

  void add(const parallel::Program& program, int expert_rank) {
    for (const Action& action : program.actions) {
      const parallel::Op& op = program.ops[action.op];
      if (action.kind == Action::Kind::Run && action.micro == 0 && action.event >= 0) add_op(op);
      if (action.kind == Action::Kind::Post) add_collective(op, expert_rank);
    }
  }

  void print() const {
    constexpr std::array kCollectives{"send", "receive", "all-reduce", "all-gather", "reduce-scatter", "all-to-all"};
    const double step = plan_.simulation.seconds;
    const auto percent = [&](double seconds) { return 100 * seconds * plan_.micro_batches() / step; };
    fmt::print("{} micro-batches of {} tokens, in a simulated step of {:.3f} s\n\n", plan_.micro_batches(),
               plan_.micro_tokens(), step);
    fmt::print("{:20}{:>8}{:>10}{:>10}{:>10}\n", "per micro-batch", "calls", "GB", "TFLOP", "% of step");
    for (const auto& [name, row] : ops_) {
      fmt::print("{:20}{:8.0f}{:10.2f}{:10.2f}{:10.2f}\n", name, row.work.calls, row.work.bytes / 1e9,
                 row.work.flops / 1e12, percent(row.seconds));
    }
    fmt::print("{:48}{:10.2f}\n", "of all that, for misaligned rows", percent(misaligned_seconds_));
    if (!collectives_.empty()) fmt::print("\n{:20}{:>8}{:>10}\n", "per step", "calls", "GB");
    for (const auto& [kind, work] : collectives_) {
      fmt::print("{:20}{:8.0f}{:10.2f}\n", kCollectives.at(static_cast<size_t>(kind)), work.calls, work.bytes / 1e9);
    }
  }

 private:
  struct Row {
    Work work;
    double seconds = 0;
  };

  static std::vector<Tensor> operands_of(const parallel::Op& op, int64_t stride_multiple = 1) {
    std::vector<Tensor> tensors;
    tensors.reserve(op.operands.size());
    for (const parallel::Operand& x : op.operands) {
      tensors.push_back({nullptr, x.rows, x.cols, round_up(x.stride, stride_multiple), x.dtype});
    }
    return tensors;
  }

  void add_op(const parallel::Op& op) {
    parallel::Recorder recorder(plan_.machine);
    parallel::Recorder aligned(plan_.machine);
    op.compute()->run({recorder}, operands_of(op));
    op.compute()->run({aligned}, operands_of(op, 8));
    misaligned_seconds_ += recorder.seconds(plan_.speed) - aligned.seconds(plan_.speed);
    for (int kind = 0; kind < parallel::kOpKinds; ++kind) {
      const Work& work = recorder.work().at(kind);
      if (work.calls == 0) continue;
      const bool waits = work.bytes == 0;  // The recorder prices a wait as some empty copies.
      Row& row = ops_[waits ? "host wait" : parallel::kOpKindNames.at(kind)];
      row.work = {row.work.calls + (waits ? 1 : work.calls), row.work.flops + work.flops, row.work.bytes + work.bytes};
      row.seconds += work.dot(plan_.speed.seconds.at(kind));
    }
  }

  // Of an all-to-all, it counts what leaves the rank when all experts have equal loads.
  void add_collective(const parallel::Op& op, int expert_rank) {
    const std::vector<Tensor> operands = operands_of(op);
    std::vector<device::AllToAllPart> parts;
    parallel::Recorder unused(plan_.machine);
    const auto& [collective, list_parts] = *op.communication();
    list_parts ? list_parts({unused}, operands, parts) : parts.push_back({-1, operands[0], true});
    Work& work = collectives_[collective.kind];
    work.calls += 1;
    for (const device::AllToAllPart& part : parts) {
      if (part.outgoing && part.peer != expert_rank) work.bytes += static_cast<double>(part.tensor.bytes());
    }
  }

  const parallel::Plan& plan_;
  std::map<std::string, Row> ops_;
  std::map<distributed::Collective::Kind, Work> collectives_;
  double misaligned_seconds_ = 0;
};

void count_step(const Overrides& words) {
  if (words.size() < 3) throw InputError("usage: count_step PRESET RANKS RANK [key=value ...]");
  const int ranks = std::stoi(words[1]);
  const int rank = std::stoi(words[2]);
  if (rank < 0 || rank >= ranks) throw InputError("there is no rank {} of {}", rank, ranks);
  const parallel::Plan plan =
      plan_of(words[0], Overrides{"device=cuda"} + Overrides(words.begin() + 3, words.end()), ranks);
  const parallel::RankPlan own = parallel::make_rank_plan(plan, rank);
  Tally tally(plan);
  tally.add(own.train, plan.expert_rank_of(rank));
  tally.print();
}

}  // namespace
}  // namespace cinch::test

int main(int count, char** words) {
  try {
    cinch::test::count_step({words + 1, words + count});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "count_step: %s\n", error.what());
    return 2;
  }
}
