#include "train/saver.h"

#include <algorithm>
#include <array>
#include <bit>
#include <sstream>

#include "core/text.h"
#include "device/cpu/machine.h"
#include "io/checkpoint/virtual_file.h"

namespace cinch::train {
namespace {

using distributed::on_first_rank;
using distributed::together;

// Until one has been timed.
constexpr double kAssumedBytesPerSecond = 100e6;
constexpr double kAssumedSecondsPerDataset = 100e-6;
constexpr double kAssumedSecondsPerPiece = 6e-6;

double elapsed(std::chrono::steady_clock::time_point time) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - time).count();
}

template <typename Result>
bool is_ready(const std::future<Result>& future) {
  return future.wait_for(std::chrono::seconds(0)) != std::future_status::timeout;
}

// Without a branch, so that it is vectorised.
bool all_finite(std::span<const float> values) {
  constexpr uint32_t kExponent = 0x7f800000;
  uint32_t overflow = 0;
  for (const float value : values) overflow |= (std::bit_cast<uint32_t>(value) & kExponent) + 0x00800000;
  return overflow >> 31 == 0;
}

// Whether every machine has that much for each of its ranks, with a fifth to spare.
bool fits_everywhere(int64_t bytes, distributed::World& world) {
  const std::string host = device::cpu::host_name();
  const int64_t free = device::cpu::spare_memory();
  int64_t needed = 0;
  for (const std::string& text : world.all_gather(fmt::format("{} {}", bytes, host))) {
    needed += text.substr(text.find(' ') + 1) == host ? std::stoll(text) : 0;
  }
  return !distributed::on_any_rank(world, needed > free / 5 * 4);
}

}  // namespace

Saver::Saver(Job& job, Trainer& trainer, distributed::World& world, Progress& progress, const StopRule& stop_rule,
             std::function<void()> sync_metrics)
    : job_(job),
      trainer_(trainer),
      world_(world),
      progress_(progress),
      stop_rule_(stop_rule),
      sync_metrics_(std::move(sync_metrics)),
      states_(trainer.owned_states()),
      saved_step_(job.branch ? 0 : job.start.step) {
  for (const Trainer::State& state : states_) values_ += state.values.size();
  const int64_t bytes = values_ * device::kF32Bytes;
  const int64_t tensors = job.plan.execution.on_gpu ? 0 : job.device.backend->allocated_bytes();
  can_save_async_ = job.run.loop.checkpoint_background && fits_everywhere(bytes + tensors, world);
  const auto datasets = std::count_if(states_.begin(), states_.end(), [&](const Trainer::State& state) {
    return &state - states_.data() < io::ShardWriter::kUnpackedPieces ||
           !io::ShardWriter::is_packed(state.values.size());
  });
  std::array pieces{static_cast<double>(states_.size())};
  distributed::sum_over_ranks(world, pieces);
  likely_write_seconds_ =
      static_cast<double>(bytes) / kAssumedBytesPerSecond + static_cast<double>(datasets) * kAssumedSecondsPerDataset;
  likely_commit_seconds_ = 0.1 + pieces[0] * kAssumedSecondsPerPiece;
  together(world, [&] {
    const io::KeepRule rule{job.run.loop.checkpoint_keep, job.run.loop.checkpoint_keep_every};
    if (job.directory != nullptr) retention_.emplace(*job.directory, rule, saved_step_);
  });
}

void Saver::prepare() {
  if (!can_save_async_ || preparing_.valid()) return;
  preparing_ = std::async(std::launch::async, [this] { copy_.resize(values_); });
}

void Saver::save_async() {
  if (!can_save_async_) return save_now();
  begin(true);
}

void Saver::save_now() {
  finish();
  if (saved_step_ == trainer_.position().step) return;
  begin(false);
  finish();
}

void Saver::begin(bool behind) {
  const Clock::time_point start = Clock::now();
  finish();
  position_ = trainer_.position();
  job_.heartbeat.enter(position_.step, "saving");
  draft_ = on_first_rank(world_, [&] { return job_.directory->begin_checkpoint(position_.step).string(); });
  together(world_, [&] {
    if (!behind) return;
    prepare();
    preparing_.wait();
    if (std::ssize(copy_) != values_)
      throw RunError("there is no memory for a copy to save from; set checkpoint.background=false");
    float* next = copy_.data();
    for (const Trainer::State& state : states_) {
      job_.device.backend->stream().download(next, state.values);
      next += state.values.size();
      job_.heartbeat.beat();
    }
  });
  // A deferred task runs on this thread, when its result is asked for.
  writing_ =
      std::async(behind ? std::launch::async : std::launch::deferred, [this, behind] { return write_shard(behind); });
  phase_ = Phase::Writing;
  stall_ = behind ? elapsed(start) : 0;
}

std::vector<io::StoredBox> Saver::write_shard(bool from_copy) {
  const Clock::time_point start = Clock::now();
  io::ShardWriter shard(draft_, world_.rank());
  std::vector<float> streamed;
  int64_t offset = 0;
  for (const auto& [name, part, tensor] : states_) {
    if (!from_copy) {
      streamed.resize(tensor.size());
      job_.device.backend->stream().download(streamed.data(), tensor);
    }
    const std::span<const float> values = from_copy ? std::span(copy_).subspan(offset, tensor.size()) : streamed;
    offset += tensor.size();
    // Such a checkpoint could never be trained on, and would push out the last good ones.
    if (!all_finite(values)) {
      throw Error(kDiverged, fmt::format("step {} is not saved: {} of {} overflowed", position_.step, name,
                                         part->parameter->shape.name));
    }
    shard.write(name, part->parameter->shape, part->box, values);
    job_.heartbeat.beat();
  }
  std::vector<io::StoredBox> pieces = shard.finish();
  write_seconds_ = elapsed(start);
  return pieces;
}

std::string Saver::commit(const std::vector<std::string>& pieces) {
  const Clock::time_point start = Clock::now();
  io::Manifest manifest{position_,      world_.size(),      job_.run.resolved.yaml(),
                        job_.plan_json, job_.data_checksum, job_.plan.tensor_shapes()};
  manifest.data = job_.data_record_at(position_);
  for (const std::string& text : pieces) io::append_from_text(text, manifest.pieces);
  const double listing_seconds = elapsed(start);
  const bool has_view = io::write_virtual_file(draft_, manifest, [&] {
    job_.heartbeat.beat();
    return !stop_rule_.cause().empty();
  });
  const Clock::time_point after_view = Clock::now();
  // A checkpoint must never be ahead of the metrics, or a resumed run would miss their lines.
  sync_metrics_();
  const std::string folder = job_.directory->commit_checkpoint(manifest).string();
  job_.heartbeat.beat();
  // While steps are skipped the weights may be beyond repair, and must not push out the checkpoints before them.
  Keys clauses = position_.skipped_in_a_row == 0 ? retention_->prune(position_.step) : Keys{};
  commit_seconds_ = listing_seconds + elapsed(after_view);
  if (!has_view)
    clauses.push_back(fmt::format("there was no time for {}, which `cinch reshard` adds", io::kVirtualFileName));
  clauses.insert(clauses.begin(),
                 "saved " + folder + (stall_ > 0 ? fmt::format(" (training waited {})", with_seconds(stall_)) : ""));
  return join(clauses, "; ");
}

void Saver::advance(bool waits) {
  if (phase_ == Phase::Writing) {
    if (!waits && distributed::on_any_rank(world_, !is_ready(writing_))) return;
    phase_ = Phase::Idle;
    std::string own;
    together(world_, [&] { own = io::to_text(writing_.get()); });
    likely_write_seconds_ = write_seconds_;
    std::vector<std::string> pieces = world_.all_gather(own);
    if (world_.rank() == 0) {
      committing_ = std::async(waits ? std::launch::deferred : std::launch::async,
                               [this, all = std::move(pieces)] { return commit(all); });
    }
    phase_ = Phase::Committing;
  }
  if (phase_ == Phase::Committing) {
    if (!waits && distributed::on_any_rank(world_, world_.rank() == 0 && !is_ready(committing_))) return;
    phase_ = Phase::Idle;
    progress_.say(on_first_rank(world_, [&] { return committing_.get(); }));
    likely_commit_seconds_ = 0.1 + 1e-3 * static_cast<double>(distributed::max_over_ranks(
                                              world_, static_cast<int64_t>(1e3 * commit_seconds_)));
    saved_step_ = position_.step;
  }
}

}  // namespace cinch::train
