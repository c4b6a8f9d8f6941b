#pragma once

#include <array>
#include <map>
#include <vector>

#include "parallel/plan/bucket_actions.h"
#include "parallel/plan/program.h"

namespace cinch::parallel {

// Indices into a program's ops.
using OpList = std::vector<int>;

// One end of a route, in one direction. The message is [T, values]: every rank of the sending stage packs its shard of
// the tokens, each value crosses once, and the receiving stage gathers the shards, unless it splits the stream by them.
// Two stages of one pipeline rank just share the buffer.
struct TransferOps {
  OpList pack;      // After the sender's pass.
  OpList messages;  // Sends or receives, one per peer.
  OpList unpack;    // Before the receiver's pass.
};

struct UnitOps {
  OpList ops;
  std::vector<SpanUse> uses;
};

// The ops of one stage on one rank, which serve every micro-batch.
struct StageOps {
  std::array<OpList, 2> prepare;  // Per direction: clearing what the pass must find zero.
  // Per part, in the order of running. Weight gradients that are not deferred are part of backward.
  std::array<std::vector<UnitOps>, kParts> passes;
  std::vector<UnitOps> last_backward;  // Of a step: the same ops, in an order that suits the gradients' reduction.
  std::array<std::map<int, TransferOps>, 2> arrivals;    // Per direction and route.
  std::array<std::map<int, TransferOps>, 2> departures;  // Likewise.
};

// Places the phases of the rank's share of each of its stages in its memory, and appends them to the program's ops and
// buffers. New tables are appended to `tables`.
std::map<int, StageOps> add_stage_ops(const Plan& plan, int rank, const Shares& shares, bool training, Program& program,
                                      std::vector<PlacedTable>& tables);

}  // namespace cinch::parallel
