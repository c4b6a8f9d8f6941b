#include "parallel/plan/shapes.h"

#include <algorithm>
#include <bit>
#include <map>
#include <numeric>
#include <set>

#include "core/error.h"
#include "core/text.h"
#include "model/probe.h"

namespace cinch::parallel {
namespace {

using Degrees = std::vector<int64_t>;
using model::ModelSettings;

// Bounds the length of a rank's list of actions.
constexpr int64_t kMaxLayerPasses = 1 << 20;
// Larger degrees are tried only if they are powers of two, and larger micro-batches run only when asked for.
constexpr int64_t kMostTriedDegree = 16;
constexpr int64_t kMostTriedTokens = 1 << 16;
// Of a sequence, on a context-parallel rank.
constexpr int64_t kLeastTriedTokens = 512;

int64_t sum(const Degrees& degrees) { return std::accumulate(degrees.begin(), degrees.end(), int64_t{0}); }

Degrees simplest_degrees(const ShapeLimits& limits) {
  return limits.tensor.size() > 1 ? limits.tensor
                                  : Degrees(limits.pipeline.value_or(1), limits.tensor.empty() ? 1 : limits.tensor[0]);
}

int64_t most_micro_batch(const ModelSettings& model, const Batch& batch, int context) {
  const int64_t widest = model::widest(model);
  // The experts' counts travel as f32.
  constexpr int64_t kExactInF32 = 1 << 24;
  return (model.experts > 0 ? std::min(INT32_MAX / widest, kExactInF32) / model.top_k : INT32_MAX / widest) /
         ceil_div(batch.sequence, context);
}

// `count` groups of degree `large`, at the wide ends of the model, and as many of `small` as make up `ranks`.
void add_unequal(std::set<Degrees>& found, int64_t ranks, int64_t small, int64_t large, int64_t count) {
  const int64_t rest = ranks - count * large;
  if (count < 1 || rest <= 0 || rest % small != 0) return;
  for (const int64_t in_front : {int64_t{0}, (count + 1) / 2, count}) {
    Degrees degrees(in_front, large);
    degrees.insert(degrees.end(), rest / small, small);
    degrees.insert(degrees.end(), count - in_front, large);
    found.insert(degrees);
  }
}

// For a replica of `ranks`.
std::set<Degrees> list_degrees(int64_t ranks, int64_t most, const ShapeLimits& limits) {
  std::set<Degrees> found;
  if (limits.tensor.size() > 1) found.insert(limits.tensor);
  if (limits.tensor.size() == 1) found.insert(Degrees(ranks / limits.tensor[0], limits.tensor[0]));
  for (int64_t degree = 1; degree <= std::min(most, ranks) && limits.tensor.empty(); ++degree) {
    if (ranks / degree > 2 * limits.most_pipeline_ranks) continue;
    if (degree <= kMostTriedDegree || std::has_single_bit<uint64_t>(degree))
      found.insert(Degrees(ranks / degree, degree));
    for (const int64_t large : {degree + 1, 2 * degree}) {
      if (large > std::min(most, kMostTriedDegree)) continue;
      if (limits.pipeline) {
        add_unequal(found, ranks, degree, large, (ranks - *limits.pipeline * degree) / (large - degree));
      } else if (large == 2 * degree) {
        for (const int64_t count : {1, 2, 4}) add_unequal(found, ranks, degree, large, count);
      }
    }
  }
  std::erase_if(found, [&](const Degrees& degrees) {
    const auto depth = std::ssize(degrees);
    return sum(degrees) != ranks || depth > limits.most_pipeline_ranks || depth != limits.pipeline.value_or(depth);
  });
  return found;
}

// Sizes in which the replicas of `shape` can share the batch, each at least twice the one before. Unequal shares idle
// some replicas, so such a size never takes the place of one that gives equal shares.
std::vector<int64_t> list_micro_batches(const ModelSettings& model, const Batch& batch, const Layout& shape,
                                        const ShapeLimits& limits) {
  const std::optional<int64_t> given = limits.micro_batch;
  const int64_t together = model.balance_over_replicas ? shape.data_replicas() : shape.lockstep() / shape.context;
  int64_t last_equal = 0;
  std::vector<int64_t> sizes;
  const int64_t most = std::min({batch.sequences / shape.data_replicas(), most_micro_batch(model, batch, shape.context),
                                 given.value_or(INT64_MAX)});
  for (int64_t size = given.value_or(1); size <= most; ++size) {
    if (!sizes.empty() && size * batch.sequence / shape.context > kMostTriedTokens) break;
    if (std::gcd(batch.sequences, batch.ramp_from) % (size * together) != 0) continue;
    if (!sizes.empty() && batch.ramp_from > 0 && size * shape.data_replicas() > batch.ramp_from) break;
    if (ceil_div(batch.sequences, size * shape.data_replicas()) * model.layers() > kMaxLayerPasses) continue;
    const bool is_next_equal = batch.sequences % (size * shape.data_replicas()) == 0 && 2 * size >= 3 * last_equal;
    if (is_next_equal) last_equal = size;
    if (is_next_equal || sizes.empty() || size >= 2 * sizes.back()) sizes.push_back(size);
  }
  // Dividing both by a common factor gives a rank the same tokens, and less to exchange.
  if (!given && !limits.context) std::erase_if(sizes, [&](int64_t size) { return std::gcd(size, shape.context) > 1; });
  return sizes;
}

int64_t fewest_replicas(const ShapeLimits& limits) {
  return std::lcm(std::lcm<int64_t>(limits.expert.value_or(1), limits.shard_weights.value_or(1)),
                  limits.context.value_or(1));
}

// `shape` with each way to split its tokens.
std::vector<Layout> split_tokens(Layout shape, const Batch& batch, const ShapeLimits& limits) {
  std::vector<Layout> shapes;
  const int64_t degree = std::ranges::max(shape.tensor);
  const int64_t most =
      limits.context.value_or(std::clamp<int64_t>(batch.sequence / kLeastTriedTokens, 1, shape.replicas));
  for (shape.context = limits.context.value_or(1); shape.context <= most; ++shape.context) {
    if (shape.replicas % shape.context != 0) continue;
    for (const bool sequence : {true, false}) {
      if (sequence != limits.sequence.value_or(sequence && degree > 1)) continue;
      if (!sequence || batch.sequence / shape.context >= degree) shapes.emplace_back(shape).sequence = sequence;
    }
  }
  return shapes;
}

void check_ranks(const Settings& settings, const Batch& batch, const ShapeLimits& limits, int64_t ranks) {
  const int64_t per_replica = sum(simplest_degrees(limits));
  const int context = limits.context.value_or(1);
  if (std::max(per_replica, ranks) > kMaxRanks) {
    throw InputError("parallel.pipeline and parallel.tensor take {}; the limit is {}",
                     counted(std::max(per_replica, ranks), "rank"), kMaxRanks);
  }
  if (ranks % per_replica != 0) {
    throw InputError(
        "parallel.pipeline = {} with parallel.tensor = {} takes {} per replica, but the job has {}; start a "
        "multiple of that (mpirun -n {}, or --ranks), or change those settings",
        limits.pipeline.value_or(1), settings.resolved().find("parallel.tensor").value_or("1"),
        counted(per_replica, "rank"), ranks, round_up(ranks, per_replica));
  }
  if (ranks % (per_replica * context) != 0) {
    settings.refuse(
        "parallel.context",
        fmt::format(
            "with a pipeline of {}, a replica then takes {}, but the job has {}; start a multiple of that, or lower it",
            counted(per_replica, "rank"), per_replica * context, ranks));
  }
  if (const int64_t degree = std::ranges::max(simplest_degrees(limits));
      limits.sequence == true && batch.sequence / context < degree) {
    settings.refuse("parallel.sequence",
                    fmt::format("cannot split {} over {} tensor-parallel ranks; turn it off, or raise data.sequence",
                                counted(batch.sequence / context, "token"), degree));
  }
  const int64_t replicas = ranks / per_replica;
  for (const auto& [key, degree] :
       {std::pair("parallel.expert", limits.expert), std::pair("parallel.shard_weights", limits.shard_weights)}) {
    if (replicas % degree.value_or(1) == 0) continue;
    settings.refuse(
        key,
        fmt::format("must divide the replicas, and {} with {} in each make {}; start a multiple of {}, or lower it",
                    counted(ranks, "rank"), per_replica, counted(replicas, "replica"),
                    counted(per_replica * fewest_replicas(limits), "rank")));
  }
}

}  // namespace

std::pair<int64_t, const char*> largest_degree(const ModelSettings& model) {
  const int64_t heads = model.has_attention() ? std::ranges::min(model.heads) : INT64_MAX;
  return std::min({std::pair(heads, "model.heads"), std::pair(model.vocab, "model.vocab"),
                   std::pair(std::ranges::min(model.inners), "the smallest MLP's inner size")},
                  [](const auto& a, const auto& b) { return a.first < b.first; });
}

std::vector<Layout> list_shapes(const ModelSettings& model, const Batch& batch, const Layout& base,
                                const ShapeLimits& limits, std::optional<int> given_ranks) {
  const int64_t ranks =
      given_ranks.value_or(std::min<int64_t>(sum(simplest_degrees(limits)) * fewest_replicas(limits), kMaxRanks + 1));
  const int64_t most_degree = largest_degree(model).first;
  std::vector<Layout> shapes;
  for (int64_t replicas = given_ranks ? ranks : fewest_replicas(limits); replicas > 0 && ranks <= kMaxRanks;
       --replicas) {
    if (ranks % replicas != 0 || replicas % fewest_replicas(limits) != 0) continue;
    for (const Degrees& degrees : list_degrees(ranks / replicas, most_degree, limits)) {
      Layout shape = base;
      shape.tensor = degrees;
      shape.shard_weights = limits.shard_weights.value_or(1);
      shape.replicas = static_cast<int>(replicas);
      for (shape.expert = 1; shape.expert <= std::clamp<int64_t>(model.experts, 1, replicas); ++shape.expert) {
        if (replicas % shape.expert != 0 || shape.expert != limits.expert.value_or(shape.expert)) continue;
        for (const Layout& split : split_tokens(shape, batch, limits)) {
          for (const int64_t size : list_micro_batches(model, batch, split, limits))
            shapes.emplace_back(split).micro_batch = size;
        }
      }
    }
    if (!given_ranks) break;
  }
  return shapes;
}

std::vector<Degrees> degrees_by_kind(const std::vector<int>& kinds, const ModelSettings& model) {
  constexpr size_t kMostLists = 64;
  const int64_t most = std::min<int64_t>(8, largest_degree(model).first);
  auto period = std::ssize(kinds);
  for (int64_t size = period - 1; size > 0; --size) {
    if (kinds.size() % size == 0 && std::equal(kinds.begin() + size, kinds.end(), kinds.begin())) period = size;
  }
  // Each with the degrees that it has given the kinds so far.
  std::vector<std::pair<Degrees, std::map<int, int64_t>>> lists(1);
  for (auto run = kinds.begin(); run != kinds.begin() + period;) {
    const auto end = std::find_if(run, kinds.begin() + period, [&](int kind) { return kind != *run; });
    for (const auto& list : std::exchange(lists, {})) {
      for (int64_t degree = 1; degree <= most && lists.size() < kMostLists; degree *= 2) {
        auto [degrees, chosen] = list;
        if (chosen.try_emplace(*run, degree).first->second != degree || (end - run) % degree != 0) continue;
        degrees.insert(degrees.end(), (end - run) / degree, degree);
        lists.emplace_back(degrees, chosen);
      }
    }
    run = end;
  }
  std::vector<Degrees> found;
  for (const auto& [degrees, chosen] : lists) {
    if (std::ranges::min(degrees) != std::ranges::max(degrees)) found.push_back(degrees);
  }
  return found;
}

void refuse_shape(const Settings& settings, const ModelSettings& model, const Batch& batch, const ShapeLimits& limits,
                  std::optional<int> given_ranks) {
  const int context = limits.context.value_or(1);
  const int64_t per_replica = sum(simplest_degrees(limits)) * context;
  const int64_t ranks = given_ranks ? *given_ranks : per_replica / context * fewest_replicas(limits);
  check_ranks(settings, batch, limits, ranks);
  const int64_t replicas = ranks / per_replica;
  const int64_t micro_batch = limits.micro_batch.value_or(1);
  if (micro_batch > most_micro_batch(model, batch, context)) {
    settings.refuse(
        limits.micro_batch ? "train.micro_batch" : "data.sequence",
        fmt::format(
            "train.micro_batch times data.sequence{} and the widest layer must stay under 2^31{}; lower one of them",
            model.experts > 0 ? ", model.moe.top_k" : "",
            model.experts > 0 ? ", and without that layer under 2^24" : ""));
  }
  if (batch.sequences < micro_batch * replicas) {
    settings.refuse(
        "train.batch",
        fmt::format("must be at least {}: train.micro_batch = {} on each of {} (the {} over the {} that "
                    "parallel.pipeline, tensor and context take); try {}, {}, or another layout",
                    micro_batch * replicas, micro_batch, counted(replicas, "replica"), counted(ranks, "rank"),
                    per_replica, micro_batch * replicas, counted(batch.sequences / micro_batch * per_replica, "rank")));
  }
  const int64_t multiple =
      micro_batch * (model.balance_over_replicas ? replicas : std::lcm(limits.expert.value_or(1), context) / context);
  if (batch.sequences % multiple == 0 && batch.ramp_from % multiple != 0) {
    settings.refuse("train.ramp.batch", fmt::format("must be a multiple of the {} that this layout takes together",
                                                    counted(multiple, "sequence")));
  }
  if (batch.sequences % multiple != 0) {
    settings.refuse(
        "train.batch",
        fmt::format("must be a multiple of {}, as {} take their micro-batches of {} together; try {}", multiple,
                    model.balance_over_replicas ? "under model.moe.balance = replicas all replicas"
                                                : "the replicas of a group under parallel.expert",
                    micro_batch, round_up(batch.sequences, multiple)));
  }
  settings.refuse("train.batch", fmt::format("gives a replica over {} micro-batches, the limit for {}; raise "
                                             "train.micro_batch, or use more replicas",
                                             kMaxLayerPasses / model.layers(), counted(model.layers(), "layer")));
}

}  // namespace cinch::parallel
