#include "train/setup/job.h"

#include <algorithm>

#include "device/cpu/backend.h"
#include "io/file/checksum.h"
#include "parallel/view/view.h"
#include "train/setup/initial_weights.h"
#include "train/setup/memory.h"
#include "train/setup/run_data.h"
#include "train/setup/run_tokens.h"
#include "train/setup/tokenizer_fit.h"

namespace cinch::train {
namespace {

using distributed::on_first_rank;
using distributed::together;

int64_t tokens_with_masks(std::span<const io::TokenStream> streams) {
  int64_t count = 0;
  for (const io::TokenStream& stream : streams) {
    for (const auto& [file, tokens] : stream.pieces()) count += file->mask_path().empty() ? 0 : tokens.size();
  }
  return count;
}

// Ranks that read different files under the same name would hang, or train a mixture.
void check_ranks_agree(const Job& job, const parallel::Machine& machine, distributed::World& world) {
  const std::string seen = fmt::format(
      "{} {} {} {} {} {}", job.run.resolved.yaml(), parallel::machine_json(machine), job.data->tokens(),
      job.data->valid().count(), tokens_with_masks(job.data->sources()), tokens_with_masks(job.data->valid().parts()));
  const std::string digest = io::hexadecimal(io::checksum(std::as_bytes(std::span(seen))));
  const std::string first = world.all_gather(digest).front();
  together(world, [&] {
    if (digest == first) return;
    throw InputError(
        "the settings, the size of the data or its masks differ from rank 0's; all ranks need the same files, "
        "arguments and working directory");
  });
}

void open_data(Job& job, distributed::World& world) {
  RunSettings& run = job.run;
  const std::string eos = on_first_rank(world, [&] {
    job.tokenizer = open_tokenizer(run, job.checkpoint.has_value());
    const std::optional<int32_t> id = end_of_document(run.data, job.tokenizer.tokenizer);
    return id ? std::to_string(*id) : "";
  });
  if (!eos.empty()) run.data.eos = std::stoi(eos);
  run.data.is_unscreened = job.checkpoint && is_unscreened(job.checkpoint->manifest());
  together(world, [&] { job.data.emplace(run.data, run.model.vocab, run.loop.seed, run.loop.valid_sequences); });
}

void scan_data(Job& job, distributed::World& world) {
  job.data_checksum = on_first_rank(world, [&] { return job.data->scan(); });
  job.data_record.valid_checksum = on_first_rank(world, [&] {
    std::string checksum = job.data->scan_valid();
    const bool is_recorded = job.checkpoint && job.checkpoint->manifest().data;
    job.data_record.files = is_recorded ? job.checkpoint->manifest().data->files : job.data->trained_files();
    if (!job.checkpoint) check_tokenizer_fits(*job.data, job.run.data, job.tokenizer.tokenizer);
    return checksum;
  });
  job.data_record.is_unscreened = job.run.data.is_unscreened;
}

void resume_data(Job& job) {
  const io::Manifest& manifest = job.checkpoint->manifest();
  check_same_data(job.run, job.data_checksum, resume_order(*job.data, manifest), *job.checkpoint);
  if (manifest.data) job.data_record.first_step = manifest.data->first_step;
}

void branch_data(Job& job, distributed::World& world) {
  bool has_same_data = false;
  const std::string record = on_first_rank(world, [&] {
    Trunk trunk = trunk_of(job.run, *job.data, job.data_checksum, *job.checkpoint);
    has_same_data = trunk.has_same_data;
    for (const auto& [file, tokens] : trunk.record.files) {
      job.data_record.files[file] = std::max(job.data_record.files[file], tokens);
    }
    return io::to_json(trunk.record);
  });
  if (!distributed::on_any_rank(world, has_same_data)) job.start.sequences = 0;
  job.data_record.first_step = job.start.step;
  together(world, [&] {
    const std::vector<bool> known = job.data->carry_on(io::data_record_from_json(record), job.start.sequences);
    for (size_t i = 0; i < known.size(); ++i) {
      if (known[i]) continue;
      job.branch->notes.push_back(fmt::format("{} or its order is new, so it is read from its start",
                                              job.data->is_mixed() ? job.run.data.train[i].name() : "the data"));
    }
  });
}

void open_own(Job& job, const io::fs::path& checkpoint) {
  try {
    job.checkpoint.emplace(checkpoint);
  } catch (const io::NewerFormatError&) {
    throw;  // It is whole, and must not be passed over.
  } catch (const InputError& error) {
    throw Error(kDamaged, error.what());
  }
  // One that was copied under another name would hide those that are truly newer.
  const int64_t step = job.checkpoint->manifest().position.step;
  if (checkpoint.filename() != io::checkpoint_name(step)) {
    throw Error(kDamaged, fmt::format("{} holds step {}, not that of its name", checkpoint.string(), step));
  }
}

// Rank 0 names the checkpoint, since the other run may still be saving newer ones.
void open_branch(Job& job, distributed::World& world) {
  const auto named = [](const auto& work) {
    try {
      return work();
    } catch (const InputError& error) {
      throw InputError("train.resume_from: {}", error.what());
    }
  };
  std::optional<io::Pin> pin;
  const std::string folder = on_first_rank(world, [&] {
    return pin.emplace(named([&] { return io::pin_checkpoint(job.run.loop.resume_from); })).folder().string();
  });
  together(world, [&] {
    named([&] { job.checkpoint.emplace(folder); });
    job.branch = branch_from(job.run, *job.checkpoint);
  });
  job.start = job.branch->position;
  branch_data(job, world);
}

// The key stays in a branch's command when that is run again, so it is only an error where it cannot have that meaning.
void refuse_going_back(const Job& job) {
  const std::optional<io::fs::path> run = io::run_of(job.run.loop.resume_from);
  std::error_code absent;
  if (!run || !io::fs::equivalent(*run, job.run.loop.output, absent) ||
      io::fs::equivalent(job.run.loop.resume_from, job.checkpoint->folder(), absent)) {
    return;
  }
  throw InputError(
      "train.resume_from = {} lies in the run itself, which carries on from its newest checkpoint; to go back, branch "
      "into a new `output`",
      job.run.loop.resume_from.string());
}

// Free memory varies from day to day, so it has a say only where the plan would not fit.
void settle_plan(Job& job, Site site, distributed::World& world) {
  const std::vector<MemoryPool> pools = gather_pools(*job.device.backend, world);
  const auto plan_fits = [&] {
    together(world, [&] { job.plan = job.run.choose(site).plan; });
    return !on_first_rank(world, [&] {
              job.rank_bytes = parallel::rank_bytes(job.plan);
              return fits(job.run, job.plan, job.rank_bytes, pools) ? "fits" : "";
            }).empty();
  };
  if (!plan_fits()) {
    site.memory = fair_share(job.run, job.plan.layout, pools);
    plan_fits();
  }
  job.run.record(job.plan, site);
  on_first_rank(world, [&] {
    check_memory(job.run, job.plan, job.rank_bytes, pools);
    return "";
  });
}

}  // namespace

Job::Job(const SettingsNode& given, const Origin& origin, distributed::Heartbeat& heartbeat, distributed::World& world)
    : heartbeat(heartbeat), directory(origin.directory), damaged(origin.damaged), affinities(gather_affinities(world)) {
  const EarlySettings early = EarlySettings::read(given);
  device = open_device(early.device, early.deterministic, affinities, world);
  const SettingsNode tree = with(given, {"device=" + device.kind});
  parallel::Machine machine;
  together(world, [&] {
    if (!origin.checkpoint.empty()) open_own(*this, origin.checkpoint);
    run = checkpoint ? resumed_settings(tree, world.size(), *checkpoint) : RunSettings::read(tree, world.size());
    check_within_window(run.resolved, "data.sequence", run.data.sequence);
    machine = run.machine.describe(run.execution.on_gpu, {});
  });
  open_data(*this, world);
  check_ranks_agree(*this, machine, world);
  scan_data(*this, world);

  together(world, [&] {
    if (checkpoint) resume_data(*this);
    if (checkpoint && !run.loop.resume_from.empty()) refuse_going_back(*this);
    if (!checkpoint && run.loop.resume_from.empty()) data->carry_on({}, 0);
  });
  if (checkpoint) start = checkpoint->manifest().position;
  if (!checkpoint && !run.loop.resume_from.empty()) open_branch(*this, world);
  together(world, [&] {
    if (world.rank() != 0) return;
    settle_initial_weights(run, checkpoint ? &*checkpoint : nullptr);
    hf_files = find_hf_files(checkpoint ? checkpoint->folder() : "", run.model.init_from);
    record_tokens(run, tokenizer.tokenizer, *data, checkpoint ? &*checkpoint : nullptr, checkpoint && !branch);
  });

  settle_plan(*this, survey_site(device, affinities, world), world);
  threads = choose_threads(affinities, world.rank(), run.loop.threads);
  device::cpu::use_threads(threads.count);
  run.resolved.set("threads", std::to_string(threads.count));
  if (world.rank() == 0) plan_json = parallel::plan_json(plan, rank_bytes, run.loop.device);
}

io::DataRecord Job::data_record_at(const io::Position& position) const {
  io::DataRecord record = data_record;
  record.streams = data->progress_at(position.sequences);
  return record;
}

}  // namespace cinch::train
