#include "train/setup/machine.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <mutex>
#include <set>

#include "core/text.h"
#include "distributed/launcher.h"
#include "io/file/files.h"
#include "io/file/json.h"
#include "parallel/plan/allowance.h"
#include "parallel/plan/layout.h"

namespace cinch::train {
namespace {

constexpr double kGiB = 1 << 30;
constexpr int64_t kMaxFileBytes = 1 << 20;

void find_unknown(const nlohmann::json& given, const nlohmann::json& known, const std::string& place, Keys& found) {
  if (!known.is_structured()) return;
  for (size_t i = 0; given.is_array() && i < std::min(given.size(), known.size()); ++i) {
    find_unknown(given[i], known[i], fmt::format("{}[{}]", place, i), found);
  }
  if (!given.is_object()) return;
  for (const auto& item : given.items()) {
    const std::string key = (place.empty() ? "" : place + ".") + item.key();
    known.contains(item.key()) ? find_unknown(item.value(), known[item.key()], key, found) : found.push_back(key);
  }
}

// The known keys are those that would be written. A job reads its file many times, and warns once.
void warn_of_unknown_keys(const std::filesystem::path& file, std::string_view text, const parallel::Machine& machine) {
  static std::set<std::filesystem::path> seen;
  if (distributed::launch_info().rank != 0 || !seen.insert(file).second) return;
  Keys unknown;
  find_unknown(io::parse_json<nlohmann::json>(text), nlohmann::json::parse(parallel::machine_json(machine)), "",
               unknown);
  if (unknown.empty()) return;
  fmt::print(stderr, "warning: {}: ignoring the unknown key{} {}\n", file.string(), unknown.size() > 1 ? "s" : "",
             printable(join(unknown, ", ")));
}

}  // namespace

Keys MachineSettings::keys() { return {"parallel.machine", "parallel.ranks_per_node", "parallel.memory"}; }

MachineSettings MachineSettings::read(Settings& settings, const SettingsNode& tree) {
  MachineSettings machine;
  const SettingsNode* given = tree.find("parallel.machine");
  if (given != nullptr && parallel::built_in_machine(given->text)) {
    machine.name = settings.choice("parallel.machine", {given->text});
  } else {
    machine.file = settings.input_path("parallel.machine");
  }
  if (settings.has("parallel.ranks_per_node")) {
    machine.ranks_per_node = settings.integer("parallel.ranks_per_node", {.max = parallel::kMaxRanks});
  }
  if (settings.has("parallel.memory")) {
    machine.memory = std::llround(kGiB * settings.real("parallel.memory", {.min = 1e-6, .max = 1e6}));
  }
  return machine;
}

parallel::Machine MachineSettings::describe(bool on_gpu, const Site& site, int ranks) const {
  // Settings that name a GPU may be taken to a CPU, and the other way round.
  const std::string found = parallel::machine_of_gpus(site.gpus);
  const std::string built_in = !on_gpu ? "cpu" : name.empty() || name == "cpu" ? found : name;
  parallel::Machine machine = file.empty() ? *parallel::built_in_machine(built_in) : read_machine(file);
  if (!machine.kinds.empty() && described_ranks(machine) != ranks) {
    static std::once_flag once;
    if (!file.empty() && distributed::launch_info().rank == 0) {
      std::call_once(once, [&] {
        fmt::print(stderr, "warning: {}: its kinds are for {}, so {} are planned as if all were {}\n", file.string(),
                   counted(described_ranks(machine), "rank"), ranks, printable(machine.name));
      });
    }
    if (file.empty()) machine = *parallel::built_in_machine(site.gpus.empty() ? machine.kinds[0].name : found);
    if (described_ranks(machine) != ranks) machine.kinds.clear();
  }
  if (file.empty() && machine.kinds.size() == 1) machine = parallel::Machine(machine.kinds[0]);
  if (machine.on_gpu != on_gpu) {
    throw InputError(
        "parallel.machine: {} describes {}, but the device is {}; measure this one, or set parallel.machine=null",
        file.string(), on_gpu ? "CPUs" : "GPUs", on_gpu ? "a GPU" : "the CPU");
  }
  machine.ranks_per_node =
      ranks_per_node.value_or(site.ranks_per_node > 0 ? site.ranks_per_node : machine.ranks_per_node);
  const auto limit = [&](parallel::Machine& one, int64_t most) {
    if (on_gpu && one.memory < parallel::kUnlimited - parallel::kHeldBack && most <= one.memory)
      one.free_memory = one.memory + parallel::kHeldBack;
    one.memory = std::min(most, site.memory.value_or(parallel::kUnlimited));
  };
  // A higher parallel.memory means a larger GPU than the one described, unless there are several kinds.
  limit(machine, memory.value_or(machine.memory));
  for (parallel::Machine& kind : machine.kinds) {
    limit(kind, std::min(kind.memory, memory.value_or(kind.memory)));
    kind.ranks_per_node = machine.ranks_per_node;
  }
  return machine;
}

void MachineSettings::record(const Site& site, ResolvedSettings& resolved) const {
  const std::string gpu = parallel::machine_of_gpus(site.gpus);
  if (name.empty() && file.empty() && gpu != parallel::machine_of_gpus({})) resolved.set("parallel.machine", gpu);
  if (!ranks_per_node && site.ranks_per_node > 0)
    resolved.set("parallel.ranks_per_node", std::to_string(site.ranks_per_node));
  if (!memory && site.memory) {
    resolved.set("parallel.memory", fmt::format("{:.6f}", std::max(1e-6, static_cast<double>(*site.memory) / kGiB)));
  }
}

std::optional<int> ranks_with_gpus(const std::string& gpu, std::optional<int> ranks) {
  const int listed = described_ranks(parallel::built_in_machine(gpu).value_or(parallel::Machine{}));
  if (listed > 0 && ranks.value_or(listed) != listed)
    throw InputError("--gpu {} lists {}, but the job has {}; make them agree", gpu, counted(listed, "GPU"),
                     counted(*ranks, "rank"));
  return listed > 0 ? listed : ranks;
}

parallel::Machine read_machine(const std::filesystem::path& file) {
  const std::string way_out =
      fmt::format("`cinch plan --measure` writes one, and the built-in ones are {}, or a list such as h100:4,a100:12",
                  join(parallel::built_in_machines(), ", "));
  if (!io::is_present(file)) throw InputError("parallel.machine: there is no file {}; {}", file.string(), way_out);
  const io::MappedFile mapped(file);
  try {
    if (mapped.size() > kMaxFileBytes) throw InputError("it is over the limit of {}", as_bytes(kMaxFileBytes));
    parallel::Machine machine = parallel::parse_machine(mapped.bytes());
    warn_of_unknown_keys(file, mapped.bytes(), machine);
    return machine;
  } catch (const InputError& error) {
    throw InputError("parallel.machine: {} is no description of a machine: {}; {}", file.string(), error.what(),
                     way_out);
  }
}

}  // namespace cinch::train
