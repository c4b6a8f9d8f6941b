#include "train/job.h"

#include "device/cpu/backend.h"
#include "io/checksum.h"
#include "train/memory.h"
#include "train/resume.h"

namespace cinch::train {
namespace {

using distributed::on_first_rank;
using distributed::together;

// Ranks that read different files under the same name would hang, or train a mixture.
void check_ranks_agree(const Job& job, distributed::World& world) {
  const std::string seen =
      fmt::format("{} {} {}", job.run.resolved.yaml(), job.data->train().tokens(), job.data->valid().tokens());
  const std::string digest = io::hexadecimal(io::checksum(std::as_bytes(std::span(seen))));
  const std::string first = world.all_gather(digest).front();
  together(world, [&] {
    if (digest == first) return;
    throw InputError(
        "the settings or the size of the data differ from rank 0's; all ranks need the same files, arguments "
        "and working directory");
  });
}

std::string scan(const char* key, const io::Sequences& sequences) {
  try {
    return sequences.scan();
  } catch (const InputError& error) {
    throw InputError("{}: {}", key, error.what());
  }
}

}  // namespace

Job::Job(const SettingsNode& given, distributed::World& world) {
  EarlySettings early;
  together(world, [&] { early = EarlySettings::read(given); });
  const std::string newest = on_first_rank(world, [&] {
    directory.emplace(early.output);
    const std::vector<io::fs::path> checkpoints = io::list_checkpoints(early.output);
    return checkpoints.empty() ? std::string() : checkpoints.back().string();
  });
  const std::vector<Seat> seats = gather_seats(world);
  device = open_device(early.device, early.deterministic, seats, world);
  const SettingsNode tree = with(given, {"device=" + device.kind});
  together(world, [&] {
    if (!newest.empty()) checkpoint.emplace(newest);
    run = checkpoint ? resumed_settings(tree, world.size(), *checkpoint) : RunSettings::read(tree, world.size());
    data.emplace(run.data, run.model.vocab, run.loop.seed);
    plan = run.plan();
  });
  check_ranks_agree(*this, world);
  data_checksum = on_first_rank(world, [&] {
    std::string checksum = scan("data.train", data->train());
    if (checkpoint) check_same_data(run, checksum, *checkpoint);
    scan(run.data.valid.empty() ? "data.train" : "data.valid", data->valid());
    return checksum;
  });

  const std::vector<MemoryPool> pools = gather_pools(*device.backend, world);
  together(world, [&] {
    if (world.rank() != 0) return;
    rank_bytes = run.rank_bytes(plan);
    check_memory(run, rank_bytes, pools);
  });
  threads = choose_threads(seats, world.rank(), run.loop.threads);
  device::cpu::use_threads(threads.count);
  run.resolved.set("threads", std::to_string(threads.count));
}

}  // namespace cinch::train
