#include "train/setup/device.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "core/transformed.h"
#include "device/cpu/backend.h"
#include "device/cpu/machine.h"
#include "parallel/plan/exchanges.h"

namespace cinch::train {
namespace {

bool is_switched_on(const char* variable, bool fallback) {
  const char* value = std::getenv(variable);
  return value != nullptr ? std::string_view(value) == "1" : fallback;
}

// Emulated ranks all name the same GPU, so for them sharing is the default.
bool may_share(DeviceKind kind) { return is_switched_on("CINCH_SHARE_GPU", kind == DeviceKind::Emulated); }

// NCCL refuses two ranks on one GPU unless they seem to be on different hosts, and then they talk over TCP.
void disguise_as_own_host(int rank) {
  setenv("NCCL_HOSTID", fmt::format("cinch-rank-{}", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
  setenv("NCCL_MAX_CTAS", "2", 0);
}

Device open_local_device(DeviceKind wanted, bool deterministic, int64_t local_rank) {
  const std::optional<std::string> no_gpu =
      wanted == DeviceKind::Auto || wanted == DeviceKind::Cuda ? distributed::why_no_gpu() : std::nullopt;
  if (wanted == DeviceKind::Cpu) return {.backend = device::cpu::make_backend()};
  if (no_gpu && wanted == DeviceKind::Auto) {
    return {.reason = fmt::format(" (auto, as {})", *no_gpu), .backend = device::cpu::make_backend()};
  }
  if (no_gpu) throw InputError("{}", *no_gpu);

  Device device{.kind = wanted == DeviceKind::Auto ? DeviceKind::Cuda : wanted,
                .reason = wanted == DeviceKind::Auto ? " (auto)" : ""};
  device.gpu = &distributed::load_gpu_module(device_name(device.kind));
  const int count = device.gpu->count_devices();
  if (count == 0) throw InputError("CUDA finds no GPU");
  // This serves a task that sees only its own GPU, and one that sees all of the machine's.
  device.index = static_cast<int>(local_rank % count);
  device.backend = device.gpu->open(device.index, deterministic);
  return device;
}

void check_placement(const std::vector<std::string>& addresses, const std::vector<Affinity>& affinities, int rank,
                     bool shared) {
  if (addresses[rank].empty() != addresses[0].empty()) {
    throw InputError("device = auto finds a GPU on {} but none on {}; give every rank one, or set device=cpu",
                     affinities[addresses[0].empty() ? rank : 0].host,
                     affinities[addresses[0].empty() ? 0 : rank].host);
  }
  for (int other = 0; other < rank && !addresses[rank].empty() && !shared; ++other) {
    if (affinities[other].host != affinities[rank].host) continue;
    if (addresses[other] == addresses[rank]) {
      throw InputError("ranks {} and {} would share the GPU {} on {}; start one rank per GPU, or set device=cpu", other,
                       rank, addresses[rank], affinities[rank].host);
    }
    // NCCL would take the two for peers, and fail to map the other's buffers.
    if (!is_switched_on("NCCL_P2P_DISABLE", false) &&
        distributed::is_barred_from_gpu(addresses[other], addresses[rank])) {
      throw InputError(
          "ranks {} and {} on {} are kept from each other's GPUs, which NCCL must reach. Slurm does that under "
          "--gpus-per-task or --gpu-bind: give srun --gres-flags=allow-task-sharing, or ask for --gpus-per-node "
          "with --gpu-bind=none. NCCL_P2P_DISABLE=1 goes on through the host's memory, which is slow",
          other, rank, affinities[rank].host);
    }
  }
}

// NCCL connects a peer, or an algorithm that it chooses by size, only at the first use. That allocates, and may wait
// for the whole device.
void rehearse(distributed::Communicator& communicator, const std::vector<parallel::Exchange>& exchanges,
              const parallel::Plan& plan, device::Backend& backend) {
  int64_t bytes = int64_t{2} * plan.layout.ranks() * device::kF32Bytes;
  for (const parallel::Exchange& exchange : exchanges) bytes = std::max(bytes, exchange.shape.bytes());
  const device::Memory memory = backend.allocate(bytes, "connecting the ranks");
  for (auto [collective, message] : exchanges) {
    message.data = memory.get();
    if (collective.kind != distributed::Collective::Kind::AllToAll) {
      communicator.wait(communicator.post(collective, message, std::nullopt));
    } else {
      // A value to and from every member.
      std::vector<device::AllToAllPart> parts(2 * plan.groups.all()[collective.group].size());
      for (int part = 0; part < std::ssize(parts); ++part)
        parts[part] = {part / 2, device::Tensor::packed(memory.get() + part * device::kF32Bytes, 1, 1), part % 2 == 0};
      communicator.wait(communicator.post_all_to_all(collective.group, parts));
    }
    backend.stream().finish();
  }
}

}  // namespace

Threads choose_threads(const std::vector<Affinity>& affinities, int rank, int requested) {
  const Affinity& own = affinities[rank];
  int neighbours = 0;  // The ranks on this machine, and those of them that compete for this rank's CPUs.
  int rivals = 0;
  for (const Affinity& affinity : affinities) {
    if (affinity.host != own.host) continue;
    ++neighbours;
    if (std::ranges::find_first_of(affinity.cpus, own.cpus) != affinity.cpus.end()) ++rivals;
  }
  const char* from_environment = std::getenv("OMP_NUM_THREADS");
  if (requested == 0 && from_environment != nullptr) {
    requested = static_cast<int>(std::clamp(std::strtol(from_environment, nullptr, 10), 0L, 1024L));
  }
  const int allowed = std::max(1, static_cast<int>(own.cpus.size()) / rivals);
  if (requested > allowed) {
    return {requested,
            fmt::format("{} share {}, which is slow; lower `threads`, or give each rank more cores (mpirun "
                        "--bind-to none, srun --cpus-per-task)",
                        counted(int64_t{requested} * rivals, "thread"), counted(std::ssize(own.cpus), "CPU"))};
  }
  if (requested > 0) return {requested};

  int count = device::cpu::count_cores(own.cpus) / rivals;
  if (const auto quota = device::cpu::cpu_quota()) count = std::min(count, *quota / neighbours);
  const auto present = static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN));
  const bool mostly_idle = affinities.size() > 1 && 2 * allowed * neighbours <= present;
  return {std::max(1, count), mostly_idle
                                  ? fmt::format("the ranks are bound to {} of this machine's {} CPUs; to use more, try "
                                                "mpirun --bind-to none or srun --cpus-per-task",
                                                allowed * neighbours, present)
                                  : ""};
}

void Device::use_threads(int rank, int requested) {
  threads = choose_threads(affinities, rank, requested);
  device::cpu::use_threads(threads.count);
}

std::unique_ptr<distributed::Communicator> Device::connect(distributed::World& world,
                                                           const parallel::Plan& plan) const {
  if (gpu == nullptr || world.size() == 1) return world.connect(plan.groups.all());
  const std::vector<parallel::Exchange> exchanges = parallel::list_exchanges(plan, world.rank());
  auto communicator = connect(world, plan.groups.all(), transformed(exchanges, &parallel::Exchange::collective));
  rehearse(*communicator, exchanges, plan, *backend);
  return communicator;
}

Device open_device(DeviceKind wanted, bool deterministic, distributed::World& world) {
  std::vector<Affinity> affinities = all_gather(world, Affinity{device::cpu::host_name(), device::cpu::allowed_cpus()});
  const int rank = world.rank();
  const auto local_rank = std::ranges::count(std::span(affinities).first(rank), affinities[rank].host, &Affinity::host);
  Device device;
  std::string address;
  together(world, [&] {
    try {
      device = open_local_device(wanted, deterministic, local_rank);
      address = device.backend->info().address;
    } catch (const Error& error) {
      throw InputError("device = {}: cannot use a GPU on {}: {}. To train on CPUs instead, set device=cpu",
                       device_name(wanted), affinities[rank].host, error.what());
    }
  });
  const std::vector<std::string> addresses = world.all_gather(address);
  together(world, [&] { check_placement(addresses, affinities, rank, may_share(device.kind)); });
  device.affinities = std::move(affinities);
  // Sums within an NVLink switch come in no fixed order.
  if (deterministic) setenv("NCCL_NVLS_ENABLE", "0", 0);
  if (device.gpu != nullptr && may_share(device.kind)) disguise_as_own_host(rank);
  return device;
}

void warm_up(parallel::Executor& executor, device::Stream& stream, distributed::World& world) {
  together(world, [&] {
    executor.warm_up_ops();
    stream.finish();
  });
}

DeviceKind likely_device() {
  try {
    return distributed::why_no_gpu() ? DeviceKind::Cpu : DeviceKind::Cuda;
  } catch (const InputError&) {
    return DeviceKind::Cuda;
  }
}

}  // namespace cinch::train
