#include <algorithm>
#include <cmath>
#include <future>
#include <map>
#include <set>

#include "core/clock.h"
#include "core/median.h"
#include "core/random.h"
#include "core/transformed.h"
#include "device/cpu/backend.h"
#include "device/cpu/machine.h"
#include "parallel/plan/fit.h"
#include "parallel/plan/recorder.h"
#include "tools/plan/plan.h"
#include "train/setup/device.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

using parallel::Timing;
using Timings = std::array<std::vector<Timing>, parallel::kOpKinds>;

using OpSeconds = std::map<const parallel::Op*, std::vector<double>>;

struct Probe {
  std::string model;
  int tokens;
  int steps;
  int sequences = 1;
};

// Layers of many widths, with more weights than a cache holds, at two sizes of micro-batch; and then experts. A CPU
// also gets a model that fits its caches, and is faster for that.
std::vector<Probe> probes_for(train::DeviceKind device) {
  if (device == train::DeviceKind::Cpu) {
    const std::string dense =
        "vocab: 8192, width: 320, layers: 9, heads: 4, widths: [608, 480, 352, 272, 192, 144, 96, 224, 544]";
    const std::string sparse =
        "vocab: 256, width: 256, layers: 3, heads: 4, widths: [448, 256, 96], moe: {experts: 12, top_k: 2, inner: 256}";
    const std::string small = "vocab: 256, width: 64, layers: 6, heads: 2, widths: [120, 76, 48, 20, 36, 96]";
    return {{dense, 128, 12}, {dense, 512, 2}, {sparse, 128, 2}, {sparse, 768, 1}, {small, 96, 40, 4}};
  }
  if (device == train::DeviceKind::Cuda) {
    const std::string dense = "vocab: 50304, width: 1600, layers: 5, heads: 16, widths: [3040, 1600, 960, 480, 2048]";
    const std::string sparse = dense + ", moe: {experts: 22, top_k: 3, inner: 512}";
    return {{dense, 1024, 4}, {dense, 4096, 4}, {sparse, 4096, 2}, {sparse, 8192, 2}};
  }
  return {{"vocab: 64, width: 32, layers: 2, heads: 2, widths: [32, 16], moe: {experts: 2, top_k: 1, inner: 8}", 8, 1}};
}

// Zeros would draw less power, and so run at a higher clock.
void fill_with_noise(const parallel::Plan& plan, parallel::Executor& executor) {
  executor.load_weights([](const Parameter& parameter, const Box& box, std::span<float> values) {
    initial_values(parameter, 0, box, values);
  });
  const Random random(0, "probe");
  std::vector<int32_t> ids(plan.batch.tokens());
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<int32_t>(random.bits(i) % plan.model.vocab);
  executor.set_tokens(ids, ids);
}

parallel::Plan probe_plan(const Probe& probe, train::DeviceKind device, const char* precision) {
  const SettingsNode tree =
      train::with({}, {"model={" + probe.model + "}", fmt::format("data.sequence={}", probe.tokens),
                       fmt::format("train.batch={}", probe.sequences),
                       fmt::format("train.micro_batch={}", probe.sequences), "train.recompute=none",
                       fmt::format("train.precision={}", precision), "device=" + train::device_name(device)});
  return train::RunSettings::read(tree, 1, train::Purpose::Plan).choose().plan;
}

struct ProbeRun {
  ProbeRun(const Probe& probe, train::DeviceKind device, device::Backend& backend, const char* precision)
      : plan(probe_plan(probe, device, precision)), executor(plan, backend, *world, world->connect({})) {
    fill_with_noise(plan, executor);
  }

  std::unique_ptr<distributed::World> world = distributed::solo_world();
  parallel::Plan plan;
  parallel::Executor executor;
};

struct RankSpeed {
  std::string name;
  int64_t memory = 0;
  double passes_per_second = 0;

  auto fields() { return std::tie(name, memory, passes_per_second); }
};

// All ranks run for the same time, so that those that share a core do so throughout.
std::vector<RankSpeed> time_ranks(const train::Device& device, distributed::World& world) {
  const double least_seconds = device.kind == train::DeviceKind::Emulated ? 0.1 : 3;
  const bool on_gpu = device.gpu != nullptr;
  const device::DeviceInfo info = device.backend->info();
  RankSpeed own{info.name, on_gpu ? usable_memory(info) : parallel::kUnlimited};
  std::optional<ProbeRun> run;
  const auto pass = [&] {
    run->executor.train(1);
    device.backend->stream().finish();
  };
  together(world, [&] {
    const std::vector<Probe> probes = probes_for(device.kind);
    run.emplace(probes[device.kind == train::DeviceKind::Cuda ? 1 : 0], device.kind, *device.backend,
                on_gpu ? "bf16" : "fp32");
    pass();
  });
  together(world, [&] {
    const Clock::time_point start = Clock::now();
    int passes = 0;
    for (; seconds_since(start) < least_seconds; ++passes) pass();
    own.passes_per_second = passes / seconds_since(start);
  });
  return all_gather(world, own);
}

// Each op's median time over the steps, with the work that the planner would count for it. Both are scaled to a step of
// one second, so that a small probe has as much say in the fit as a large one.
void add_timings(const parallel::Machine& machine, const OpSeconds& op_seconds, Timings& timings) {
  double step = 0;
  for (const auto& [op, seconds] : op_seconds) step += median_of(seconds);
  for (const auto& [op, seconds] : op_seconds) {
    parallel::Recorder recorder(machine);
    op->compute()->run({recorder}, transformed(op->operands, &parallel::Operand::shape));
    for (int kind = 0; kind < parallel::kOpKinds; ++kind) {
      const auto [calls, flops, bytes] = recorder.work().at(kind);
      if (calls > 0)
        timings.at(kind).push_back({{calls / step, flops / step, bytes / step}, median_of(seconds) / step});
    }
  }
}

Timings time_probe(const MachineSurvey& survey, device::Backend& backend, const char* precision) {
  Timings timings;
  for (const Probe& probe : probes_for(survey.device)) {
    ProbeRun run(probe, survey.device, backend, precision);
    parallel::Executor& executor = run.executor;
    const parallel::RankPlan& own = executor.rank_plan();
    OpSeconds op_seconds;
    for (int step = 0; step <= probe.steps; ++step) {
      parallel::Tracer tracer(backend, true);
      executor.trace(&tracer);
      executor.train(1.0F / static_cast<float>(probe.tokens * probe.sequences));
      executor.update(1e-5, step + 1, {});
      executor.trace(nullptr);
      for (const auto& [activity, start, seconds, thread_seconds] : tracer.finish()) {
        const parallel::Program& program = activity.event == parallel::Action::kUpdate ? own.update : own.train;
        if (step > 0) op_seconds[&program.ops[activity.op]].push_back(seconds);
      }
    }
    add_timings(survey.machine, op_seconds, timings);
  }
  return timings;
}

parallel::Speed fit_speed(parallel::Speed speed, const Timings& timings) {
  for (int kind = 0; kind < parallel::kOpKinds; ++kind)
    speed.seconds.at(kind) = parallel::fit_seconds(timings.at(kind));
  return speed;
}

// Neighbours share the caches, the memory's bandwidth and the power.
parallel::Speed cpu_speed(const MachineSurvey& survey, device::DType dtype, int threads, int ranks) {
  std::vector<std::future<Timings>> workers;
  workers.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    workers.push_back(std::async(std::launch::async, [&] {
      device::cpu::use_threads(threads);
      return time_probe(survey, *device::cpu::make_backend(), device::precision_name(dtype));
    }));
  }
  Timings all;
  for (std::future<Timings>& worker : workers) {
    const Timings own = worker.get();
    for (size_t kind = 0; kind < all.size(); ++kind)
      all.at(kind).insert(all.at(kind).end(), own.at(kind).begin(), own.at(kind).end());
  }
  return fit_speed({.dtype = dtype, .threads = threads, .neighbours = ranks - 1}, all);
}

}  // namespace

// The machine's speeds are those of the first GPU, or of the mean CPU rank on the first node.
void survey_kinds(const train::Device& device, distributed::World& world, MachineSurvey& survey) {
  constexpr double kNoise = 0.15;
  const std::vector<RankSpeed> ranks = time_ranks(device, world);
  const auto first_like = [&](const RankSpeed& rank) {
    return std::ranges::find_if(ranks,
                                [&](const RankSpeed& other) {
                                  return other.name == rank.name &&
                                         std::abs(std::log(other.passes_per_second / rank.passes_per_second)) < kNoise;
                                }) -
           ranks.begin();
  };
  const std::vector<int64_t> likes = transformed(ranks, first_like);
  if (std::ranges::max(likes) == 0) return;
  const auto mean_where = [&](const auto& counts) {
    double sum = 0;
    int count = 0;
    for (int rank = 0; rank < world.size(); ++rank) {
      sum += counts(rank) ? ranks[rank].passes_per_second : 0;
      count += counts(rank) ? 1 : 0;
    }
    return sum / count;
  };
  const double reference = mean_where([&](int rank) {
    return device.gpu != nullptr ? likes[rank] == 0 : device.affinities[rank].host == device.affinities[0].host;
  });
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank == 0 || likes[rank] != likes[rank - 1]) {
      const double speed = mean_where([&](int other) { return likes[other] == likes[rank]; }) / reference;
      survey.kinds.push_back({.name = ranks[rank].name, .relative_speed = speed});
    }
    parallel::Machine& kind = survey.kinds.back();
    kind.memory = std::min(kind.memory, ranks[rank].memory);
    ++kind.ranks;
  }
}

void measure_speeds(MachineSurvey& survey) {
  constexpr int kMostWorkers = 8;  // Each takes 0.6 GiB.
  parallel::Machine& machine = survey.machine;
  machine.speeds.clear();
  if (machine.on_gpu) {
    const auto world = distributed::solo_world();
    const train::Device device = train::open_device(survey.device, false, *world);
    machine.speeds = {fit_speed({device::DType::BF16}, time_probe(survey, *device.backend, "bf16")),
                      fit_speed({device::DType::F32}, time_probe(survey, *device.backend, "fp32"))};
    return;
  }
  device::cpu::allow_cpus(survey.cpus);
  for (const int threads : std::set{1, 2, 4, 16, machine.cores}) {
    if (threads > machine.cores) break;
    for (const int ranks : std::set{1, std::min(kMostWorkers, machine.cores / threads)}) {
      machine.speeds.push_back(cpu_speed(survey, device::DType::F32, threads, ranks));
      if (survey.bf16) machine.speeds.push_back(cpu_speed(survey, device::DType::BF16, threads, ranks));
    }
  }
}

}  // namespace cinch::tools
