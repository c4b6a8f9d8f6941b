#pragma once

#include <cstdint>
#include <vector>

#include "distributed/communicator.h"
#include "model/unit.h"
#include "parallel/plan/plan.h"

namespace cinch::parallel {

// The blocks of device memory that a rank allocates. Those from kTokens on hold all micro-batches of a step.
enum Region {
  kArena,
  kWeights,
  kGradients,
  kTables,
  kRouterSums,
  kTokens,
  kTargets,
  kPositions,
  kCacheRows,
  kLosses,
  kRegions
};
inline constexpr int64_t kBytesPerToken = 4;  // In each of those.

// A tensor as a place in a region. Offsets and sizes of memory are in bytes, here and below.
struct Operand {
  Region region = kArena;
  int buffer = -1;  // In the arena: `offset` counts from this buffer, which moves from micro-batch to micro-batch.
  int64_t offset = 0;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;
  device::DType dtype = device::DType::F32;
};

// A phase with its operands placed, and its collective's ranks named.
using Op = model::BasicOp<Operand, distributed::Collective>;
Op collective_op(const distributed::Collective& collective, std::vector<Operand> operands, model::ListParts parts = {});

struct Action {
  // Reserve sets a collective's buffer aside ahead of its Post, so that it can overlap the ops between the two.
  enum class Kind { Run, Reserve, Post, Wait };

  Kind kind = Kind::Run;
  int op = 0;
  int micro = 0;
  int event = -1;  // Of the plan: the latest pass that the rank has begun.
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
  Program train;              // From tokens to losses, and to summed gradients on their owners.
  Program evaluate;           // From tokens to losses. Leaving out the last micro-batches keeps it valid.
  Program muon;               // In the place of the hidden matrices' gradients: from their directions to their updates.
  Program weight_all_gather;  // From the owners' weights to every holder's.
  // With a cache, `evaluate` for other shapes: for ever fewer tokens of one sequence, and for ever more tokens that may
  // each belong to any.
  std::vector<SizedProgram> prefills, decodes;

  std::vector<PlacedTable> tables;
  std::vector<int64_t> region_sizes;
  bool reads_tokens = false;  // Or targets, or positions.
  bool reports_loss = false;  // True of one rank in each replica.

  int64_t bytes() const;
  // What the passes alone need of the arena.
  int64_t pass_arena_size() const;
};

RankPlan make_rank_plan(const Plan& plan, int rank);
// Of its programs, this alone differs between replicas in the memory that it takes.
Program muon_program(const Plan& plan, int rank);

// A block within the flat weights or gradients of a rank that holds it.
Operand block_operand(const Plan& plan, int rank, const Block& block, Region region);

}  // namespace cinch::parallel
