#pragma once

#include <cstdint>
#include <vector>

#include "distributed/communicator.h"
#include "model/unit.h"
#include "parallel/plan/ownership.h"

namespace cinch::parallel {

// A phase with its operands placed, and its collective's ranks named.
using Op = model::BasicOp<Operand, distributed::Collective>;
Op collective_op(const distributed::Collective& collective, std::vector<Operand> operands, model::ListParts parts = {});
Op zero_op(const Operand& x);
Op copy_op(const Operand& to, const Operand& from);
Op add_op(const Operand& to, const Operand& from);

struct Action {
  // Reserve sets a receive's buffer aside ahead of its Post, so that it can overlap the ops between the two.
  enum class Kind : uint8_t { Run, Reserve, Post, Wait };
  // In the place of an event: before the first pass, and after the last.
  static constexpr int kStart = -1;
  static constexpr int kReduce = -2;
  static constexpr int kUpdate = -3;
  static constexpr int kMuon = -4;  // Its iteration, within the update.

  Kind kind = Kind::Run;
  bool of_bucket = false;  // Other replicas need it, also where this one lacks the micro-batch.
  int op = 0;
  int micro = 0;
  int event = kStart;  // Of the timetable: the latest pass that the rank has begun.
};

// All that one rank does in one go, in order.
struct Program {
  std::vector<Op> ops;
  std::vector<Action> actions;
  int micro_batches = 1;

  std::vector<int64_t> buffer_sizes;
  std::vector<int64_t> buffer_offsets;  // Per buffer and micro-batch.
  int64_t arena_size = 0;

  size_t slot(int buffer, int micro) const { return static_cast<size_t>(buffer) * micro_batches + micro; }
  // Both return the new one's index.
  int add(Op op);
  int add_buffer(int64_t bytes);
  // Adds the op with its actions. A collective is awaited at once, and left out if it has no group.
  void append(Op op);
};

// An action to a line, such as "post all_reduce, micro-batch 2".
std::string program_text(const Program& program);

struct SizedProgram {
  int64_t tokens = 0;
  Program program;
};

struct PlacedTable {
  model::Table table;
  int64_t offset = 0;

  int64_t end() const {
    return offset + device::aligned_values(table.rows * table.cols) * device::size_of(table.dtype);
  }
  Operand operand() const { return {kTables, -1, offset, table.rows, table.cols, table.cols, table.dtype}; }
};

struct RankPlan {
  Shares shares;
  Program train;   // From the owners' weights and the tokens to losses, and to summed gradients on the owners.
  Program update;  // The rest of a step.
  Program weight_all_gather;  // From the owners' weights to all who keep them. `evaluate` needs that first.
  Program evaluate;  // From tokens to losses. Leaving out the last micro-batches keeps it valid, as it does `train`.
  Program evaluate_documents;  // With Execution::scores_documents.
  // With a cache, `evaluate` for other shapes: for ever fewer tokens of one sequence, and for ever more tokens that may
  // each belong to any.
  std::vector<SizedProgram> prefills, decodes;

  std::vector<PlacedTable> tables;
  std::vector<int64_t> region_sizes;
  bool reads_tokens = false;  // Or targets, or positions.
  bool reports_loss = false;  // True of one rank in each data-parallel replica.

  int64_t bytes() const;
};

RankPlan make_rank_plan(const Plan& plan, int rank);
// Its `train` alone, with no memory mapped.
Program train_program(const Plan& plan, int rank);

// True of one rank in each replica.
bool has_losses(const Plan& plan, int rank);
// kLosses has a row for each context-parallel rank, which `evaluate` gathers. The second is the rank's own, as a
// column.
Operand all_losses(const Plan& plan);
Operand own_losses(const Plan& plan, int rank);
// All of kSums.
Operand sums_operand(const Plan& plan);
// Its end, with Execution::norms: sums of squares for each layer, and then for the embedding and for the rest.
enum class Norm { Weights, Gradients, Stream };
Operand norm_sums(const Plan& plan, Norm norm);

}  // namespace cinch::parallel
