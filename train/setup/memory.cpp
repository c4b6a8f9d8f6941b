#include "train/setup/memory.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/text.h"
#include "device/cpu/machine.h"
#include "parallel/plan/allowance.h"

namespace cinch::train {
namespace {

std::map<std::string, int64_t> count_sharers(const std::vector<MemoryPool>& pools) {
  std::map<std::string, int64_t> sharers;
  for (const MemoryPool& pool : pools) ++sharers[pool.name];
  return sharers;
}

// What each rank's tensors may take beside its allowance, so that no pool runs out.
int64_t memory_per_rank(int64_t allowance, const std::vector<MemoryPool>& pools) {
  const std::map<std::string, int64_t> sharers = count_sharers(pools);
  int64_t least = INT64_MAX;
  for (const MemoryPool& pool : pools)
    least = std::min(least, (pool.free_bytes - pool.unforeseen) / sharers.at(pool.name));
  return std::max<int64_t>(1, least - allowance);
}

// Collective, and after the plan's ranks are connected.
void measure_nccl(const parallel::Plan& plan, const device::Backend& backend, distributed::World& world,
                  std::vector<MemoryPool>& pools) {
  world.all_gather("");  // Ranks that share a GPU have all returned their scratch.
  const std::vector<MemoryPool> now = gather_pools(backend, world);
  const std::map<std::string, int64_t> sharers = count_sharers(pools);
  const int64_t foreseen = parallel::nccl_allowance(plan);
  for (size_t rank = 0; rank < pools.size(); ++rank) {
    MemoryPool& pool = pools[rank];
    pool.unforeseen = std::max<int64_t>(0, pool.free_bytes - now[rank].free_bytes - sharers.at(pool.name) * foreseen);
  }
}

struct Shortage {
  MemoryPool pool;
  int64_t needed = 0;
  int64_t tensors = 0;  // Of that.
};

// Ranks beyond the job's are taken to have further pools like these.
std::optional<Shortage> find_shortage(const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes,
                                      const std::vector<MemoryPool>& pools) {
  std::map<std::pair<size_t, std::string>, Shortage> uses;
  const int64_t allowance = parallel::allowance(plan);
  for (size_t rank = 0; rank < rank_bytes.size(); ++rank) {
    const MemoryPool& pool = pools[rank % pools.size()];
    Shortage& use = uses.try_emplace({rank / pools.size(), pool.name}, Shortage{pool, pool.unforeseen}).first->second;
    use.needed += rank_bytes[rank] + allowance;
    use.tensors += rank_bytes[rank];
  }
  for (const auto& [key, use] : uses) {
    if (use.needed > use.pool.free_bytes) return use;
  }
  return std::nullopt;
}

// The values that the planner would give those keys in order to fit, where they differ from the run's.
std::optional<Keys> fitting_values(const RunSettings& run, const Keys& keys, int ranks,
                                   const std::vector<MemoryPool>& pools) {
  SettingsNode tree = parse_settings(run.resolved.yaml(), "settings");
  for (const std::string& key : keys) tree = with(tree, {key + "=null"});
  try {
    RunSettings other = RunSettings::read(with(tree, {"parallel.memory=null"}), ranks);
    parallel::Plan changed = other.choose({.memory = memory_per_rank(0, pools)}).plan;
    const auto changed_fits = [&] { return fits(changed, parallel::rank_bytes(changed), pools); };
    if (!changed_fits() && run.execution.on_gpu)
      changed = other.choose({.memory = memory_per_rank(parallel::allowance(changed), pools)}).plan;
    if (!changed_fits()) return std::nullopt;
    other.record(changed);
    Keys values;
    for (const std::string& key : keys) {
      const std::string value = other.resolved.find(key).value_or("null");
      if (value == run.resolved.find(key).value_or("null")) continue;
      values.push_back(fmt::format(fmt::runtime(value.starts_with('[') ? "'{}={}'" : "{}={}"), key, value));
    }
    return values;
  } catch (const InputError&) {
    return std::nullopt;
  }
}

// From the changes that cost least speed to those that need more machines.
std::string what_would_fit(const RunSettings& run, const parallel::Plan& plan, const std::vector<MemoryPool>& pools) {
  constexpr int kMostRanks = 64;
  const int ranks = plan.layout.ranks();
  Keys keys;
  for (const char* key : {"train.micro_batch", "train.recompute"}) {
    keys.emplace_back(key);
    const std::optional<Keys> values = fitting_values(run, keys, ranks, pools);
    if (values && !values->empty()) return "It would fit with " + join(*values, " ");
  }
  for (const std::string& key : parallel::Request::keys()) keys.push_back(key);
  for (int job = ranks; job <= std::max(2 * ranks, kMostRanks); job *= 2) {
    const std::optional<Keys> values = fitting_values(run, keys, job, pools);
    if (!values || (values->empty() && job == ranks)) continue;
    return fmt::format("It would fit{}{}", values->empty() ? "" : " with " + join(*values, " "),
                       job == ranks ? "" : fmt::format(" on {} ranks with as much memory each", job));
  }
  return "Neither recomputation nor a deeper pipeline is enough; lower data.sequence, or take a smaller model";
}

}  // namespace

std::vector<MemoryPool> gather_pools(const device::Backend& backend, distributed::World& world) {
  const device::DeviceInfo info = backend.info();
  const std::string host = device::cpu::host_name();
  const std::string name = info.address.empty() ? host : fmt::format("the GPU {} of {}", info.address, host);
  return all_gather(world, MemoryPool{name, info.free_bytes.value_or(INT64_MAX)});
}

bool fits(const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes, const std::vector<MemoryPool>& pools) {
  return !find_shortage(plan, rank_bytes, pools);
}

void check_memory(const RunSettings& run, const parallel::Plan& plan, const std::vector<int64_t>& rank_bytes,
                  const std::vector<MemoryPool>& pools) {
  const std::optional<Shortage> shortage = find_shortage(plan, rank_bytes, pools);
  if (!shortage) return;
  const auto& [pool, needed, tensors] = *shortage;
  throw InputError("the plan needs {} on {}, which has {} free{}. {}", as_bytes(needed), pool.name,
                   as_bytes(pool.free_bytes),
                   needed > tensors ? fmt::format("; the libraries' part is {}", as_bytes(needed - tensors)) : "",
                   what_would_fit(run, plan, pools));
}

// Free memory varies from day to day, so it has a say only where the plan would not fit.
FittedPlan fit_plan(RunSettings& run, const Device& device, distributed::World& world) {
  constexpr int kMostTries = 4;
  std::vector<MemoryPool> pools = gather_pools(*device.backend, world);
  // The search counts memory as for training, which is too much for a forward pass, so only the exact count may refuse.
  const std::optional<int64_t> limit = run.forward_only ? std::exchange(run.machine.memory, {}) : std::nullopt;
  // All ranks plan for the first one's node, so that they get the same plan.
  const auto near = static_cast<int>(std::ranges::count(device.affinities, device.affinities[0].host, &Affinity::host));
  Site site{world.all_gather(device.gpu != nullptr ? device.backend->info().name : ""), 0, limit};
  // A list of kinds would put each on nodes of its own.
  if (near < world.size() || std::ranges::min(site.gpus) != std::ranges::max(site.gpus)) site.ranks_per_node = near;
  FittedPlan fitted;
  const auto try_plan = [&] {
    int64_t own = 0;
    together(world, [&] {
      fitted.plan = run.choose(site).plan;
      if (run.forward_only) own = parallel::make_rank_plan(fitted.plan, world.rank()).bytes();
    });
    // The search takes logarithms, whose last bit is the C library's.
    ResolvedSettings chosen;
    parallel::record_layout(fitted.plan.layout, chosen);
    require_same(world, chosen.yaml(),
                 "the layout differs from rank 0's; all ranks need the same settings, build and C library");
    fitted.rank_bytes = run.forward_only ? all_gather(world, own)
                                         : on_first_rank(world, [&] { return parallel::rank_bytes(fitted.plan); });
    if (!fits(fitted.plan, fitted.rank_bytes, pools) || std::ranges::max(fitted.rank_bytes) > limit.value_or(INT64_MAX))
      return false;
    auto communicator = device.connect(world, fitted.plan);
    if (device.gpu != nullptr && world.size() > 1) measure_nccl(fitted.plan, *device.backend, world, pools);
    if (!fits(fitted.plan, fitted.rank_bytes, pools)) return false;
    fitted.communicator = std::move(communicator);
    return true;
  };
  bool is_found = try_plan();
  for (; !is_found && run.execution.cached_sequences > 1; is_found = try_plan()) run.execution.cached_sequences /= 2;
  // Another layout may need a larger allowance in its turn.
  for (int tries = 1; !is_found && tries < kMostTries; ++tries) {
    const int64_t room = memory_per_rank(parallel::allowance(fitted.plan), pools);
    if (room >= site.memory.value_or(INT64_MAX)) break;
    site.memory = room;
    is_found = try_plan();
  }
  if (!run.forward_only) run.record(fitted.plan, site);
  if (is_found) return fitted;
  if (!run.forward_only) on_first_rank(world, [&] { check_memory(run, fitted.plan, fitted.rank_bytes, pools); });
  throw distributed::SharedError(
      kExitBadInput, fmt::format("the model needs {} on a rank, and {} {}; start more ranks, or lower data.sequence",
                                 as_bytes(std::ranges::max(fitted.rank_bytes)),
                                 site.memory == limit ? "parallel.memory allows" : "there is room for",
                                 as_bytes(site.memory.value_or(0))));
}

}  // namespace cinch::train
