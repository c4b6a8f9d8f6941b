#include "parallel/plan/ownership.h"

#include <algorithm>
#include <set>

#include "core/transformed.h"
#include "device/muon.h"

namespace cinch::parallel {
namespace {

using distributed::Group;

struct Holder {
  int rank = 0;
  LocalShards::Part part;
};

// A box whose every element has the same holders.
struct Cell {
  Box box;
  std::vector<int> holders;  // Indices of LocalShards.
  std::vector<int> contributors;
};

void hold(LocalShards& shards, const model::Weight& weight, int tensor_rank) {
  // A tied head finds the embedding's rows already there.
  const auto known = shards.parts.find(weight.parts.front().parameter.shape.name);
  if (known != shards.parts.end()) {
    ensure(weight.parts.size() == 1 && known->second.box == weight.parts.front().box,
           "a shared weight is shared whole");
    return;
  }
  for (const model::WeightPart& part : weight.parts) {
    const int64_t offset = shards.padded_values;
    shards.padded_values += weight.rows_of(part) * weight.cols() * (weight.is_wide ? 2 : 1);
    shards.parts.insert({part.parameter.shape.name,
                         {part.box, offset, !weight.replicated || tensor_rank == 0, weight.cols(), shards.padded_values,
                          &part != weight.parts.data(), weight.is_wide}});
    shards.values += part.box.size();
  }
  shards.padded_values = device::aligned_values(shards.padded_values);
}

// Holders that overlap have the same columns, so only rows need cutting. No cell crosses a multiple of `period`.
std::vector<Cell> cells_of(const std::vector<Holder>& holders, int64_t period) {
  std::map<Range, std::set<int64_t>> row_edges;  // By columns.
  for (const Holder& holder : holders) {
    const auto [rows, cols] = holder.part.box;
    row_edges[cols].insert({rows.begin, rows.end});
    for (int64_t edge = round_up(rows.begin, period); edge < rows.end; edge += period) row_edges[cols].insert(edge);
  }
  std::vector<Cell> cells;
  for (const auto& [cols, edges] : row_edges) {
    for (auto edge = edges.begin(); std::next(edge) != edges.end(); ++edge) {
      Cell& cell = cells.emplace_back(Cell{.box = {{*edge, *std::next(edge)}, cols}});
      for (const Holder& holder : holders) {
        if (!holder.part.box.contains(cell.box)) continue;
        cell.holders.push_back(holder.rank);
        if (holder.part.contributes) cell.contributors.push_back(holder.rank);
      }
      ensure(!cell.contributors.empty(), "some rank computes every gradient");
    }
  }
  return cells;
}

// `ranks` are indices of LocalShards, which span an expert group.
Group in_all_replicas(const std::vector<int>& ranks, const Layout& layout) {
  Group group;
  const int step = layout.expert * layout.ranks_per_replica();
  for (int first = 0, end = layout.ranks(); first < end; first += step) {
    for (const int rank : ranks) group.push_back(first + rank);
  }
  return group;
}

// By parameter name, in the order of ranks.
std::map<std::string, std::vector<Holder>> holders_of(const std::vector<LocalShards>& local_shards) {
  std::map<std::string, std::vector<Holder>> holders;
  for (int rank = 0; rank < std::ssize(local_shards); ++rank) {
    for (const auto& [name, part] : local_shards[rank].parts) holders[name].push_back({rank, part});
  }
  return holders;
}

// The worker itself, or else a rank of its replica.
int owner_beside(int worker, const Group& candidates, const Layout& layout) {
  if (std::ranges::binary_search(candidates, worker)) return worker;
  const int first = worker - worker % layout.ranks_per_replica();
  const auto found = std::ranges::lower_bound(candidates, first);
  ensure(found != candidates.end() && *found < first + layout.ranks_per_replica(), "a replica holds whole matrices");
  return *found;
}

class Owners {
 public:
  Owners(const std::vector<Parameter>& parameters, const std::vector<LocalShards>& local_shards, const Layout& layout,
         int64_t block_values, Groups& groups)
      : parameters_(parameters),
        local_shards_(local_shards),
        layout_(layout),
        block_values_(block_values),
        groups_(groups),
        owned_(layout.ranks()) {}

  // `block` has its parameter and matrix, and `worker` is that of the latter.
  void add(Block block, const Cell& cell, std::optional<int> worker) {
    const Group candidates = in_all_replicas(cell.contributors, layout_);
    block.contributors = groups_.add(candidates);
    block.holders = groups_.add(in_all_replicas(cell.holders, layout_));
    const int64_t rows = cell.box.rows.size();
    const int64_t count = ceil_div(rows, std::max<int64_t>(1, block_values_ / cell.box.cols.size()));
    for (int64_t i = 0; i < count; ++i) {
      block.box = {shard(rows, count, i).shifted(cell.box.rows.begin), cell.box.cols};
      block.joins = may_join(block, cell);
      if (worker) {
        block.owner = owner_beside(*worker, candidates, layout_);
        block.joins = block.joins && block.owner == blocks_.back().owner;
      } else {
        block.owner = block.joins ? blocks_.back().owner : least_loaded(candidates);
        owned_[block.owner] += block.box.size();
      }
      in_message_ = (block.joins ? in_message_ : 0) + block.box.size();
      blocks_.push_back(block);
    }
  }

  std::vector<Block> take_blocks() { return std::move(blocks_); }

 private:
  bool may_join(const Block& block, const Cell& cell) const {
    if (block.holders < 0 || blocks_.empty()) return false;
    const Block& before = blocks_.back();
    const std::string& name = parameters_[block.parameter].shape.name;
    const auto follows_on = [&](int rank) {
      const LocalShards& shards = local_shards_[rank];
      return shards.part_of(name, block.box).continues &&
             shards.extent_of(name, block.box).begin ==
                 shards.extent_of(parameters_[before.parameter].shape.name, before.box).end;
    };
    return before.holders == block.holders && before.contributors == block.contributors &&
           (before.matrix < 0) == (block.matrix < 0) && in_message_ + block.box.size() <= block_values_ &&
           std::ranges::all_of(cell.holders, follows_on);
  }

  // Where all contributors update a block, one owner for all lets each update neighbouring blocks in one op.
  int least_loaded(const Group& candidates) const {
    const auto last = layout_.shard_optimizer ? candidates.end() : candidates.begin() + 1;
    return *std::min_element(candidates.begin(), last, [&](int a, int b) { return owned_[a] < owned_[b]; });
  }

  const std::vector<Parameter>& parameters_;
  const std::vector<LocalShards>& local_shards_;
  const Layout& layout_;
  int64_t block_values_;
  Groups& groups_;
  std::vector<int64_t> owned_;
  std::vector<Block> blocks_;
  int64_t in_message_ = 0;
};

}  // namespace

int Groups::add(const Group& group) {
  if (group.size() < 2) return -1;
  const auto [entry, is_new] = indices_.try_emplace(group, static_cast<int>(groups_.size()));
  if (is_new) groups_.push_back(group);
  return entry->second;
}

bool Groups::contains(int index, int rank) const {
  return index >= 0 && std::ranges::binary_search(groups_[index], rank);
}

const LocalShards::Part& LocalShards::part_of(const std::string& name, const Box& box) const {
  const auto [first, last] = parts.equal_range(name);
  const auto found = std::find_if(first, last, [&](const auto& entry) { return entry.second.box.contains(box); });
  ensure(found != last && found->second.box.cols == box.cols, "whole rows of a held box are contiguous");
  return found->second;
}

Range LocalShards::extent_of(const std::string& name, const Box& box) const {
  const Part& part = part_of(name, box);
  const Range extent = box.within(part.box).rows.scaled(part.stride).shifted(part.offset);
  return {extent.begin, box.rows.end == part.box.rows.end ? part.end : extent.end};
}

std::vector<LocalShards> lay_out_weights(const std::vector<Stage>& stages, const std::vector<StageUnits>& units,
                                         const Layout& layout) {
  const int ranks = layout.ranks_per_replica();
  std::vector<LocalShards> local_shards(layout.expert * ranks);
  for (size_t stage = 0; stage < stages.size(); ++stage) {
    const Range own = stages[stage].ranks;
    for (int64_t index = 0; index < std::ssize(units[stage]); ++index) {
      const int64_t tensor_rank = index % own.size();
      for (const model::Unit& unit : units[stage][index]) {
        for (const model::Weight& weight : unit.weights)
          hold(local_shards[index / own.size() * ranks + own.begin + tensor_rank], weight,
               static_cast<int>(tensor_rank));
      }
    }
  }
  return local_shards;
}

// Longest processing time first: the costliest first, each to the rank with the least work so far.
std::vector<HiddenMatrix> assign_workers(const std::vector<Parameter>& parameters,
                                         const std::vector<LocalShards>& local_shards, const Layout& layout,
                                         const device::Traits& traits) {
  const std::map<std::string, std::vector<Holder>> holders = holders_of(local_shards);
  std::vector<HiddenMatrix> matrices;
  std::map<std::pair<double, std::vector<int>>, std::vector<size_t>, std::greater<>> alike;  // By FLOPs and holders.
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    const Box whole = parameter.shape.whole();
    const std::vector<int> ranks = transformed(holders.at(parameter.shape.name), &Holder::rank);
    for (int64_t i = 0; i < parameter.hidden_matrices; ++i) {
      const Box box{shard(whole.rows.size(), parameter.hidden_matrices, i), whole.cols};
      const double flops = traits.muon_flops(box.rows.size(), box.cols.size());
      alike[{flops, ranks}].push_back(matrices.size());
      matrices.push_back({index, box, flops});
    }
  }
  std::vector<double> loads(layout.ranks());
  for (const auto& [key, indices] : alike) {
    const Group candidates = in_all_replicas(key.second, layout);
    std::vector<int> workers(indices.size());
    for (int& worker : workers) {
      worker = std::ranges::min(candidates, {}, [&](int rank) { return loads[rank]; });
      loads[worker] += key.first;
    }
    // Neighbours with one worker can travel in one message.
    std::ranges::sort(workers);
    for (size_t i = 0; i < indices.size(); ++i) matrices[indices[i]].worker = workers[i];
  }
  return matrices;
}

std::vector<Block> assign_owners(const std::vector<Parameter>& parameters, const std::vector<LocalShards>& local_shards,
                                 const std::vector<HiddenMatrix>& matrices, const Layout& layout, int64_t block_values,
                                 Groups& groups) {
  const std::map<std::string, std::vector<Holder>> holders = holders_of(local_shards);
  Owners owners(parameters, local_shards, layout, block_values, groups);
  int64_t first_matrix = 0;
  for (int index = 0; index < std::ssize(parameters); ++index) {
    const Parameter& parameter = parameters[index];
    const int64_t count = matrices.empty() ? 0 : parameter.hidden_matrices;
    const int64_t period = parameter.shape.whole().rows.size() / std::max<int64_t>(count, 1);
    for (const Cell& cell : cells_of(holders.at(parameter.shape.name), period)) {
      const int matrix = count == 0 ? -1 : static_cast<int>(first_matrix + cell.box.rows.begin / period);
      owners.add({.parameter = index, .matrix = matrix}, cell,
                 matrix < 0 ? std::nullopt : std::optional(matrices[matrix].worker));
    }
    first_matrix += count;
  }
  return owners.take_blocks();
}

}  // namespace cinch::parallel
