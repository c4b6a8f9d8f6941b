#include "parallel/plan/request.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "core/transformed.h"
#include "parallel/plan/cluster.h"

namespace cinch::parallel {
namespace {

using model::ModelSettings;
using model::Spread;
using Partition = Layout::Partition;

constexpr int kMaxChunks = 64;
constexpr int64_t kMaxMicroBatch = 1 << 24;

template <size_t kCount>
Keys words(const std::array<const char*, kCount>& names) {
  return {names.begin(), names.end()};
}

template <typename Enum, size_t kCount>
Enum named(const std::array<const char*, kCount>& names, const std::string& word) {
  return static_cast<Enum>(std::ranges::find(names, word) - names.begin());
}

std::optional<int> given(Settings& settings, const std::string& key, int64_t most) {
  return settings.has(key) ? std::optional<int>(settings.integer(key, {.max = most})) : std::nullopt;
}

void read_partition(Settings& settings, const ModelSettings& model, Layout& layout) {
  const bool by_flops = settings.choice("parallel.cost", {"auto", "flops", "time"}) == "flops";
  const std::string key = "parallel.partition";
  if (!settings.is_list(key)) {
    const std::string rule = settings.choice(key, {"balanced", "even"}, ", or a list of cuts such as [4, 11.5]");
    layout.partition = rule == "even" ? Partition::Even : by_flops ? Partition::Flops : Partition::Time;
    return;
  }
  layout.partition = Partition::Given;
  for (const double cut : settings.reals(key, {.max = static_cast<double>(model.layers())})) {
    const int position = static_cast<int>(2 * cut);
    if (position != 2 * cut || (!layout.cuts.empty() && position <= layout.cuts.back())) {
      settings.refuse(key, "cuts must increase, in whole or half layers, such as [4, 11.5, 37]");
    }
    layout.cuts.push_back(position);
  }
}

std::vector<model::Recompute> read_recompute(Settings& settings) {
  const std::string key = "train.recompute";
  std::vector<model::Recompute> levels;
  if (!settings.has(key)) return levels;
  for (const std::string& word :
       settings.is_list(key) ? settings.choices(key, words(kRecomputeNames))
                             : Keys{settings.choice(key, words(kRecomputeNames), ", or a list with one per stage")}) {
    levels.push_back(named<model::Recompute>(kRecomputeNames, word));
  }
  if (levels.empty()) settings.refuse(key, "expected none, cheap or full, or a list with one per stage");
  return levels;
}

std::vector<Spread> read_spreads(Settings& settings, const ModelSettings& model, const Layout& base) {
  const std::string key = "parallel.vocab";
  if (settings.is(key, "head")) {
    if (model.tie_embeddings)
      settings.refuse(key, "a tied head is the embedding, so both are spread or neither; use true or false");
    settings.choice(key, {"head"});
    return {Spread::Head};
  }
  if (settings.has(key)) return {settings.flag(key, false, ", or head") ? Spread::Both : Spread::None};
  // Whoever sets the rule for the cuts expects to see it, in stages that hold the whole model.
  if (base.partition != Partition::Time) return {Spread::None};
  return model.tie_embeddings ? std::vector{Spread::None, Spread::Both}
                              : std::vector{Spread::None, Spread::Head, Spread::Both};
}

// In order of simplicity, which decides ties. GPipe is never faster than 1F1B, so it runs only when asked for.
std::vector<Request::Order> read_orders(Settings& settings) {
  const std::optional<int> chunks = given(settings, "parallel.chunks", kMaxChunks);
  std::vector<Request::Order> orders{{Schedule::OneFOneB, 1},
                                     {Schedule::ZeroBubble, 1},
                                     {Schedule::Interleaved, std::max(2, chunks.value_or(2))},
                                     {Schedule::V, 2}};
  for (const int more : {3, 4, 6, 8}) {
    if (!chunks) orders.push_back({Schedule::Interleaved, more});
  }
  if (settings.has("parallel.schedule")) {
    const auto schedule = named<Schedule>(kScheduleNames, settings.choice("parallel.schedule", words(kScheduleNames)));
    if (schedule == Schedule::Interleaved && chunks) return {{schedule, *chunks}};
    orders.push_back({Schedule::GPipe, 1});
    std::erase_if(orders, [&](const Request::Order& order) { return order.schedule != schedule; });
    if (chunks && *chunks != orders[0].chunks) {
      settings.refuse("parallel.chunks",
                      fmt::format("parallel.schedule = {} gives each pipeline rank {}; remove it, or use interleaved",
                                  name_of(schedule), counted(orders[0].chunks, "stage")));
    }
  }
  if (chunks) std::erase_if(orders, [&](const Request::Order& order) { return order.chunks != *chunks; });
  return orders;
}

int64_t most_stages(int64_t layers, const Layout& layout) {
  return layout.partition == Partition::Even ? layers : 2 * layers + 2;
}

// The count of stages that a list of cuts or of recomputations implies.
std::optional<int> listed_stages(const Layout& base, const Request& request) {
  if (base.partition == Partition::Given) return base.cuts.size() + 1;
  return request.recompute.size() > 1 ? std::optional<int>(request.recompute.size()) : std::nullopt;
}

// Where the router's loss is taken over a micro-batch, its size is part of the recipe.
void read_experts(Settings& settings, const ModelSettings& model, ShapeLimits& limits) {
  const std::string key = "parallel.expert";
  limits.expert = given(settings, key, kMaxRanks);
  if (model.balance_over_micro_batch)
    limits.micro_batch = settings.integer("train.micro_batch", {.max = kMaxMicroBatch}, 1);
  if (limits.expert.value_or(1) <= std::max<int64_t>(model.experts, 1)) return;
  settings.refuse(key, model.experts == 0
                           ? "the model has no experts; remove it, or set model.moe"
                           : fmt::format("each replica needs an expert, and model.moe.experts is {0}; use at most {0}",
                                         model.experts));
}

void read_degrees(Settings& settings, const ModelSettings& model, ShapeLimits& limits) {
  const std::string key = "parallel.tensor";
  limits.pipeline = given(settings, "parallel.pipeline", INT32_MAX);
  if (settings.is_list(key)) {
    limits.tensor = settings.integers(key, {.max = kMaxRanks});
    if (limits.tensor.empty()) settings.refuse(key, "expected a number, or a list with one per stage");
    if (limits.pipeline && *limits.pipeline != std::ssize(limits.tensor)) {
      settings.refuse(key,
                      fmt::format("give one number, or one for each of the {}", counted(*limits.pipeline, "stage")));
    }
    limits.pipeline = limits.tensor.size();
  } else if (settings.has(key)) {
    limits.tensor = {settings.integer(key, {.max = kMaxRanks})};
  }
  const auto [most, what] = largest_degree(model);
  for (const int64_t degree : limits.tensor) {
    if (degree <= most) continue;
    settings.refuse(
        key, fmt::format("{} is {}, too few to split {} ways; use a degree of at most {}", what, most, degree, most));
  }
}

void read_token_splits(Settings& settings, const Batch& batch, ShapeLimits& limits) {
  if (settings.has("parallel.sequence")) limits.sequence = settings.flag("parallel.sequence", false);
  limits.context = given(settings, "parallel.context", kMaxRanks);
  const int64_t most = std::max<int64_t>(1, batch.sequence / 2);
  if (limits.context.value_or(1) <= most) return;
  settings.refuse("parallel.context", fmt::format("each rank needs two tokens, and data.sequence is {}; use at most {}",
                                                  batch.sequence, most));
}

// Settles the depth of the pipeline where lists imply it, and refuses one that no order suits.
void check_stages(const Settings& settings, const ModelSettings& model, const Layout& base, const Request& request,
                  std::optional<int> ranks, ShapeLimits& limits) {
  const int chunks = request.orders.front().chunks;
  const std::optional<int> listed = listed_stages(base, request);
  if (listed && request.recompute.size() > 1 && std::ssize(request.recompute) != *listed) {
    settings.refuse("train.recompute",
                    fmt::format("give one word, or one for each of the {}", counted(*listed, "stage")));
  }
  for (const Request::Order& order : request.orders) {
    const bool suits = listed && *listed % order.chunks == 0 && *listed / order.chunks <= ranks.value_or(INT32_MAX);
    if (suits && !limits.pipeline) limits.pipeline = *listed / order.chunks;
  }
  if (listed && !limits.pipeline) limits.pipeline = ceil_div(*listed, chunks);
  const int64_t pipeline = limits.pipeline.value_or(1);
  const std::string depth =
      fmt::format("parallel.pipeline = {}{}", pipeline,
                  chunks > 1 ? fmt::format(" with {} on each pipeline rank", counted(chunks, "stage")) : "");
  if (pipeline * chunks > most_stages(model.layers(), base)) {
    settings.refuse(pipeline > 1 || chunks == 1       ? "parallel.pipeline"
                    : settings.has("parallel.chunks") ? "parallel.chunks"
                                                      : "parallel.schedule",
                    fmt::format("model.layers = {} gives at most {}{}{}", model.layers(),
                                counted(most_stages(model.layers(), base), "stage"),
                                base.partition == Partition::Even ? " under partition: even" : "",
                                chunks > 1 ? fmt::format(", and {} needs {}", depth, pipeline * chunks) : ""));
  }
  Layout shape = base;
  shape.tensor.resize(pipeline);
  if (!request.orders_for(shape, model.layers()).empty()) return;
  if (base.partition == Partition::Given) {
    settings.refuse("parallel.partition", fmt::format("{} needs {}", depth, counted(pipeline * chunks - 1, "cut")));
  }
  settings.refuse("train.recompute", fmt::format("{} needs one word, or a list of {}", depth, pipeline * chunks));
}

}  // namespace

Keys Request::keys() {
  return {"parallel.pipeline", "parallel.tensor",   "parallel.expert",          "parallel.partition",
          "parallel.cost",     "parallel.schedule", "parallel.chunks",          "parallel.in_flight",
          "parallel.bypass",   "parallel.vocab",    "parallel.shard_optimizer", "parallel.shard_weights",
          "parallel.sequence", "parallel.context"};
}

Request Request::read(Settings& settings, const ModelSettings& model, const Batch& batch, std::optional<int> ranks) {
  Layout base;
  ShapeLimits limits{.micro_batch = given(settings, "train.micro_batch", kMaxMicroBatch)};
  if (batch.sequences % limits.micro_batch.value_or(1) != 0) {
    settings.refuse("train.micro_batch", fmt::format("must divide train.batch = {}", batch.sequences));
  }
  read_experts(settings, model, limits);
  read_degrees(settings, model, limits);
  limits.shard_weights = given(settings, "parallel.shard_weights", kMaxRanks);
  read_token_splits(settings, batch, limits);
  read_partition(settings, model, base);
  Request request{.orders = read_orders(settings),
                  .in_flight = given(settings, "parallel.in_flight", INT32_MAX),
                  .may_shard_weights = !limits.shard_weights,
                  .recompute = read_recompute(settings),
                  .micro_batch = limits.micro_batch};
  if (request.in_flight && request.orders.front().schedule == Schedule::GPipe) {
    settings.refuse("parallel.in_flight", "gpipe has all micro-batches in flight; remove it, or use another schedule");
  }
  request.spreads = read_spreads(settings, model, base);
  base.bypass = settings.flag("parallel.bypass", true);
  base.shard_optimizer = settings.flag("parallel.shard_optimizer", true);

  check_stages(settings, model, base, request, ranks, limits);

  limits.most_pipeline_ranks = most_stages(model.layers(), base) / request.orders.front().chunks;
  request.limits = limits;
  request.shapes = list_shapes(model, batch, base, limits, ranks);
  if (request.shapes.empty()) refuse_shape(settings, model, batch, limits, ranks);
  return request;
}

std::vector<Request::Order> Request::orders_for(const Layout& shape, int64_t layers) const {
  const std::optional<int> listed = listed_stages(shape, *this);
  const bool plain = shape.partition != Partition::Time;
  std::vector<Order> suited;
  for (const Order& order : orders) {
    const int stages = shape.pipeline() * order.chunks;
    if (stages > most_stages(layers, shape) || stages != listed.value_or(stages)) continue;
    // On one pipeline rank, chunks serve only to recompute in a part of the model.
    const bool may_help = shape.pipeline() > 1 || (order.schedule == Schedule::Interleaved && recompute.empty());
    if (!suited.empty() && (!may_help || (plain && order.chunks != suited.front().chunks))) continue;
    suited.push_back(order);
  }
  return suited;
}

std::vector<Layout> Request::shapes_for(const Machine& machine, const ModelSettings& model, const Batch& batch) const {
  std::vector<Layout> more;
  if (machine.kinds.empty() || !limits.tensor.empty()) return more;
  ShapeLimits listed = limits;
  for (const std::vector<int64_t>& degrees : degrees_by_kind(rank_kinds(machine, ranks()), model)) {
    listed.tensor = degrees;
    std::ranges::move(list_shapes(model, batch, shapes.front(), listed, ranks()), std::back_inserter(more));
  }
  return more;
}

Request Request::data_parallel(const ModelSettings& model, const Batch& batch) const {
  Request plain{.shapes = list_shapes(
                    model, batch, {},
                    {.pipeline = 1, .tensor = {1}, .micro_batch = micro_batch, .expert = 1, .context = 1}, ranks()),
                .orders = {{}},
                .spreads = {Spread::None}};
  if (recompute.size() == 1) plain.recompute.push_back(recompute.front());
  return plain;
}

void record_layout(const Layout& layout, ResolvedSettings& resolved) {
  const auto record = [&](const std::string& key, const std::string& value) {
    if (!resolved.find(key)) resolved.set(key, value);
  };
  const auto one_or_list = [](const Keys& items) {
    return std::set(items.begin(), items.end()).size() == 1 ? items[0] : "[" + join(items, ", ") + "]";
  };
  const Keys degrees = transformed(layout.tensor, [](int64_t degree) { return std::to_string(degree); });
  const Keys levels = transformed(layout.recompute, [](model::Recompute level) { return std::string(name_of(level)); });
  record("train.micro_batch", std::to_string(layout.micro_batch));
  record("train.recompute", one_or_list(levels));
  record("parallel.pipeline", std::to_string(layout.pipeline()));
  record("parallel.tensor", one_or_list(degrees));
  record("parallel.sequence", layout.sequence ? "true" : "false");
  record("parallel.context", std::to_string(layout.context));
  record("parallel.expert", std::to_string(layout.expert));
  record("parallel.shard_weights", std::to_string(layout.shard_weights));
  record("parallel.schedule", name_of(layout.schedule));
  record("parallel.vocab", name_of(layout.vocab));
  // These two would only be in the way of someone who takes the settings to another pipeline.
  if (layout.schedule == Schedule::Interleaved) record("parallel.chunks", std::to_string(layout.chunks));
  if (layout.in_flight != layout.pipeline() && layout.schedule != Schedule::GPipe) {
    record("parallel.in_flight", std::to_string(layout.in_flight));
  }
}

}  // namespace cinch::parallel
