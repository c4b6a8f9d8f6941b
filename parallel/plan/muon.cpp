#include "parallel/plan/muon.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

namespace cinch::parallel {
namespace {

using device::kF32Bytes;
using device::Tensor;

// A round takes about this many times the values of its team's largest matrix, which bounds the gathered copies.
constexpr int64_t kMatricesPerRound = 8;
// The scratch has room for so many of the largest matrix, to be worked on side by side.
constexpr int64_t kScratchMatrices = 4;

// Rows travel, and are iterated on, with their padding: zeros change nothing, and stay zero.
struct Portion {
  const Bucket* bucket = nullptr;
  Range values;  // In the bucket.
  Box box;       // In the matrix.
  int64_t stride = 0;
};

struct HiddenMatrix {
  int64_t rows = 0;
  int64_t cols = 0;
  double flops = 0;
  std::vector<Portion> portions;
  bool in_place = false;  // Its worker owns it all, in one piece.
};

// The matrices of a team, shared out among its members.
class Team {
 public:
  Team(const Plan& plan, int rank, bool of_experts)
      : plan_(plan),
        copies_(plan.layout, of_experts, plan.expert_rank_of(rank)),
        members_(muon_team(plan.layout, plan.layout.pipeline_rank_at(plan.rank_in_replica(rank)), of_experts,
                           plan.expert_rank_of(rank))),
        tasks_(members_.size()),
        loads_(members_.size()) {
    std::map<std::pair<int, int64_t>, HiddenMatrix> found;
    const Range ranks = plan.layout.ranks_of(plan.layout.pipeline_rank_at(plan.rank_in_replica(rank)));
    for (const Bucket& bucket : plan.replica_at(rank).buckets) {
      if (!bucket.kind.for_muon || bucket.kind.of_experts != of_experts || !ranks.contains(bucket.kind.holders[0]))
        continue;
      for (const Bucket::Piece& piece : bucket.pieces) add_portions(bucket, piece, found);
    }
    std::vector<HiddenMatrix> matrices;
    matrices.reserve(found.size());
    for (auto& [key, matrix] : found) matrices.push_back(std::move(matrix));
    assign_workers(std::move(matrices));
  }

  const Copies& copies() const { return copies_; }
  const distributed::Group& members() const { return members_; }
  int member_of(int rank) const {
    return static_cast<int>(std::ranges::lower_bound(members_, rank) - members_.begin());
  }
  // Per member: the costliest first, and equal shapes together.
  const std::vector<std::vector<HiddenMatrix>>& tasks() const { return tasks_; }
  const std::vector<double>& loads() const { return loads_; }

  size_t count_rounds() const {
    int64_t largest = 1;
    int64_t most = 0;
    for (const std::vector<HiddenMatrix>& own : tasks_) {
      int64_t values = 0;
      for (const HiddenMatrix& matrix : own) {
        values += matrix.rows * matrix.cols;
        largest = std::max(largest, matrix.rows * matrix.cols);
      }
      most = std::max(most, values);
    }
    return ceil_div(most, kMatricesPerRound * largest);
  }

 private:
  void add_portions(const Bucket& bucket, const Bucket::Piece& piece,
                    std::map<std::pair<int, int64_t>, HiddenMatrix>& found) const {
    const Parameter& parameter = plan_.parameters[piece.parameter];
    if (plan_.optimizer.freezes(parameter)) return;
    const Range cols = parameter.shape.whole().cols;
    const int64_t rows = parameter.shape.whole().rows.size() / parameter.hidden_matrices;
    for (int64_t index = piece.box.rows.begin / rows; index * rows < piece.box.rows.end; ++index) {
      const Box whole{Range{index, index + 1}.scaled(rows), cols};
      const Box box = intersect(whole, piece.box);
      const HiddenMatrix empty{rows, cols.size(), plan_.execution.traits().muon_flops(rows, cols.size())};
      found.try_emplace({piece.parameter, index}, empty)
          .first->second.portions.push_back({&bucket,
                                             box.within(piece.box).rows.scaled(piece.stride).shifted(piece.offset),
                                             box.within(whole), piece.stride});
    }
  }

  // Longest processing time first, but a matrix stays with its main owner where that costs nothing.
  void assign_workers(std::vector<HiddenMatrix> matrices) {
    std::ranges::stable_sort(matrices, std::greater(),
                             [](const HiddenMatrix& x) { return std::pair(x.flops, x.rows); });
    double mean = 0;
    for (const HiddenMatrix& matrix : matrices) mean += matrix.flops / static_cast<double>(members_.size());
    std::set<std::pair<double, int>> by_load;
    for (int member = 0; member < std::ssize(members_); ++member) by_load.emplace(0, member);
    for (HiddenMatrix& matrix : matrices) {
      std::pair<int64_t, int> home;
      const Portion& first = matrix.portions.front();
      copies_.for_each_owner(*first.bucket, first.values, [&](int owner, Range part) {
        home = std::max(home, {part.size(), member_of(owner)});
      });
      const bool stays = loads_[home.second] <= std::max(mean - 2 * matrix.flops, by_load.begin()->first);
      const int worker = stays ? home.second : by_load.begin()->second;
      matrix.in_place = stays && matrix.portions.size() == 1 && home.first == first.values.size();
      by_load.erase({loads_[worker], worker});
      by_load.emplace(loads_[worker] += matrix.flops, worker);
      tasks_[worker].push_back(std::move(matrix));
    }
  }

  const Plan& plan_;
  Copies copies_;
  distributed::Group members_;
  std::vector<std::vector<HiddenMatrix>> tasks_;
  std::vector<double> loads_;
};

// One rank's part in a round. It is told of all members' matrices, in one order.
class Round {
 public:
  Round(const Plan& plan, int rank, const Team& team, const std::map<const Bucket*, const Share*>& shares,
        Program& program)
      : plan_(plan), rank_(rank), team_(team), shares_(shares), program_(program), buffer_(program.add_buffer(0)) {}

  void add(int worker, const std::vector<const HiddenMatrix*>& matrices) {
    const bool works = team_.members()[worker] == rank_;
    const model::Execution& execution = plan_.execution;
    used_ = 0;
    int64_t scratch = 0;
    for (const HiddenMatrix* matrix : matrices) {
      const Portion& first = matrix->portions.front();
      const int64_t cols = matrix->in_place ? first.stride : matrix->cols;
      scratch = std::max(scratch, execution.traits().muon_scratch_bytes(matrix->rows, cols, execution.muon_dtype()));
      if (!matrix->in_place) gather(*matrix, worker, works);
      if (matrix->in_place && works)
        matrices_.push_back(shares_.at(first.bucket)->gradients(first.values).reshaped(cols));
    }
    const Operand room = take(std::min(kScratchMatrices, std::ssize(matrices)), scratch / kF32Bytes);
    if (works) scratch_ = room;
  }

  void write() {
    if (communicates_) exchange(false);
    for (const auto& [whole, part] : copies_) program_.append(copy_op(whole, part));
    if (!matrices_.empty()) iterate();
    for (const auto& [whole, part] : copies_) program_.append(copy_op(part, whole));
    if (communicates_) exchange(true);
  }

 private:
  // From the round's one buffer, which has room for any member's.
  Operand take(int64_t rows, int64_t cols) {
    const Operand taken{kArena, buffer_, used_, rows, cols, cols};
    used_ += round_up(rows * cols * kF32Bytes, device::kAlignment);
    program_.buffer_sizes[buffer_] = std::max(program_.buffer_sizes[buffer_], used_);
    return taken;
  }

  void gather(const HiddenMatrix& matrix, int worker, bool works) {
    communicates_ = true;
    const Operand whole = take(matrix.rows, matrix.cols);
    if (works) matrices_.push_back(whole);
    for (const Portion& portion : matrix.portions) {
      const Operand place = whole.view(portion.box);
      const bool is_packed = portion.stride == whole.cols && place.cols == whole.cols;
      const Operand message = is_packed ? place : take(place.rows, portion.stride);
      if (works && !is_packed) copies_.emplace_back(place, message.view({{0, place.rows}, {0, place.cols}}));
      team_.copies().for_each_owner(*portion.bucket, portion.values, [&](int owner, Range part) {
        if (owner == rank_) add_message(shares_.at(portion.bucket)->gradients(part), worker, true);
        if (!works) return;
        add_message(message.reshaped(1).view({part.shifted(-portion.values.begin), {0, 1}}), team_.member_of(owner),
                    false);
      });
    }
  }

  void add_message(const Operand& values, int peer, bool to_worker) {
    messages_.push_back(values);
    parts_.push_back({.peer = peer, .outgoing = to_worker});
  }

  void exchange(bool returns) {
    const auto list = [parts = parts_, returns](const model::Pass& /*pass*/, std::span<const Tensor> tensors,
                                                std::vector<device::AllToAllPart>& listed) {
      for (size_t i = 0; i < parts.size(); ++i)
        listed.push_back({parts[i].peer, tensors[i], parts[i].outgoing != returns});
    };
    program_.append(collective_op({distributed::Collective::Kind::AllToAll, -1, plan_.groups.index_of(team_.members())},
                                  messages_, list));
  }

  void iterate() {
    std::vector<Operand> operands = matrices_;
    operands.push_back(scratch_);
    const auto kernel = [dtype = plan_.execution.muon_dtype()](const model::Pass& pass,
                                                               std::span<const Tensor> tensors) {
      pass.stream.orthogonalize({tensors.first(tensors.size() - 1), tensors.back(), dtype});
    };
    program_.append({"orthogonalize", std::move(operands), model::Compute{kernel}});
  }

  const Plan& plan_;
  int rank_;
  const Team& team_;
  const std::map<const Bucket*, const Share*>& shares_;
  Program& program_;
  int buffer_;
  int64_t used_ = 0;
  bool communicates_ = false;
  std::vector<Operand> messages_;
  std::vector<device::AllToAllPart> parts_;          // For each of those, on the way to the workers.
  std::vector<std::pair<Operand, Operand>> copies_;  // A place in a whole matrix, and the message that has it.
  std::vector<Operand> matrices_;
  Operand scratch_;
};

}  // namespace

distributed::Group muon_team(const Layout& layout, int pipeline_rank, bool of_experts, int expert_rank) {
  std::vector<int> within(layout.tensor[pipeline_rank]);
  std::iota(within.begin(), within.end(), layout.ranks_of(pipeline_rank).begin);
  const Copies copies(layout, of_experts, expert_rank);
  return copies.ranks(within, {0, copies.count()});
}

// Round-robin over sorted lists gives all ranks about the same work in every round.
void add_muon_rounds(const Plan& plan, int rank, const Shares& shares, Program& program) {
  if (!plan.muon()) return;
  std::map<const Bucket*, const Share*> by_bucket;
  for (const Share& share : shares.shares) by_bucket[share.bucket] = &share;
  for (const bool of_experts : {false, true}) {
    const Team team(plan, rank, of_experts);
    for (size_t first = 0, rounds = team.count_rounds(); first < rounds; ++first) {
      Round round(plan, rank, team, by_bucket, program);
      for (int worker = 0; worker < std::ssize(team.members()); ++worker) {
        const std::vector<HiddenMatrix>& own = team.tasks()[worker];
        std::vector<const HiddenMatrix*> matrices;
        for (size_t index = first; index < own.size(); index += rounds) matrices.push_back(&own[index]);
        round.add(worker, matrices);
      }
      round.write();
    }
  }
}

int64_t count_hidden_matrices(const Plan& plan) {
  int64_t count = 0;
  for (const Parameter& parameter : plan.parameters)
    count += plan.optimizer.freezes(parameter) ? 0 : parameter.hidden_matrices;
  return count;
}

std::vector<double> muon_flops(const Plan& plan) {
  const Layout& layout = plan.layout;
  std::vector<double> flops(layout.ranks());
  for (int pipeline_rank = 0; pipeline_rank < layout.pipeline() && plan.muon(); ++pipeline_rank) {
    const auto add = [&](const Team& team, int shift) {
      for (size_t member = 0; member < team.members().size(); ++member)
        flops[team.members()[member] + shift] += team.loads()[member];
    };
    const auto first = static_cast<int>(layout.ranks_of(pipeline_rank).begin);
    add(Team(plan, first, false), 0);
    std::optional<Team> experts;
    for (int rank = first; rank < layout.expert * layout.ranks_per_replica(); rank += layout.ranks_per_replica()) {
      if (plan.first_like(rank) == rank) experts.emplace(plan, rank, true);
      add(*experts, rank - plan.first_like(rank));
    }
  }
  return flops;
}

}  // namespace cinch::parallel
