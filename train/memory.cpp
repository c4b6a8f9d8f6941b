#include "train/memory.h"

#include <algorithm>
#include <map>
#include <optional>

#include "core/text.h"
#include "device/cpu/machine.h"

namespace cinch::train {
namespace {

using Overrides = std::vector<std::string>;

// What a GPU's libraries and scratch take beyond the plan. NCCL's part is a guess that no card has confirmed.
int64_t gpu_allowance(const RunSettings& run) {
  if (!run.execution.on_gpu) return 0;
  constexpr int64_t kLibraries = int64_t{512} << 20;
  const int64_t heads =
      ceil_div(run.model.heads, *std::min_element(run.layout.tensor.begin(), run.layout.tensor.end()));
  // cuDNN's deterministic backward keeps all scores of a micro-batch.
  const bool keeps_scores =
      run.resolved.find("train.deterministic") == "true" && run.execution.dtype == device::DType::BF16;
  const double scores = 2.0 * static_cast<double>(run.batch.micro_batch * heads) *
                        static_cast<double>(run.batch.sequence * run.batch.sequence);
  return kLibraries * (run.layout.ranks() > 1 ? 3 : 1) +
         (keeps_scores ? static_cast<int64_t>(std::min(scores, 1e15)) : 0);
}

struct Shortage {
  MemoryPool pool;
  int64_t needed = 0;
};

// Ranks beyond the job's are taken to have further pools like these.
std::optional<Shortage> find_shortage(const RunSettings& run, const std::vector<int64_t>& rank_bytes,
                                      const std::vector<MemoryPool>& pools) {
  std::map<std::pair<size_t, std::string>, Shortage> uses;
  for (size_t rank = 0; rank < rank_bytes.size(); ++rank) {
    const MemoryPool& pool = pools[rank % pools.size()];
    uses.try_emplace({rank / pools.size(), pool.name}, Shortage{pool}).first->second.needed +=
        rank_bytes[rank] + gpu_allowance(run);
  }
  for (const auto& [key, use] : uses) {
    if (use.needed > use.pool.free_bytes) return use;
  }
  return std::nullopt;
}

bool fits(const RunSettings& run, const Overrides& change, int ranks, const std::vector<MemoryPool>& pools) {
  try {
    const RunSettings changed = RunSettings::read(with(parse_settings(run.resolved.yaml(), "settings"), change), ranks);
    return !find_shortage(changed, changed.rank_bytes(changed.plan()), pools);
  } catch (const InputError&) {
    return false;
  }
}

// From the changes that cost least speed to those that need more machines.
std::string what_would_fit(const RunSettings& run, const std::vector<MemoryPool>& pools) {
  constexpr int kMostStages = 64;
  const int ranks = run.layout.ranks();
  for (int64_t smaller = run.batch.micro_batch / 2; smaller > 1; smaller /= 2) {
    const std::string change = fmt::format("train.micro_batch={}", smaller);
    if (fits(run, {change}, ranks, pools)) return "It would fit with " + change;
  }
  const Overrides small = run.batch.micro_batch > 1 ? Overrides{"train.micro_batch=1"} : Overrides{};
  for (int job = ranks; job <= std::max(ranks, kMostStages); job *= 2) {
    const Overrides deep{fmt::format("parallel.pipeline={}", job), "parallel.tensor=1", "parallel.partition=balanced"};
    for (const Overrides& layout : {Overrides{}, deep}) {
      if (layout.empty() && job != ranks) continue;
      for (const std::string recompute : {"", "cheap", "full"}) {
        Overrides change = small;
        change.insert(change.end(), layout.begin(), layout.end());
        if (!recompute.empty()) change.push_back("train.recompute=" + recompute);
        if (!fits(run, change, job, pools)) continue;
        return fmt::format("It would fit with {}{}", join(change, " "),
                           job == ranks ? "" : fmt::format(" on {} ranks with as much memory each", job));
      }
    }
  }
  return "Neither recomputation nor a deeper pipeline is enough; lower data.sequence, or take a smaller model";
}

}  // namespace

std::vector<MemoryPool> gather_pools(const device::Backend& backend, distributed::World& world) {
  const device::DeviceInfo info = backend.info();
  const std::string host = device::cpu::host_name();
  const std::string name = info.address.empty() ? host : fmt::format("the GPU {} of {}", info.address, host);
  std::vector<MemoryPool> pools;
  for (const std::string& text : world.all_gather(fmt::format("{} {}", info.free_bytes.value_or(INT64_MAX), name))) {
    pools.push_back({text.substr(text.find(' ') + 1), std::stoll(text)});
  }
  return pools;
}

void check_memory(const RunSettings& run, const std::vector<int64_t>& rank_bytes,
                  const std::vector<MemoryPool>& pools) {
  const std::optional<Shortage> shortage = find_shortage(run, rank_bytes, pools);
  if (!shortage) return;
  throw InputError("the plan needs {} on {}, which has {} free. {}", as_bytes(shortage->needed), shortage->pool.name,
                   as_bytes(shortage->pool.free_bytes), what_would_fit(run, pools));
}

}  // namespace cinch::train
