#include <algorithm>
#include <future>
#include <map>
#include <set>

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

struct Probe {
  std::string model;
  int tokens;
  int steps;
};

// Layers of many widths, with more weights than a cache holds, at two sizes of micro-batch; and then experts.
std::vector<Probe> probes_for(train::DeviceKind device) {
  if (device == train::DeviceKind::Cpu) {
    const std::string dense =
        "vocab: 8192, width: 320, layers: 9, heads: 4, widths: [608, 480, 352, 272, 192, 144, 96, 224, 544]";
    const std::string sparse =
        "vocab: 256, width: 256, layers: 3, heads: 4, widths: [448, 256, 96], moe: {experts: 12, top_k: 2, inner: 256}";
    return {{dense, 128, 12}, {dense, 512, 2}, {sparse, 128, 2}, {sparse, 768, 1}};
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

// Each op's mean time over the steps, with the work that the planner would count for it.
void add_timings(const parallel::Machine& machine, const std::map<const parallel::Op*, double>& op_seconds,
                 Timings& timings) {
  for (const auto& [op, seconds] : op_seconds) {
    parallel::Recorder recorder(machine);
    op->compute()->run({recorder}, transformed(op->operands, &parallel::Operand::shape));
    for (int kind = 0; kind < parallel::kOpKinds; ++kind) {
      if (recorder.work().at(kind).calls > 0) timings.at(kind).push_back({recorder.work().at(kind), seconds});
    }
  }
}

Timings time_probe(const MachineSurvey& survey, device::Backend& backend, const char* precision) {
  const auto world = distributed::solo_world();
  Timings timings;
  for (const auto& [model, length, steps] : probes_for(survey.device)) {
    const train::RunSettings run = train::RunSettings::read(
        train::with({}, {"model={" + model + "}", fmt::format("data.sequence={}", length), "train.batch=1",
                         "train.recompute=none", fmt::format("train.precision={}", precision),
                         "device=" + train::device_name(survey.device)}),
        1, train::Purpose::Plan);
    const parallel::Plan plan = run.choose().plan;
    parallel::Executor executor(plan, backend, *world, world->connect({}));
    fill_with_noise(plan, executor);
    const parallel::RankPlan& own = executor.rank_plan();
    std::map<const parallel::Op*, double> op_seconds;
    for (int step = 0; step <= steps; ++step) {
      parallel::Tracer tracer(backend, true);
      executor.trace(&tracer);
      executor.train(1.0F / static_cast<float>(length));
      executor.update(1e-5, step + 1, {});
      executor.trace(nullptr);
      for (const auto& [activity, start, seconds, thread_seconds] : tracer.finish()) {
        const parallel::Program& program = activity.event == parallel::Action::kUpdate ? own.update : own.train;
        op_seconds[&program.ops[activity.op]] += step > 0 ? seconds / steps : 0;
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
