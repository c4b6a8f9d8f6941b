#pragma once

#include <cstdint>
#include <span>

#include "device/matmul.h"

// The arguments of the ops for a mixture of experts that drops no token. The conventions are those of stream.h, with
//   E experts   K choices per token   G groups   I, O an expert matrix's inputs and outputs
// An assignment is one choice of one token.
namespace cinch::device {

// A GPU sorts the assignments with two counters per expert in shared memory.
inline constexpr int64_t kMaxExperts = 4096;

// Ties between logits go to the lower expert, on every back end. NaN ranks as infinity does: a token's experts are
// then still distinct and in range, and its weights are NaN, so the loss shows it.
struct Routing {
  Tensor logits;           // [T, E] f32
  Tensor experts;          // [T, K] i32, packed: those of the K largest logits, the largest first
  Tensor weights;          // [T, K] f32, packed: the softmax over those K logits alone
  Tensor slots;            // [T, K] i32, packed: each assignment's row among the T K rows sorted by expert, then token
  Tensor counts;           // [1, E] f32: assignments per expert
  Tensor balance;          // If not empty, [B, E] f32: the same within each of B equal runs of tokens
  Tensor bias;             // If not empty, [1, E] f32: experts rank by this plus the softmax over all E logits
  bool normalizes = true;  // Otherwise the weights are those of the softmax over all E logits.
  float share = 1;  // Multiplies the means that router_statistics() takes, where other ranks have the other tokens.
};

// The router loss is the tokens' mean of E * sum_e(p_e f_e) + kLogSumWeight * logsumexp(logits)^2, where p is the
// softmax over all E logits, and f_e = balance_e / sum(balance), or zero if that sum is. A balance of B rows has one
// for each of B equal runs of tokens.
inline constexpr float kLogSumWeight = 0.1F;
// What precedes the counts in a router's statistics: that loss, and the tokens' mean entropy of that softmax, in nats.
inline constexpr int64_t kRouterSums = 2;

// One matmul per group. The groups' token rows follow one another from row 0, and later rows are left alone. The
// weights, or their gradients, are G matrices stacked into [G O, I]. Empty groups are skipped. The forms are:
//   transpose_b               out_g = a_g * b_g^T
//   neither                   out_g = a_g * b_g
//   transpose_a, accumulate   out_g += a_g^T * b_g, where `out` is the stack
struct GroupedMatmul {
  Matmul matmul;
  std::span<const int64_t> rows;  // Per group, on the host. They may change once the call returns.
  // Only for a stream that takes_device_counts(). If not empty, [R, G] f32: a group's rows are the sum of its column,
  // and `rows` is no more than an estimate, for costs.
  Tensor counts;

  // The matmul of group `index`, whose token rows start at `first`.
  Matmul group(int64_t index, int64_t first) const {
    Matmul op = matmul;
    Tensor& stack = op.transpose_a ? op.out : op.b;
    Tensor& token_side = op.transpose_a ? op.b : op.out;
    ensure(!op.transpose_a || (op.accumulate && !op.transpose_b), "a grouped matmul has one of its three forms");
    ensure(stack.rows % std::ssize(rows) == 0, "the groups' matrices are of one size");
    const Range tokens{first, first + rows[index]};
    stack = stack.row_range(shard(stack.rows, std::ssize(rows), index));
    token_side = token_side.row_range(tokens);
    op.a = op.a.row_range(tokens);
    return op;
  }
};

// The shapes that the back ends rely on.
inline void check_choices(const Routing& op) {
  ensure(op.logits.cols <= kMaxExperts && op.experts.cols >= 1 && op.experts.cols <= op.logits.cols,
         "a token chooses between one and all of at most kMaxExperts experts");
  ensure(op.experts.rows == op.logits.rows && op.weights.same_shape(op.experts) && op.experts.is_packed() &&
             op.weights.is_packed() && op.experts.size() <= INT32_MAX,
         "the shapes of a routing agree");
}

inline void check_balance(const Routing& op, const Tensor& balance) {
  ensure(balance.cols == op.logits.cols && balance.rows > 0 && op.logits.rows % balance.rows == 0,
         "a balance has a row of all experts for each equal run of tokens");
}

inline void check_slots(const Tensor& rows, const Tensor& tokens, const Tensor& slots) {
  ensure(slots.rows == tokens.rows && rows.rows >= slots.size() && rows.cols == tokens.cols,
         "every assignment has a row as wide as its token's");
}

}  // namespace cinch::device
