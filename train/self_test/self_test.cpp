#include "train/self_test/self_test.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <tuple>

#include "core/clock.h"
#include "core/text.h"
#include "device/cpu/backend.h"
#include "train/self_test/comparison.h"

namespace cinch::train {
namespace {

// What one rank found.
struct Findings {
  std::string gpu;
  std::string fault;  // Empty for none, as is the next.
  std::string grouped_fault;
  int64_t ops = 0;

  auto fields() { return std::tie(gpu, fault, grouped_fault, ops); }
};

MiniatureSize miniature_size(const Device& device) {
  return device.kind == DeviceKind::Emulated ? kEmulatedMiniature : kFullMiniature;
}

void compare_paths(const Miniature& miniature, const RunSettings& run, const Device& device, distributed::World& world,
                   Findings& findings) {
  const auto after_op = [&] {
    ++findings.ops;
    world.beat();
  };
  const std::unique_ptr<device::Backend> cpu = device::cpu::make_backend();
  const std::unique_ptr<device::Backend> per_expert = device.gpu->open(device.index, run.loop.deterministic);
  const bool has_grouped_kernel = per_expert->stream().takes_device_counts(run.execution.dtype);
  per_expert->allow_grouped_kernel(false);
  for (const model::Unit& unit : miniature.units) {
    if (const auto found = Comparison{*cpu, *per_expert, miniature.batch, after_op}.run(unit)) {
      findings.fault = found->text;
      return;
    }
  }
  if (run.model.experts == 0 || !has_grouped_kernel) return;
  const std::unique_ptr<device::Backend> grouped = device.gpu->open(device.index, run.loop.deterministic);
  for (const model::Unit& unit : miniature.units) {
    if (std::ranges::none_of(unit.weights, &model::Weight::of_experts)) continue;
    if (const auto found = Comparison{*per_expert, *grouped, miniature.batch, after_op}.run(unit)) {
      (found->of_experts ? findings.grouped_fault : findings.fault) = found->text;
      grouped->stream().finish();  // After some faults CUDA takes no more work, and there is no falling back.
      return;
    }
  }
}

Findings examine_gpu(const RunSettings& run, const Device& device, distributed::World& world, MiniatureSize size) {
  const device::DeviceInfo info = device.backend->info();
  Findings findings{fmt::format("GPU {} of {} (rank {}), {} at {}", device.index, device.affinities[world.rank()].host,
                                world.rank(), info.name, info.address)};
  const Miniature miniature = make_miniature(run, size, world.rank());
  try {
    compare_paths(miniature, run, device, world, findings);
  } catch (const Error& error) {
    if (findings.fault.empty()) findings.fault = findings.grouped_fault.empty() ? error.what() : findings.grouped_fault;
  }
  return findings;
}

// Collective. The first GPU with such a fault, and whether it is likely to be the hardware's.
std::optional<std::string> describe_faults(const Findings& own, std::string Findings::*fault,
                                           distributed::World& world) {
  constexpr size_t kMostListed = 8;
  if (!on_any_rank(world, !(own.*fault).empty())) return std::nullopt;
  std::vector<Findings> faulty = all_gather(world, own);
  std::erase_if(faulty, [&](const Findings& findings) { return (findings.*fault).empty(); });
  std::string text = fmt::format("on {}: {}. ", faulty[0].gpu, faulty[0].*fault);
  if (world.size() == 1) return text + "The fault may lie with the GPU, with NVIDIA's libraries or with cinch";
  if (std::ssize(faulty) == world.size())
    return text + "It fails on every GPU, so the fault likely lies with NVIDIA's libraries or with cinch";
  for (size_t i = 1; i < std::min(faulty.size(), kMostListed); ++i)
    text += fmt::format("It also fails on {}. ", faulty[i].gpu);
  return text + fmt::format("It passes on {} of {} GPUs, so try without those that fail",
                            world.size() - std::ssize(faulty), world.size());
}

}  // namespace

SelfTestResult self_test(const RunSettings& run, const Device& device, distributed::World& world,
                         std::optional<MiniatureSize> size) {
  const Clock::time_point start = Clock::now();
  if (!size) size = miniature_size(device);
  Findings own;
  together(world, [&] { own = examine_gpu(run, device, world, *size); });
  if (const auto faults = describe_faults(own, &Findings::fault, world)) return {"the self-test failed " + *faults};
  SelfTestResult result;
  if (const auto faults = describe_faults(own, &Findings::grouped_fault, world)) {
    device.backend->allow_grouped_kernel(false);
    result.warning = "all ranks fall back to one matmul per expert, as CUTLASS failed the self-test " + *faults;
  }
  result.summary = fmt::format("{} on each GPU agree with the CPU, in {}", counted(broadcast(world, own.ops), "op"),
                               with_seconds(broadcast(world, seconds_since(start))));
  return result;
}

std::vector<std::string> require_sound_gpus(const RunSettings& run, const parallel::Layout& layout,
                                            const Device& device, distributed::World& world) {
  if (device.gpu == nullptr) return {};
  const char* wanted = std::getenv("CINCH_SELF_TEST");
  if (broadcast(world, wanted != nullptr && std::string_view(wanted) == "0"))
    return {"warning: the GPUs are untested, as CINCH_SELF_TEST is 0"};
  MiniatureSize size = miniature_size(device);
  size.context = std::min(layout.context, 2);
  const SelfTestResult result = self_test(run, device, world, size);
  if (result.failure) {
    throw distributed::SharedError(kExitFailure, *result.failure + ". CINCH_SELF_TEST=0 trains regardless");
  }
  std::vector<std::string> lines{"self-test: " + result.summary};
  if (result.warning) lines.push_back("warning: " + *result.warning);
  return lines;
}

}  // namespace cinch::train
