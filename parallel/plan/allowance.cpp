#include "parallel/plan/allowance.h"

#include <algorithm>
#include <set>

#include "core/transformed.h"
#include "distributed/lane.h"
#include "parallel/plan/muon.h"
#include "parallel/plan/network.h"

namespace cinch::parallel {
namespace {

constexpr int64_t kMebibyte = 1 << 20;
// NCCL's buffers for one channel to and from one peer.
constexpr int64_t kChannelBytes = 12 * kMebibyte;
// A ring of 24 channels, and the buffers for sums within the NVLink switch.
constexpr int64_t kCommunicatorBytes = 24 * kChannelBytes + 256 * kMebibyte;

// Within a node it has 32 channels to every member. One that spans nodes has 2, and buffers for the network.
int64_t all_to_all_buffers(const Plan& plan, int pipeline_rank) {
  const Layout& layout = plan.layout;
  std::set<distributed::Group> groups;
  const int of_experts = plan.expert_groups[layout.ranks_of(pipeline_rank).begin];
  if (of_experts >= 0) groups.insert(plan.groups.all()[of_experts]);
  if (plan.muon()) groups.insert(muon_team(layout, pipeline_rank, false, 0));
  if (plan.muon() && plan.model.experts > 0) groups.insert(muon_team(layout, pipeline_rank, true, 0));
  int64_t bytes = 0;
  for (const distributed::Group& group : groups) {
    const auto [members, nodes] = Network(plan.machine, layout).spread_of(group);
    const int64_t near = ceil_div(members, nodes) - 1;
    bytes += nodes == 1 ? near * 32 * kChannelBytes : near * 2 * kChannelBytes + 128 * kMebibyte;
  }
  return bytes;
}

int64_t transfer_buffers(const Plan& plan, int pipeline_rank) {
  std::set<int> others;
  for (const Route& route : plan.routing.routes) {
    const int from = plan.stages[route.from].pipeline_rank;
    const int to = plan.stages[route.to].pipeline_rank;
    if (from != to && (from == pipeline_rank || to == pipeline_rank)) others.insert(from + to - pipeline_rank);
  }
  int64_t peers = 0;
  for (const int other : others) peers += ceil_div(plan.layout.tensor[other], plan.layout.tensor[pipeline_rank]);
  return peers * distributed::kTransferChannels * kChannelBytes;
}

}  // namespace

int64_t nccl_allowance(const Plan& plan) {
  const Layout& layout = plan.layout;
  if (!plan.execution.on_gpu || layout.ranks() == 1) return 0;
  // One more, as a group that serves both in the background and within passes has a communicator for each.
  std::vector<int64_t> communicators(layout.ranks(), 1);
  for (const distributed::Group& group : plan.groups.all()) {
    for (const int rank : group) ++communicators[rank];
  }
  int64_t most = 0;
  for (int index = 0; index < layout.pipeline(); ++index) {
    most = std::max(most, communicators[layout.ranks_of(index).begin] * kCommunicatorBytes +
                              all_to_all_buffers(plan, index) + transfer_buffers(plan, index));
  }
  return most;
}

int64_t allowance(const Plan& plan) {
  if (!plan.execution.on_gpu) return 0;
  const Layout& layout = plan.layout;
  const int64_t heads = ceil_div(std::ranges::max(plan.model.heads), std::ranges::min(layout.tensor));
  // cuDNN's deterministic backward keeps all scores of a micro-batch.
  const bool keeps_scores = plan.deterministic && plan.execution.dtype == device::DType::BF16;
  const double scores = 2.0 * static_cast<double>(layout.micro_batch * heads) *
                        static_cast<double>(ceil_div(plan.batch.sequence, layout.context) * plan.batch.sequence);
  // With documents it may run on bf16 copies of q, k, v, the output and their gradients.
  const int64_t copies = 16 * plan.batch.sequence * heads * round_up(std::ranges::max(plan.model.head_sizes), 64);
  const bool has_documents = plan.execution.documents || plan.execution.scores_documents;
  const int64_t for_documents = has_documents ? layout.micro_batch * (256 * kMebibyte + copies) : 0;
  return 512 * kMebibyte + for_documents + (keeps_scores ? static_cast<int64_t>(std::min(scores, 1e15)) : 0) +
         nccl_allowance(plan);
}

std::vector<int64_t> room_for_tensors(const Plan& plan) {
  const int64_t taken = allowance(plan);
  return transformed(rank_kinds(plan.machine, plan.layout.ranks()), [&](int kind) {
    const Machine& machine = plan.machine_of(kind);
    return machine.free_memory == kUnlimited ? machine.memory
                                             : std::clamp<int64_t>(machine.free_memory - taken, 1, machine.memory);
  });
}

}  // namespace cinch::parallel
