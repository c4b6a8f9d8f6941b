#pragma once

#include <optional>
#include <vector>

#include "core/settings.h"
#include "model/settings.h"
#include "parallel/plan/machine.h"
#include "parallel/plan/shapes.h"

namespace cinch::parallel {

// The layouts that the settings leave open.
struct Request {
  struct Order {
    Schedule schedule = Schedule::OneFOneB;
    int chunks = 1;

    bool operator==(const Order&) const = default;
  };

  // The ways to group the ranks, each with a micro-batch and with all else that is not listed below. Never empty.
  std::vector<Layout> shapes;
  std::vector<Order> orders;
  std::vector<model::Spread> spreads;
  std::optional<int> in_flight;
  bool may_shard_weights = false;           // It is left open, and the shapes have none.
  std::vector<model::Recompute> recompute;  // Left open, one for all stages, or one for each.
  std::optional<int64_t> micro_batch;
  ShapeLimits limits;

  // The `parallel` keys that it reads. It also reads train.micro_batch and train.recompute.
  static Keys keys();
  // Refuses what leaves no layout, with the rule. Without `ranks`, takes one replica.
  static Request read(Settings& settings, const model::ModelSettings& model, const Batch& batch,
                      std::optional<int> ranks);

  int ranks() const { return shapes.front().ranks(); }
  // Those of `orders` that suit a shape.
  std::vector<Order> orders_for(const Layout& shape, int64_t layers) const;
  // Further shapes for a mixed cluster, in which the tensor degree follows the kind of rank.
  std::vector<Layout> shapes_for(const Machine& machine, const model::ModelSettings& model, const Batch& batch) const;
  // The same job as replicas of one rank. It has no shapes if the ranks cannot share the batch.
  Request data_parallel(const model::ModelSettings& model, const Batch& batch) const;
};

// Adds the choices that the settings left out, so that they give the same layout again.
void record_layout(const Layout& layout, ResolvedSettings& resolved);

}  // namespace cinch::parallel
