#include "parallel/plan/ownership.h"

#include <algorithm>
#include <set>

#include "core/error.h"

namespace cinch::parallel {
namespace {

using distributed::Group;

struct Holder {
  int place = 0;
  Holding::Part part;
};

// A box whose every element has the same holders.
struct Cell {
  Box box;
  std::vector<int> holders;  // Places.
  std::vector<int> contributors;
};

void hold(Holding& holding, const model::Weight& weight, int share) {
  // A tied head finds the embedding's rows already there.
  const auto known = holding.parts.find(weight.parts.front().parameter.shape.name);
  if (known != holding.parts.end()) {
    ensure(weight.parts.size() == 1 && known->second.box == weight.parts.front().box,
           "a shared weight is shared whole");
    return;
  }
  for (const model::WeightPart& part : weight.parts) {
    holding.parts[part.parameter.shape.name] = {part.box, holding.padded_values, !weight.replicated || share == 0};
    holding.padded_values += part.box.size();
    holding.values += part.box.size();
  }
  holding.padded_values = device::aligned_values(holding.padded_values);
}

// Holders that overlap have the same columns, so only rows need cutting.
std::vector<Cell> cells_of(const std::vector<Holder>& holders) {
  std::map<Range, std::set<int64_t>> row_edges;  // By columns.
  for (const Holder& holder : holders) {
    row_edges[holder.part.box.cols].insert({holder.part.box.rows.begin, holder.part.box.rows.end});
  }
  std::vector<Cell> cells;
  for (const auto& [cols, edges] : row_edges) {
    for (auto edge = edges.begin(); std::next(edge) != edges.end(); ++edge) {
      Cell& cell = cells.emplace_back(Cell{.box = {{*edge, *std::next(edge)}, cols}});
      for (const Holder& holder : holders) {
        if (!holder.part.box.contains(cell.box)) continue;
        cell.holders.push_back(holder.place);
        if (holder.part.contributes) cell.contributors.push_back(holder.place);
      }
      ensure(!cell.contributors.empty(), "some rank computes every gradient");
    }
  }
  return cells;
}

Group in_all_replicas(const std::vector<int>& places, int places_per_replica, int replicas) {
  Group ranks;
  for (int replica = 0; replica < replicas; ++replica) {
    for (const int place : places) ranks.push_back(replica * places_per_replica + place);
  }
  return ranks;
}

// By parameter name: (stage, unit).
std::map<std::string, std::pair<int, int>> first_uses(const std::vector<Stage>& stages) {
  std::map<std::string, std::pair<int, int>> uses;
  for (int stage = 0; stage < std::ssize(stages); ++stage) {
    const std::vector<model::Unit>& units = stages[stage].shares.front();
    for (int unit = 0; unit < std::ssize(units); ++unit) {
      for (const model::Weight& weight : units[unit].weights) {
        for (const model::WeightPart& part : weight.parts) uses.try_emplace(part.parameter.shape.name, stage, unit);
      }
    }
  }
  return uses;
}

}  // namespace

int Groups::add(const Group& group) {
  if (group.size() < 2) return -1;
  const auto [entry, is_new] = indices_.try_emplace(group, static_cast<int>(groups_.size()));
  if (is_new) groups_.push_back(group);
  return entry->second;
}

bool Groups::contains(int index, int rank) const {
  return index >= 0 && std::binary_search(groups_[index].begin(), groups_[index].end(), rank);
}

int64_t Holding::offset_of(const std::string& name, const Box& box) const {
  const Part& part = parts.at(name);
  ensure(part.box.contains(box) && part.box.cols == box.cols, "whole rows of a held box are contiguous");
  return part.offset + box.within(part.box).rows.begin * box.cols.size();
}

std::vector<Holding> lay_out_weights(const std::vector<Stage>& stages) {
  std::vector<Holding> holdings;
  for (const Stage& stage : stages) {
    holdings.resize(std::max<size_t>(holdings.size(), stage.places.end));
    for (int share = 0; share < stage.places.size(); ++share) {
      for (const model::Unit& unit : stage.shares[share]) {
        for (const model::Weight& weight : unit.weights) hold(holdings[stage.places.begin + share], weight, share);
      }
    }
  }
  return holdings;
}

std::vector<Block> assign_owners(const std::vector<Parameter>& parameters, const std::vector<Stage>& stages,
                                 const std::vector<Holding>& holdings, int replicas, Groups& groups) {
  const int places = static_cast<int>(holdings.size());
  std::map<std::string, std::vector<Holder>> holders;
  for (int place = 0; place < places; ++place) {
    for (const auto& [name, part] : holdings[place].parts) holders[name].push_back({place, part});
  }
  const auto uses = first_uses(stages);
  const int64_t block_values =
      stages.front().shares.front().front().placement.execution.on_gpu ? kGpuBlockValues : kBlockValues;

  std::vector<Block> blocks;
  std::vector<int64_t> owned(holdings.size() * replicas);
  for (int parameter = 0; parameter < std::ssize(parameters); ++parameter) {
    const std::string& name = parameters[parameter].shape.name;
    for (const Cell& cell : cells_of(holders.at(name))) {
      const Group candidates = in_all_replicas(cell.contributors, places, replicas);
      Block block{.parameter = parameter,
                  .contributors = groups.add(candidates),
                  .holders = groups.add(in_all_replicas(cell.holders, places, replicas)),
                  .stage = uses.at(name).first,
                  .unit = uses.at(name).second};
      const int64_t rows = cell.box.rows.size();
      const int64_t count = ceil_div(rows, std::max<int64_t>(1, block_values / cell.box.cols.size()));
      for (int64_t i = 0; i < count; ++i) {
        block.box = {share(rows, count, i).shifted(cell.box.rows.begin), cell.box.cols};
        block.owner =
            *std::min_element(candidates.begin(), candidates.end(), [&](int a, int b) { return owned[a] < owned[b]; });
        owned[block.owner] += block.box.size();
        blocks.push_back(block);
      }
    }
  }
  return blocks;
}

}  // namespace cinch::parallel
