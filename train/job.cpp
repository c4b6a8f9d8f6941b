#include "train/job.h"

#include <sstream>

#include "io/checksum.h"
#include "parallel/plan/describe.h"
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

// Rank 0 alone lays out every rank's memory.
std::vector<int64_t> share_rank_bytes(const Job& job, distributed::World& world) {
  std::istringstream words(on_first_rank(world, [&] {
    std::string text;
    for (const int64_t bytes : parallel::rank_bytes(job.plan, std::ssize(job.run.optimizer.state_names()))) {
      text += fmt::format("{} ", bytes);
    }
    return text;
  }));
  std::vector<int64_t> rank_bytes(world.size());
  for (int64_t& bytes : rank_bytes) words >> bytes;
  return rank_bytes;
}

}  // namespace

Job::Job(const SettingsNode& tree, distributed::World& world) {
  const std::string newest = on_first_rank(world, [&] {
    const io::fs::path output = output_of(tree);
    directory.emplace(output);
    const std::vector<io::fs::path> checkpoints = io::list_checkpoints(output);
    return checkpoints.empty() ? std::string() : checkpoints.back().string();
  });
  together(world, [&] {
    if (!newest.empty()) checkpoint.emplace(newest);
    run = checkpoint ? resumed_settings(tree, world.size(), *checkpoint) : RunSettings::read(tree, world.size());
    data.emplace(run.data, run.model.vocab, run.loop.seed);
    plan = parallel::make_plan(run.model, run.batch, run.layout);
  });
  check_ranks_agree(*this, world);
  data_checksum = on_first_rank(world, [&] {
    std::string checksum = scan("data.train", data->train());
    if (checkpoint) check_same_data(run, checksum, *checkpoint);
    scan(run.data.valid.empty() ? "data.train" : "data.valid", data->valid());
    return checksum;
  });

  rank_bytes = share_rank_bytes(*this, world);
  const std::vector<Seat> seats = gather_seats(world);
  together(world, [&] { check_memory(seats, world.rank(), rank_bytes); });
  threads = choose_threads(seats, world.rank(), run.loop.threads);
  run.resolved.set("threads", std::to_string(threads.count));
}

}  // namespace cinch::train
