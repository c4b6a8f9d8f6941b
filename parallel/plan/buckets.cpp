#include "parallel/plan/buckets.h"

#include <algorithm>
#include <map>
#include <set>

#include "core/transformed.h"

namespace cinch::parallel {
namespace {

// Each rank's shard starts on such a multiple, for the kernels and for NCCL.
constexpr int64_t kShardMultiple = 32;

// A weight as all ranks that hold just these boxes see it.
struct HeldWeight {
  const model::Weight* weight = nullptr;
  int stage = 0;
  int unit = 0;
  std::vector<int> parameters;  // Per part.
  std::set<int> holders, contributors;
};

class BucketFiller {
 public:
  BucketFiller(Replica& replica, const Arrangement& arrangement, const std::vector<Parameter>& parameters, bool muon)
      : replica_(replica), layout_(arrangement.layout), muon_(muon), boxes_(parameters.size()) {
    int64_t values = 0;
    for (const Parameter& parameter : parameters) {
      indices_.emplace(parameter.shape.name, indices_.size());
      values += parameter.shape.whole().size() / (parameter.expert >= 0 ? layout_.expert : 1);
    }
    full_ = bucket_values(values / layout_.ranks_per_replica(), layout_);
    for (int stage = 0; stage < std::ssize(arrangement.stages); ++stage) list_weights(stage, arrangement.stages[stage]);
  }

  void fill() {
    replica_.holdings.resize(layout_.ranks_per_replica());
    for (const HeldWeight& held : weights_) is_partly_shared(held) ? add_cells(held) : add_whole(held);
    for (const int index : whole_buckets_) {
      Bucket& bucket = replica_.buckets[index];
      const int64_t copies = layout_.copies(bucket.kind.of_experts);
      bucket.values = round_up(bucket.values, copies * std::ssize(bucket.kind.holders) * kShardMultiple);
    }
    for (Holdings& holdings : replica_.holdings) {
      for (Holdings::Span& span : holdings.spans) {
        for (const int index : span.buckets) span.values += replica_.buckets[index].values;
      }
    }
  }

 private:
  // Weights that may share a bucket. With sharded weights, vectors keep apart: their gradients may come in another pass
  // than the matrices', which would be reduced twice.
  using Key = std::tuple<Bucket::Kind, int, bool>;
  struct OpenBucket {
    int index = -1;
    int unit = 0;
    bool is_closed = true;
    std::vector<int> spans;  // Per holder.
  };

  void list_weights(int stage, const Stage& placed) {
    const StageUnits& units = replica_.units[stage];
    for (int unit = 0; unit < std::ssize(units.front()); ++unit) {
      for (int tensor_rank = 0; tensor_rank < std::ssize(units); ++tensor_rank) {
        for (const model::Weight& weight : units[tensor_rank][unit].weights) {
          HeldWeight& held = held_weight(weight, stage, unit);
          const auto rank = static_cast<int>(placed.ranks.begin) + tensor_rank;
          held.holders.insert(rank);
          if (!weight.replicated || tensor_rank == 0 || layout_.sequence) held.contributors.insert(rank);
        }
      }
    }
  }

  HeldWeight& held_weight(const model::Weight& weight, int stage, int unit) {
    const std::vector<int> parameters = transformed(
        weight.parts, [&](const model::WeightPart& part) { return indices_.at(part.parameter.shape.name); });
    const auto [entry, is_new] =
        known_.try_emplace({parameters, transformed(weight.parts, &model::WeightPart::box)}, weights_.size());
    if (!is_new) return weights_[entry->second];
    for (size_t part = 0; part < parameters.size(); ++part)
      boxes_[parameters[part]].emplace_back(weight.parts[part].box, weights_.size());
    return weights_.emplace_back(HeldWeight{&weight, stage, unit, parameters});
  }

  bool is_partly_shared(const HeldWeight& held) const {
    for (size_t part = 0; part < held.parameters.size(); ++part) {
      for (const auto& [box, other] : boxes_[held.parameters[part]]) {
        if (&weights_[other] != &held && !intersect(box, held.weight->parts[part].box).empty()) return true;
      }
    }
    return false;
  }

  Bucket::Kind kind_of(const model::Weight& weight, const std::set<int>& holders,
                       const std::set<int>& contributors) const {
    ensure(!contributors.empty(), "some rank computes every gradient");
    return {{holders.begin(), holders.end()},
            {contributors.begin(), contributors.end()},
            weight.is_wide ? device::DType::F32 : dtype_,
            weight.of_experts,
            muon_ && !weight.is_frozen && weight.parts.front().parameter.hidden_matrices > 0,
            weight.is_frozen};
  }

  int add_span(int rank, std::vector<int> buckets) {
    std::vector<Holdings::Span>& spans = replica_.holdings[rank].spans;
    spans.push_back({std::move(buckets)});
    return static_cast<int>(spans.size()) - 1;
  }

  void place(const model::Weight& weight, int rank, Holdings::Place place) {
    const bool is_new =
        replica_.holdings[rank].weights.emplace(weight.parts.front().parameter.shape.name, place).second;
    ensure(is_new, "a rank's units share a weight whole");
  }

  // A unit's weights stay together. The vocabulary's are alone, as they are large and used far from the others.
  void add_whole(const HeldWeight& held) {
    const model::Weight& weight = *held.weight;
    const Bucket::Kind kind = kind_of(weight, held.holders, held.contributors);
    OpenBucket& open = open_[{kind, held.stage, layout_.shard_weights > 1 && weight.rows() == 1}];
    const Role role = weight.parts.front().parameter.role;
    const bool is_alone = role == Role::Embedding || role == Role::Head;
    if (open.is_closed || is_alone || (open.unit != held.unit && is_full(replica_.buckets[open.index], held))) {
      open.index = static_cast<int>(replica_.buckets.size());
      open.spans = transformed(kind.holders, [&](int rank) { return add_span(rank, {open.index}); });
      whole_buckets_.push_back(open.index);
      replica_.buckets.push_back({kind});
    }
    open.unit = held.unit;
    open.is_closed = is_alone;
    Bucket& bucket = replica_.buckets[open.index];
    for (size_t holder = 0; holder < kind.holders.size(); ++holder)
      place(weight, kind.holders[holder], {open.spans[holder], bucket.values});
    for (size_t part = 0; part < weight.parts.size(); ++part) {
      bucket.pieces.push_back({held.parameters[part], weight.parts[part].box, bucket.values, weight.cols()});
      bucket.values += weight.rows_of(weight.parts[part]) * weight.cols();
    }
    bucket.values = device::aligned_values(bucket.values);
  }

  // For the next unit's weights. It goes by this weight's holder alone, so that expert-parallel ranks cut alike.
  bool is_full(const Bucket& bucket, const HeldWeight& next) const {
    int64_t values = bucket.values;
    for (const HeldWeight* held = &next;
         held != weights_.data() + weights_.size() && held->stage == next.stage && held->unit == next.unit; ++held) {
      if (held->holders == next.holders && held->weight->of_experts == next.weight->of_experts)
        values += held->weight->rows() * held->weight->cols();
    }
    return values > full_;
  }

  // Boxes that overlap have the same columns, so only rows need cutting.
  void add_cells(const HeldWeight& held) {
    const model::Weight& weight = *held.weight;
    ensure(weight.row_multiple == 1, "a partly shared weight has no padded rows");
    std::vector<int> buckets;
    for (size_t part = 0; part < held.parameters.size(); ++part) {
      const Box& whole = weight.parts[part].box;
      std::set<int64_t> edges;
      for (const auto& [box, other] : boxes_[held.parameters[part]]) {
        const Box both = intersect(box, whole);
        if (!both.empty()) edges.insert({both.rows.begin, both.rows.end});
      }
      for (auto edge = edges.begin(); std::next(edge) != edges.end(); ++edge)
        buckets.push_back(cell(weight, held.parameters[part], {{*edge, *std::next(edge)}, whole.cols}));
    }
    for (const int rank : held.holders) place(weight, rank, {add_span(rank, buckets), 0});
  }

  int cell(const model::Weight& weight, int parameter, const Box& cell_box) {
    const auto [entry, is_new] = cells_.try_emplace({parameter, cell_box}, replica_.buckets.size());
    if (!is_new) return entry->second;
    std::set<int> holders;
    std::set<int> contributors;
    for (const auto& [box, other] : boxes_[parameter]) {
      if (!box.contains(cell_box)) continue;
      holders.insert(weights_[other].holders.begin(), weights_[other].holders.end());
      contributors.insert(weights_[other].contributors.begin(), weights_[other].contributors.end());
    }
    replica_.buckets.push_back({kind_of(weight, holders, contributors),
                                {{parameter, cell_box, 0, weight.cols()}},
                                cell_box.rows.size() * weight.cols()});
    return entry->second;
  }

  Replica& replica_;
  const Layout& layout_;
  bool muon_;
  device::DType dtype_ = replica_.units.front().front().front().placement.execution.dtype;
  int64_t full_ = 0;
  std::unordered_map<std::string_view, int> indices_;  // Of the parameters.
  std::vector<HeldWeight> weights_;                    // In forward order.
  std::map<std::pair<std::vector<int>, std::vector<Box>>, size_t> known_;
  std::vector<std::vector<std::pair<Box, size_t>>> boxes_;  // Per parameter: those that are held, and in which weight.
  std::map<Key, OpenBucket> open_;
  std::vector<int> whole_buckets_;
  std::map<std::pair<int, Box>, int> cells_;
};

}  // namespace

// Many buckets leave little to wait for after the last gradient. But a ring's latency grows with the replicas, and
// needs large shards to hide it.
int64_t bucket_values(int64_t held, const Layout& layout) {
  constexpr int64_t kLeastShard = 1 << 18;
  return std::max(held / 24, std::min(layout.replicas * kLeastShard, held / 8));
}

void fill_buckets(Replica& replica, const Arrangement& arrangement, const std::vector<Parameter>& parameters,
                  bool muon) {
  BucketFiller(replica, arrangement, parameters, muon).fill();
}

}  // namespace cinch::parallel
