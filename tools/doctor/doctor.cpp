#include "tools/doctor/doctor.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>

#include "core/progress_bar.h"
#include "device/cpu/backend.h"
#include "distributed/mpi/world.h"
#include "train/self_test/self_test.h"
#include "train/trainer.h"

namespace cinch::tools {
namespace {

using distributed::Collective;
using distributed::World;

// Heads of 30 and 134 need padding, and on some GPUs the second attention path.
constexpr const char* kTinyModel = R"(
model: {vocab: 259, width: 32, layers: 3, heads: 2, widths: [60, 16, 268], mlp_ratio: 1, scaling: {init_std: 0.1}}
train: {steps: 3}
optimizer: {lr: 0.001}
)";

struct TinyRun {
  const char* name;
  std::vector<std::string> recipe;  // What it changes of that model.
  std::vector<std::string> in_training;
  std::vector<std::string> layout;
};

// Between them, the layouts use every kind of collective. The experts' widths suit CUTLASS. In training a token takes
// all of them, so that no near tie in a router can part two runs.
std::vector<TinyRun> tiny_runs(int ranks) {
  const auto pair_if = [&](const char* key, int divisor) {
    return fmt::format("parallel.{}={}", key, ranks % divisor == 0 ? 2 : 1);
  };
  return {{"dense", {}, {}, {pair_if("pipeline", 2), pair_if("tensor", 4)}},
          {"documents and experts",
           {"model.widths=[56, 16, 264]", "model.mlp_ratio=null",
            "model.moe={experts: 22, top_k: 3, inner: 20, balance: sequence}", "data.documents=true",
            fmt::format("data.eos={}", int{'.'})},
           {"model.moe.experts=3"},
           {"parallel.pipeline=1", "parallel.tensor=1", pair_if("expert", 2), pair_if("shard_weights", 2)}}};
}

train::RunSettings tiny_settings(const std::vector<std::string>& overrides, int ranks) {
  return train::RunSettings::read(train::with(parse_settings(kTinyModel, "the doctor"), overrides), ranks,
                                  train::Purpose::Plan);
}

// Some text in a file of the rank's own, which its descriptor outlives.
io::Dataset sample_data(io::DataSettings settings, int64_t vocab) {
  std::string path = io::fs::temp_directory_path() / "cinch-doctor-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) throw RunError("cannot create {}; set TMPDIR to a writable folder", path);
  const io::fs::path file = io::fs::path(path) / "text";
  settings.train = {{.paths = {file}}};
  std::string text;
  for (int line = 0; line < 400; ++line) text += fmt::format("{} squared is {}. ", line, line * line);
  io::OutputFile(file).write(text);
  io::Dataset data(settings, vocab, 0);
  data.scan();
  std::error_code ignored;
  io::fs::remove_all(path, ignored);
  return data;
}

std::vector<io::StepMetrics> train_tiny(const std::vector<std::string>& overrides, train::Device& device,
                                        World& world) {
  const train::RunSettings run = tiny_settings(overrides, world.size());
  const parallel::Plan plan = run.choose().plan;
  std::optional<io::Dataset> data;
  distributed::together(world, [&] { data = sample_data(run.data, run.model.vocab); });
  train::Trainer trainer(run, plan, *data, device, world);
  trainer.initialize();
  std::vector<io::StepMetrics> steps;
  while (trainer.position().step < run.loop.steps) {
    trainer.compute_gradients();
    steps.push_back(trainer.update());
  }
  return steps;
}

class Doctor {
 public:
  Doctor(train::DeviceKind device, World& world, std::FILE* out)
      : world_(world),
        log_(world.rank() == 0 ? out : nullptr, false),
        device_(train::open_device(device, false, world)) {
    device_.use_threads(world.rank(), 0);
  }

  void examine() {
    describe();
    if (world_.size() > 1) check_links();
    check_numerics();
    if (failures_ > 0) {
      throw distributed::SharedError(kExitFailure,
                                     counted(failures_, "check") + " failed; do not train on this set-up");
    }
    log_.say("all checks passed");
  }

 private:
  const char* verdict(bool passed) {
    failures_ += passed ? 0 : 1;
    return passed ? "ok" : "FAILED";
  }

  void describe() {
    const device::DeviceInfo info = device_.backend->info();
    log_.say(fmt::format("libraries  {}, {}, {}{}", distributed::mpi::library(), io::hdf5_library(), info.libraries,
                         device_.gpu == nullptr ? "" : ", " + device_.gpu->library()));
    log_.say(fmt::format("device     {}{}", train::device_name(device_.kind), device_.reason));
    const std::vector<std::string> devices =
        world_.all_gather(fmt::format("{}{}, {} free", info.name, info.address.empty() ? "" : " at " + info.address,
                                      as_bytes(info.free_bytes.value_or(0))));
    for (size_t rank = 0; rank < devices.size(); ++rank) {
      log_.say(fmt::format("rank {:<5} {}: {}; {} allowed", rank, device_.affinities[rank].host, devices[rank],
                           counted(std::ssize(device_.affinities[rank].cpus), "CPU")));
    }
  }

  // Each rank sends to the next, one link at a time, and then all sum. Messages are too large to hide in a buffer.
  void check_links() {
    constexpr int64_t kValues = 12 << 20;
    const int ranks = world_.size();
    distributed::Group everyone(ranks);
    std::iota(everyone.begin(), everyone.end(), 0);
    const auto communicator = device_.connect(world_, {everyone},
                                              {{Collective::Kind::Send, (world_.rank() + 1) % ranks},
                                               {Collective::Kind::Receive, (world_.rank() + ranks - 1) % ranks},
                                               {Collective::Kind::AllReduce, -1, 0}});
    const device::Memory memory = device_.backend->allocate(kValues * device::kF32Bytes, "the link test");
    const auto message = device::Tensor::packed(memory.get(), 1, kValues);
    device::Stream& stream = device_.backend->stream();
    std::vector<float> values(kValues);
    const auto pattern = [](int64_t index) { return static_cast<float>(index % 251); };

    // Rank r brings r + 1 times the pattern. The first round connects, and the second is timed.
    const auto measure = [&](const std::string& label, const std::optional<Collective>& collective, int64_t wanted) {
      std::array<double, 2> seconds_and_wrong{};
      for (int round = 0; round < 2; ++round) {
        for (int64_t i = 0; i < kValues && collective; ++i) {
          values[i] = static_cast<float>(world_.rank() + 1) * pattern(i);
        }
        if (collective) stream.upload(message, values.data());
        stream.finish();
        world_.all_gather("");
        const Clock::time_point start = Clock::now();
        if (!collective) continue;
        communicator->wait(communicator->post(*collective, message, std::nullopt));
        stream.finish();
        seconds_and_wrong[0] = seconds_since(start);
        stream.download(values.data(), message);
        for (int64_t i = 0; i < kValues; ++i) {
          seconds_and_wrong[1] += std::abs(values[i] / static_cast<float>(wanted) - pattern(i)) < 0.01F ? 0 : 1;
        }
      }
      const int64_t microseconds = distributed::max_over_ranks(world_, 1 + std::llround(seconds_and_wrong[0] * 1e6));
      distributed::sum_over_ranks(world_, seconds_and_wrong);
      log_.say(fmt::format(
          "link       {}: {}, {}", label,
          with_prefix(static_cast<double>(message.bytes()) * 1e6 / static_cast<double>(microseconds), "B/s"),
          verdict(seconds_and_wrong[1] == 0)));
    };
    for (int from = 0; from < ranks; ++from) {
      const int to = (from + 1) % ranks;
      std::optional<Collective> own;
      if (world_.rank() == from) own = {Collective::Kind::Send, to};
      if (world_.rank() == to) own = {Collective::Kind::Receive, from};
      measure(fmt::format("rank {} to {}", from, to), own, from + 1);
    }
    measure("sum over all ranks", Collective{.kind = Collective::Kind::AllReduce, .group = 0},
            int64_t{ranks} * (ranks + 1) / 2);
  }

  std::vector<std::string> on_device(std::vector<std::string> recipe, const char* precision) const {
    recipe.push_back("device=" + train::device_name(device_.kind));
    recipe.push_back(fmt::format("train.precision={}", precision));
    return recipe;
  }

  void check_ops(const TinyRun& tiny, const char* precision) {
    const train::SelfTestResult result =
        train::self_test(tiny_settings(on_device(tiny.recipe, precision), 1), device_, world_);
    log_.say(fmt::format("self-test  {}, {}: {}, {}", precision, tiny.name, result.failure.value_or(result.summary),
                         verdict(!result.failure)));
    if (result.warning) log_.say("warning    " + *result.warning);
  }

  void check_training(const TinyRun& tiny) {
    std::vector<std::string> recipe = tiny.recipe;
    recipe.insert(recipe.end(), tiny.in_training.begin(), tiny.in_training.end());
    recipe.push_back(fmt::format("train.batch={}", 2 * world_.size()));
    // On a GPU, several of cuDNN's tiles and of ours.
    recipe.push_back(fmt::format("data.sequence={}", device_.kind == train::DeviceKind::Cuda ? 300 : 20));
    train::Device cpu{.backend = device::cpu::make_backend()};
    const std::vector<io::StepMetrics> wanted = train_tiny(recipe, cpu, *distributed::solo_world());
    recipe.insert(recipe.end(), tiny.layout.begin(), tiny.layout.end());
    // The other micro-batch makes this a comparison of two computations even on one CPU.
    recipe.emplace_back("train.micro_batch=2");
    for (const auto& [precision, tolerance] : {std::pair("fp32", 1e-4), std::pair("bf16", 3e-2)}) {
      if (device_.gpu == nullptr && tolerance > 1e-4) continue;
      const std::vector<io::StepMetrics> got = train_tiny(on_device(recipe, precision), device_, world_);
      double error = 0;
      for (size_t i = 0; i < got.size(); ++i) {
        const double off =
            std::abs(got[i].loss / wanted[i].loss - 1) + std::abs(got[i].grad_norm / wanted[i].grad_norm - 1);
        error = std::isfinite(off) ? std::max(error, off) : INFINITY;
      }
      const bool passed = !on_any_rank(world_, !(error <= tolerance && got.back().loss < got.front().loss));
      log_.say(fmt::format(
          "training   {}, {}: loss and gradient norm of {} are within {:.1e} of one CPU's (limit {:.0e}), {}",
          precision, tiny.name, counted(std::ssize(got), "step"), error, tolerance, verdict(passed)));
    }
  }

  void check_numerics() {
    for (const TinyRun& tiny : tiny_runs(world_.size())) {
      for (const char* precision : {"fp32", "bf16"}) {
        if (device_.gpu != nullptr) check_ops(tiny, precision);
      }
      // A GPU that is known to be wrong could hang the ranks, or read out of bounds.
      if (failures_ == 0) check_training(tiny);
    }
    for (const std::string& slow : device_.backend->info().slow_paths) log_.say("note       " + slow);
  }

  World& world_;
  ProgressLine log_;
  train::Device device_;
  int failures_ = 0;
};

}  // namespace

void doctor(const std::string& device, World& world, std::FILE* out) {
  train::EarlySettings early;
  distributed::together(world, [&] { early = train::EarlySettings::read(train::with({}, {"device=" + device})); });
  Doctor(early.device, world, out).examine();
}

}  // namespace cinch::tools
