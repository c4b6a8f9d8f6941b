#include "train/setup/device.h"

#include <algorithm>
#include <cstdlib>

#include "core/text.h"
#include "device/cpu/backend.h"

namespace cinch::train {
namespace {

using distributed::together;

// Emulated ranks all name the same card, so for them sharing is the default.
bool may_share(const std::string& kind) {
  const char* value = std::getenv("CINCH_SHARE_GPU");
  return value != nullptr ? std::string_view(value) == "1" : kind == "emulated";
}

// NCCL refuses two ranks on one card unless they seem to be on different hosts, and then they talk over TCP.
void disguise_as_own_host(int rank) {
  setenv("NCCL_HOSTID", fmt::format("cinch-rank-{}", rank).c_str(), 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
  setenv("NCCL_MAX_CTAS", "2", 0);
}

Device open_local_device(const std::string& wanted, bool deterministic, int64_t local_rank) {
  const std::optional<std::string> no_gpu =
      wanted == "auto" || wanted == "cuda" ? distributed::why_no_gpu() : std::nullopt;
  if (wanted == "cpu") return {.backend = device::cpu::make_backend()};
  if (no_gpu && wanted == "auto") {
    return {.reason = fmt::format(" (auto, as {})", *no_gpu), .backend = device::cpu::make_backend()};
  }
  if (no_gpu) throw InputError("{}", *no_gpu);

  Device device{.kind = wanted == "auto" ? "cuda" : wanted, .reason = wanted == "auto" ? " (auto)" : ""};
  device.gpu = &distributed::load_gpu_module(device.kind);
  const int count = device.gpu->count_devices();
  if (count == 0) throw InputError("CUDA finds no card");
  // This serves a task that sees only its own card, and one that sees all of the machine's.
  device.backend = device.gpu->open(static_cast<int>(local_rank % count), deterministic);
  return device;
}

void check_placement(const std::vector<std::string>& places, const std::vector<Affinity>& affinities, int rank,
                     bool shared) {
  if (places[rank].empty() != places[0].empty()) {
    throw InputError("device = auto finds a GPU on {} but none on {}; give every rank one, or set device=cpu",
                     affinities[places[0].empty() ? rank : 0].host, affinities[places[0].empty() ? 0 : rank].host);
  }
  for (int other = 0; other < rank && !places[rank].empty() && !shared; ++other) {
    if (affinities[other].host != affinities[rank].host || places[other] != places[rank]) continue;
    throw InputError("ranks {} and {} would share the GPU {} on {}; start one rank per GPU, or set device=cpu", other,
                     rank, places[rank], affinities[rank].host);
  }
}

}  // namespace

Device open_device(const std::string& wanted, bool deterministic, const std::vector<Affinity>& affinities,
                   distributed::World& world) {
  const int rank = world.rank();
  const auto local_rank = std::count_if(affinities.begin(), affinities.begin() + rank, [&](const Affinity& affinity) {
    return affinity.host == affinities[rank].host;
  });
  Device device;
  std::string address;
  together(world, [&] {
    try {
      device = open_local_device(wanted, deterministic, local_rank);
      address = device.backend->info().address;
    } catch (const Error& error) {
      throw InputError("device = {}: cannot use a GPU on {}: {}. To train on CPUs instead, set device=cpu", wanted,
                       affinities[rank].host, error.what());
    }
  });
  const std::vector<std::string> places = world.all_gather(address);
  together(world, [&] { check_placement(places, affinities, rank, may_share(device.kind)); });
  // Sums within an NVLink switch come in no fixed order.
  if (deterministic) setenv("NCCL_NVLS_ENABLE", "0", 0);
  if (device.gpu != nullptr && may_share(device.kind)) disguise_as_own_host(rank);
  return device;
}

Site survey_site(const Device& device, const std::vector<Affinity>& affinities, distributed::World& world) {
  const auto near = std::count_if(affinities.begin(), affinities.end(),
                                  [&](const Affinity& affinity) { return affinity.host == affinities[0].host; });
  return {distributed::on_first_rank(world, [&] { return device.gpu != nullptr ? device.backend->info().name : ""; }),
          near < world.size() ? static_cast<int>(near) : 0};
}

std::string likely_device() {
  try {
    return distributed::why_no_gpu() ? "cpu" : "cuda";
  } catch (const InputError&) {
    return "cuda";
  }
}

}  // namespace cinch::train
