#include "parallel/plan/muon.h"

#include <algorithm>
#include <map>

#include "device/muon.h"
#include "parallel/plan/stage_ops.h"

namespace cinch::parallel {
namespace {

using device::kF32Bytes;
using device::Tensor;

// A matrix with its blocks.
struct Job {
  const HiddenMatrix* matrix = nullptr;
  std::vector<const Block*> blocks;
};

// Rows travel, and are iterated on, with their padding: zeros change nothing, and stay zero.
Operand with_padding(Operand rows) {
  rows.cols = rows.stride;
  return rows;
}

Op copy_op(const Operand& to, const Operand& from) {
  return {{to, from}, [](const model::Pass& pass, std::span<const Tensor> t) { pass.stream.copy(t[0], t[1], 1); }};
}

class Round {
 public:
  Round(const Plan& plan, int rank, Range tensor_group, Program& program)
      : plan_(plan), rank_(rank), tensor_group_(tensor_group), program_(program) {}

  // All members add all jobs, in one order.
  void add(const Job& job) {
    const int worker = job.matrix->worker;
    const bool crosses =
        std::any_of(job.blocks.begin(), job.blocks.end(), [&](const Block* block) { return block->owner != worker; });
    collectives_ = collectives_ || crosses;
    if (worker == rank_) return matrices_.push_back(!crosses && is_held_whole(job) ? in_place(job) : gathered(job));
    for (const Block* block : job.blocks) {
      if (block->owner == rank_) add_message(with_padding(gradient_of(*block)), worker, true);
    }
  }

  void write(int group) {
    if (collectives_) collective(group, false);
    for (const auto& [whole, part] : copies_) run(copy_op(whole, part));
    if (!matrices_.empty()) iterate();
    for (const auto& [whole, part] : copies_) run(copy_op(part, whole));
    if (collectives_) collective(group, true);
  }

 private:
  Operand gradient_of(const Block& block) const { return block_operand(plan_, rank_, block, kGradients); }
  const LocalShards::Part& part_of(int rank, const Block& block) const {
    return plan_.shards_of(rank).part_of(plan_.parameters[block.parameter].shape.name, block.box);
  }

  Operand buffer(int64_t rows, int64_t cols) {
    program_.buffer_sizes.push_back(rows * cols * kF32Bytes);
    return {kArena, static_cast<int>(program_.buffer_sizes.size()) - 1, 0, rows, cols, cols};
  }

  void add_message(const Operand& rows, int peer, bool to_worker) {
    messages_.push_back(rows);
    pieces_.push_back({.peer = static_cast<int>(peer - tensor_group_.begin), .outgoing = to_worker});
  }

  bool is_held_whole(const Job& job) const { return part_of(rank_, *job.blocks[0]).box.contains(job.matrix->box); }
  Operand in_place(const Job& job) const { return with_padding(gradient_of({job.matrix->parameter, job.matrix->box})); }

  Operand gathered(const Job& job) {
    const Operand whole = buffer(job.matrix->box.rows.size(), job.matrix->box.cols.size());
    for (const Block* block : job.blocks) {
      const Operand place = view(whole, block->box.within(job.matrix->box));
      const int64_t stride = part_of(block->owner, *block).stride;
      if (block->owner == rank_) {
        copies_.emplace_back(place, gradient_of(*block));
      } else if (stride == whole.cols && place.cols == whole.cols) {
        add_message(place, block->owner, false);
      } else {
        const Operand message = buffer(place.rows, stride);
        add_message(message, block->owner, false);
        copies_.emplace_back(place, view(message, {{0, place.rows}, {0, place.cols}}));
      }
    }
    return whole;
  }

  void run(Op op) {
    program_.actions.push_back({Action::Kind::Run, static_cast<int>(program_.ops.size())});
    program_.ops.push_back(std::move(op));
  }

  void collective(int group, bool returns) {
    for (const Action::Kind kind : {Action::Kind::Post, Action::Kind::Wait})
      program_.actions.push_back({kind, static_cast<int>(program_.ops.size())});
    const auto list = [parts = pieces_, returns](const model::Pass& /*pass*/, std::span<const Tensor> tensors,
                                                 std::vector<model::AllToAllPart>& listed) {
      for (size_t i = 0; i < parts.size(); ++i)
        listed.push_back({parts[i].peer, tensors[i], parts[i].outgoing != returns});
    };
    program_.ops.push_back({.operands = messages_,
                            .collective = {.kind = distributed::Collective::Kind::AllToAll, .group = group},
                            .parts = list});
  }

  void iterate() {
    const model::Execution& execution = plan_.execution;
    int64_t bytes = 0;
    for (const Operand& x : matrices_)
      bytes = std::max(bytes, device::muon::scratch_bytes(x.rows, x.cols, execution.on_gpu, execution.muon_dtype()));
    std::vector<Operand> operands = matrices_;
    operands.push_back(buffer(std::min(kScratchMatrices, std::ssize(matrices_)), bytes / kF32Bytes));
    run({std::move(operands),
         [dtype = execution.muon_dtype()](const model::Pass& pass, std::span<const Tensor> tensors) {
           pass.stream.orthogonalize({tensors.first(tensors.size() - 1), tensors.back(), dtype});
         }});
  }

  const Plan& plan_;
  int rank_;
  Range tensor_group_;
  Program& program_;
  bool collectives_ = false;
  std::vector<Operand> messages_;
  std::vector<model::AllToAllPart> pieces_;          // For each of those, on the way to the workers.
  std::vector<std::pair<Operand, Operand>> copies_;  // A place in a whole matrix, and where else that block lies.
  std::vector<Operand> matrices_;
};

// Each member's, the costliest first and equal shapes together.
std::vector<std::vector<Job>> jobs_of(const Plan& plan, Range tensor_group) {
  std::map<int, Job> by_matrix;
  for (const Block& block : plan.blocks) {
    if (block.matrix < 0 || !tensor_group.contains(plan.matrices[block.matrix].worker)) continue;
    by_matrix.try_emplace(block.matrix, Job{&plan.matrices[block.matrix]}).first->second.blocks.push_back(&block);
  }
  std::vector<std::vector<Job>> jobs(tensor_group.size());
  for (auto& [index, job] : by_matrix) jobs[job.matrix->worker - tensor_group.begin].push_back(std::move(job));
  const auto key = [](const Job& job) { return std::pair(job.matrix->flops, job.matrix->box.rows.size()); };
  for (std::vector<Job>& own : jobs)
    std::stable_sort(own.begin(), own.end(), [&](const Job& a, const Job& b) { return key(a) > key(b); });
  return jobs;
}

size_t count_rounds(const std::vector<std::vector<Job>>& jobs) {
  int64_t largest = 1;
  int64_t most = 0;
  for (const std::vector<Job>& own : jobs) {
    int64_t values = 0;
    for (const Job& job : own) {
      values += job.matrix->box.size();
      largest = std::max(largest, job.matrix->box.size());
    }
    most = std::max(most, values);
  }
  return ceil_div(most, kMatricesPerRound * largest);
}

}  // namespace

// Dealing sorted lists out in turn gives all members about the same work in every round.
Program muon_rounds(const Plan& plan, int rank) {
  int group = 0;
  while (!plan.layout.ranks_of(group).contains(plan.rank_in_replica(rank))) ++group;
  const Range tensor_group = plan.layout.ranks_of(group).shifted(rank - plan.rank_in_replica(rank));
  const std::vector<std::vector<Job>> jobs = jobs_of(plan, tensor_group);
  const size_t rounds = count_rounds(jobs);
  Program program;
  for (size_t first = 0; first < rounds; ++first) {
    Round round(plan, rank, tensor_group, program);
    for (const std::vector<Job>& own : jobs) {
      for (size_t index = first; index < own.size(); index += rounds) round.add(own[index]);
    }
    round.write(plan.tensor_groups[plan.replica_of(rank)][group]);
  }
  return program;
}

std::vector<MuonLoad> muon_loads(const Plan& plan) {
  std::vector<MuonLoad> loads(plan.layout.ranks());
  for (const HiddenMatrix& matrix : plan.matrices) loads[matrix.worker].flops += matrix.flops;
  for (const Block& block : plan.blocks) {
    if (block.matrix < 0 || block.owner == plan.matrices[block.matrix].worker) continue;
    const int64_t values = block.box.rows.size() * block_operand(plan, block.owner, block, kGradients).stride;
    for (const int rank : {block.owner, plan.matrices[block.matrix].worker})
      loads[rank].sent_bytes += values * kF32Bytes;
  }
  return loads;
}

}  // namespace cinch::parallel
