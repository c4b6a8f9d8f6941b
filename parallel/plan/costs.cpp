#include "parallel/plan/costs.h"

#include <algorithm>
#include <set>

#include "model/model.h"
#include "parallel/plan/recorder.h"

namespace cinch::parallel {
namespace {

using device::Tensor;
using model::Ref;
using model::Unit;
using Space = Ref::Space;

// Activations have padded rows, so only weights can be out of line.
Tensor shape_of(const Unit& unit, const Ref& ref) {
  return {nullptr, ref.box.rows.size(), ref.width(),
          ref.space == Space::Weight ? unit.weights[ref.index].cols() : round_up(ref.width(), 8), unit.dtype_of(ref)};
}

// A collective that no phase has needed yet.
struct Posted {
  Ref operand;
  Overlap* overlap = nullptr;
  Work uncounted;  // In `overlap`.
};

double flops_of(const Recorder& recorder) {
  double flops = 0;
  for (const Work& work : recorder.work()) flops += work.flops;
  return flops;
}

void run_beside(std::vector<Posted>& posted, const model::Compute& compute, std::span<const Tensor> tensors,
                Recorder& recorder, const Speed& speed) {
  if (posted.empty()) return compute.run({recorder}, tensors);
  const double flops = flops_of(recorder);
  const double start = recorder.seconds(speed);
  compute.run({recorder}, tensors);
  if (flops_of(recorder) == flops) return;
  for (Posted& one : posted) {
    one.overlap->messages += std::exchange(one.uncounted, {});
    if (&one == &*std::ranges::find(posted, one.overlap, &Posted::overlap))
      one.overlap->seconds += recorder.seconds(speed) - start;
  }
}

void add_collective(const Unit& unit, const model::Phase& phase, std::span<const Tensor> tensors, Part part,
                    const model::Pass& pass, std::vector<Posted>& posted, Cost& cost) {
  const auto& [collective, list_parts] = *phase.communication();
  const double bytes = list_parts ? all_to_all_bytes(list_parts, pass, tensors, unit.placement.expert_rank)
                                  : static_cast<double>(tensors[0].bytes());
  const auto add = [&](std::array<Work, kParts>& kind, std::array<Overlap, kParts>& early, double share) {
    kind.at(part) += {share, 0, share * bytes};
    posted.push_back({phase.operands[0], &early.at(part), {share, 0, share * bytes}});
  };
  switch (collective) {
    case model::Collective::TensorAllReduce:
      return add(cost.sums, cost.early_sums, 1);
    case model::Collective::TensorAllGather:
    case model::Collective::TensorReduceScatter:
      return add(cost.sums, cost.early_sums, 0.5);
    case model::Collective::ContextAllReduce:
    case model::Collective::ContextAllGather:
    case model::Collective::ContextReduceScatter:
      return add(cost.exchanges, cost.early_exchanges, 1);
    case model::Collective::ReplicaAllReduce:
    case model::Collective::ExpertAllGather:
    case model::Collective::ExpertAllToAll:
      cost.all_to_alls.at(part) += {1, 0, bytes};
  }
}

struct Life {
  Part first = kForward;
  Part last = kForward;
  double bytes = 0;
};

void add_lives(const std::map<std::pair<Space, int>, Life>& lives, Cost& cost) {
  std::array<double, kParts> born{};
  for (const auto& [key, life] : lives) {
    const bool kept = life.first == kForward && life.last != kForward;
    cost.kept += kept ? life.bytes : 0;
    cost.referenced += kept && key.first == Space::Slice && key.second >= model::kFirstOwnSlice ? life.bytes : 0;
    cost.deferred += life.first != kWeightGradient && life.last == kWeightGradient ? life.bytes : 0;
    born.at(life.first) += kept || key.first != Space::Buffer ? 0 : life.bytes;
  }
  cost.scratch = std::max(born[kForward], born[kBackward] + born[kWeightGradient]);
}

MuonCost muon_cost_of(const Unit& unit, const Workload& work) {
  MuonCost cost;
  std::set<std::string> seen;
  for (const model::Weight& weight : unit.weights) {
    const size_t kind = weight.of_experts ? 1 : 0;
    for (const model::WeightPart& part : weight.parts) {
      const int64_t count = part.parameter.hidden_matrices;
      if (count == 0 || weight.is_frozen) continue;
      cost.values.at(kind) += static_cast<double>(weight.rows_of(part) * weight.cols());
      if (!seen.insert(part.parameter.shape.name).second || work.optimizer.freezes(part.parameter)) continue;
      const Box whole = part.parameter.shape.whole();
      const Tensor matrix = Tensor::packed(nullptr, whole.rows.size() / count, whole.cols.size());
      Recorder recorder(work.machine);
      recorder.orthogonalize({.matrices = {&matrix, 1}, .dtype = work.execution.muon_dtype()});
      const double seconds = recorder.seconds(work.speed);
      cost.seconds.at(kind) += seconds * static_cast<double>(count) / unit.placement.tensor_size;
      cost.longest_seconds = std::max(cost.longest_seconds, seconds);
    }
  }
  return cost;
}

}  // namespace

model::Placement Workload::placement(const Layout& layout, int pipeline_rank, model::Recompute recompute,
                                     int tensor_rank, int replica) const {
  model::Execution own = execution;
  own.recompute = recompute;
  return {.execution = own,
          .tokens = layout.tokens_of(batch, replica % layout.context),
          .sequence = batch.sequence,
          .tensor_rank = tensor_rank,
          .tensor_size = static_cast<int>(layout.tensor[pipeline_rank]),
          .spread = layout.spread(),
          .expert_rank = replica % layout.expert,
          .expert_size = layout.expert,
          .splits_stream = layout.sequence && layout.tensor[pipeline_rank] > 1,
          .context_rank = replica % layout.context,
          .context_size = layout.context};
}

MuonCost& MuonCost::operator+=(const MuonCost& other) {
  for (size_t kind = 0; kind < values.size(); ++kind) {
    values.at(kind) += other.values.at(kind);
    seconds.at(kind) += other.seconds.at(kind);
  }
  longest_seconds = std::max(longest_seconds, other.longest_seconds);
  return *this;
}

Cost& Cost::operator+=(const Cost& other) {
  for (int part = 0; part < kParts; ++part) {
    seconds.at(part) += other.seconds.at(part);
    for (const auto kind : {&Cost::sums, &Cost::all_to_alls, &Cost::exchanges})
      (this->*kind).at(part) += (other.*kind).at(part);
    for (const auto kind : {&Cost::early_sums, &Cost::early_exchanges}) {
      (this->*kind).at(part).messages += (other.*kind).at(part).messages;
      (this->*kind).at(part).seconds += (other.*kind).at(part).seconds;
    }
  }
  flops += other.flops;
  parameters += other.parameters;
  expert_parameters += other.expert_parameters;
  for (size_t kind = 0; kind < frozen.size(); ++kind) frozen.at(kind) += other.frozen.at(kind);
  largest_parameters = std::max(largest_parameters, other.largest_parameters);
  kept += other.kept - std::min(referenced, other.referenced);
  referenced = std::max(referenced, other.referenced);
  deferred += other.deferred;
  muon += other.muon;
  scratch = std::max(scratch, other.scratch);
  return *this;
}

ParameterBytes parameter_bytes_of(const Cost& cost, const Layout& layout, const Workload& work) {
  ParameterBytes own;
  const auto states = static_cast<double>(work.optimizer.f32_copies(device::DType::F32));
  double spared = 0;  // Muon keeps one state fewer, and frozen weights have neither states nor gradients.
  for (const bool of_experts : {false, true}) {
    const double values = cost.values(of_experts);
    const double frozen = values - cost.trained(of_experts);
    const int updaters = layout.shard_optimizer ? layout.copies(of_experts) : layout.shards(of_experts);
    own.kept += values / layout.shards(of_experts);
    own.updated += values / updaters;
    spared +=
        (cost.muon.values.at(of_experts ? 1 : 0) + frozen * states) / updaters + frozen / layout.shards(of_experts);
  }
  const auto copies = static_cast<double>(work.optimizer.f32_copies(work.execution.dtype));
  own.bytes = own.kept * static_cast<double>(device::size_of(work.execution.dtype) + device::kF32Bytes) +
              (own.updated * copies - spared) * device::kF32Bytes;
  return own;
}

double all_to_all_bytes(const model::ListParts& list_parts, const model::Pass& pass, std::span<const Tensor> tensors,
                        int member) {
  std::vector<device::AllToAllPart> parts;
  list_parts(pass, tensors, parts);
  std::array<double, 2> bytes{};
  for (const auto& [peer, tensor, outgoing] : parts) {
    if (peer != member) bytes.at(outgoing ? 1 : 0) += static_cast<double>(tensor.bytes());
  }
  return std::max(bytes[0], bytes[1]);
}

Cost cost_of(const Unit& unit, const Workload& work) {
  Cost cost{.flops = static_cast<double>(unit.flops)};
  for (const model::Weight& weight : unit.weights) {
    const auto values = static_cast<double>(weight.rows() * weight.cols());
    cost.parameters += values;
    cost.expert_parameters += weight.of_experts ? values : 0;
    cost.frozen.at(weight.of_experts ? 1 : 0) += weight.is_frozen ? values : 0;
  }
  cost.largest_parameters = cost.parameters;
  std::map<std::pair<Space, int>, Life> lives;
  std::vector<Tensor> tensors;
  std::vector<Posted> posted;
  for (const auto& [part, phases] : {std::pair(kForward, &unit.forward), std::pair(kBackward, &unit.backward),
                                     std::pair(kWeightGradient, &unit.weight_gradient)}) {
    Recorder recorder(work.machine);
    for (const model::Phase& phase : *phases) {
      tensors.clear();
      for (const Ref& ref : phase.operands) {
        tensors.push_back(shape_of(unit, ref));
        std::erase_if(posted, [&](const Posted& one) {
          return one.operand.space == ref.space && one.operand.index == ref.index;
        });
        if (ref.space != Space::Buffer && ref.space != Space::Slice) continue;
        Life& life = lives.try_emplace({ref.space, ref.index}, Life{part}).first->second;
        life = {life.first, part, std::max(life.bytes, static_cast<double>(tensors.back().bytes()))};
      }
      if (const model::Compute* compute = phase.compute()) {
        run_beside(posted, *compute, tensors, recorder, work.speed);
      } else {
        add_collective(unit, phase, tensors, part, {recorder}, posted, cost);
      }
    }
    cost.seconds.at(part) = recorder.seconds(work.speed);
    if (part == kForward) posted.clear();
  }
  add_lives(lives, cost);
  if (work.muon()) cost.muon = muon_cost_of(unit, work);
  return cost;
}

struct CostCache::OfKind {
  Workload work;
  CostCache costs{work};
};

CostCache& CostCache::on(int kind) {
  if (work_.machine.kinds.empty()) return *this;
  std::shared_ptr<OfKind>& known = kinds_[kind];
  if (known != nullptr) return known->costs;
  known = std::make_shared<OfKind>();
  known->work = work_;
  known->work.machine = work_.machine_of(kind);
  known->work.speed = work_.speed_of(kind);
  return known->costs;
}

int64_t CostCache::priced() const {
  int64_t count = priced_;
  for (const auto& [kind, own] : kinds_) count += own->costs.priced();
  return count;
}

const std::vector<CostCache::Entry>& CostCache::entries(const model::Placement& placement) {
  std::vector<Entry>& entries =
      entries_[{placement.tokens, placement.tensor_size, placement.splits_stream, placement.expert_size,
                placement.context_size, placement.execution.recompute, placement.spread}];
  if (!entries.empty()) return entries;
  for (const Unit& unit : model::build_units(work_.model, placement)) {
    priced_ += std::ssize(unit.forward) + std::ssize(unit.backward) + std::ssize(unit.weight_gradient);
    for (const model::Weight& weight : unit.weights) priced_ += std::ssize(weight.parts);
    entries.resize(unit.position + 2);
    entries.back().cost += cost_of(unit, work_);
    entries.back().slices.insert(entries.back().slices.end(), unit.slices.begin(), unit.slices.end());
  }
  return entries;
}

}  // namespace cinch::parallel
