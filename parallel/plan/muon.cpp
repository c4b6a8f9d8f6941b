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
struct MatrixTask {
  const HiddenMatrix* matrix = nullptr;
  std::vector<const Block*> blocks;
};

// Rows travel, and are iterated on, with their padding: zeros change nothing, and stay zero.
Operand with_padding(Operand rows) {
  rows.cols = rows.stride;
  return rows;
}

Op copy_op(const Operand& to, const Operand& from) {
  return {"copy", {to, from}, *model::copy_phase({}, {}).compute()};
}

class Round {
 public:
  Round(const Plan& plan, int rank, Range tensor_group, Program& program)
      : plan_(plan), rank_(rank), tensor_group_(tensor_group), program_(program) {}

  // All ranks of the group add all tasks, in one order.
  void add(const MatrixTask& task) {
    const int worker = task.matrix->worker;
    const bool crosses = std::ranges::any_of(task.blocks, [&](const Block* block) { return block->owner != worker; });
    communicates_ = communicates_ || crosses;
    if (worker == rank_) return matrices_.push_back(!crosses && is_held_whole(task) ? in_place(task) : gathered(task));
    for (const Block* block : task.blocks) {
      if (block->owner == rank_) add_message(with_padding(gradient_of(*block)), worker, true);
    }
  }

  void write(int group) {
    if (communicates_) collective(group, false);
    for (const auto& [whole, part] : copies_) run(copy_op(whole, part));
    if (!matrices_.empty()) iterate();
    for (const auto& [whole, part] : copies_) run(copy_op(part, whole));
    if (communicates_) collective(group, true);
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
    parts_.push_back({.peer = static_cast<int>(peer - tensor_group_.begin), .outgoing = to_worker});
  }

  bool is_held_whole(const MatrixTask& task) const {
    return part_of(rank_, *task.blocks[0]).box.contains(task.matrix->box);
  }
  Operand in_place(const MatrixTask& task) const {
    return with_padding(gradient_of({task.matrix->parameter, task.matrix->box}));
  }

  Operand gathered(const MatrixTask& task) {
    const Operand whole = buffer(task.matrix->box.rows.size(), task.matrix->box.cols.size());
    for (const Block* block : task.blocks) {
      const Operand place = view(whole, block->box.within(task.matrix->box));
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
    const auto list = [parts = parts_, returns](const model::Pass& /*pass*/, std::span<const Tensor> tensors,
                                                std::vector<device::AllToAllPart>& listed) {
      for (size_t i = 0; i < parts.size(); ++i)
        listed.push_back({parts[i].peer, tensors[i], parts[i].outgoing != returns});
    };
    program_.ops.push_back(
        collective_op({.kind = distributed::Collective::Kind::AllToAll, .group = group}, messages_, list));
  }

  void iterate() {
    const model::Execution& execution = plan_.execution;
    int64_t bytes = 0;
    for (const Operand& x : matrices_)
      bytes = std::max(bytes, execution.traits().muon_scratch_bytes(x.rows, x.cols, execution.muon_dtype()));
    std::vector<Operand> operands = matrices_;
    operands.push_back(buffer(std::min(kScratchMatrices, std::ssize(matrices_)), bytes / kF32Bytes));
    const auto kernel = [dtype = execution.muon_dtype()](const model::Pass& pass, std::span<const Tensor> tensors) {
      pass.stream.orthogonalize({tensors.first(tensors.size() - 1), tensors.back(), dtype});
    };
    run({"orthogonalize", std::move(operands), model::Compute{kernel}});
  }

  const Plan& plan_;
  int rank_;
  Range tensor_group_;
  Program& program_;
  bool communicates_ = false;
  std::vector<Operand> messages_;
  std::vector<device::AllToAllPart> parts_;          // For each of those, on the way to the workers.
  std::vector<std::pair<Operand, Operand>> copies_;  // A place in a whole matrix, and where else that block lies.
  std::vector<Operand> matrices_;
};

// Each rank's, the costliest first and equal shapes together.
std::vector<std::vector<MatrixTask>> tasks_of(const Plan& plan, Range tensor_group) {
  std::map<int, MatrixTask> by_matrix;
  for (const Block& block : plan.blocks) {
    if (block.matrix < 0 || !tensor_group.contains(plan.matrices[block.matrix].worker)) continue;
    by_matrix.try_emplace(block.matrix, MatrixTask{&plan.matrices[block.matrix]})
        .first->second.blocks.push_back(&block);
  }
  std::vector<std::vector<MatrixTask>> tasks(tensor_group.size());
  for (auto& [index, task] : by_matrix) tasks[task.matrix->worker - tensor_group.begin].push_back(std::move(task));
  const auto key = [](const MatrixTask& task) { return std::pair(task.matrix->flops, task.matrix->box.rows.size()); };
  for (std::vector<MatrixTask>& own : tasks) std::ranges::stable_sort(own, std::greater(), key);
  return tasks;
}

size_t count_rounds(const std::vector<std::vector<MatrixTask>>& tasks) {
  int64_t largest = 1;
  int64_t most = 0;
  for (const std::vector<MatrixTask>& own : tasks) {
    int64_t values = 0;
    for (const MatrixTask& task : own) {
      values += task.matrix->box.size();
      largest = std::max(largest, task.matrix->box.size());
    }
    most = std::max(most, values);
  }
  return ceil_div(most, kMatricesPerRound * largest);
}

}  // namespace

// Round-robin over sorted lists gives all ranks about the same work in every round.
Program muon_rounds(const Plan& plan, int rank) {
  int pipeline_rank = 0;
  while (!plan.layout.ranks_of(pipeline_rank).contains(plan.rank_in_replica(rank))) ++pipeline_rank;
  const Range tensor_group = plan.layout.ranks_of(pipeline_rank).shifted(rank - plan.rank_in_replica(rank));
  const std::vector<std::vector<MatrixTask>> tasks = tasks_of(plan, tensor_group);
  const size_t rounds = count_rounds(tasks);
  Program program;
  for (size_t first = 0; first < rounds; ++first) {
    Round round(plan, rank, tensor_group, program);
    for (const std::vector<MatrixTask>& own : tasks) {
      for (size_t index = first; index < own.size(); index += rounds) round.add(own[index]);
    }
    round.write(plan.tensor_groups[plan.replica_of(rank)][pipeline_rank]);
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
