#include "train/saver.h"

#include <algorithm>
#include <array>
#include <bit>

#include "core/text.h"
#include "device/cpu/machine.h"
#include "io/checkpoint/checkpoint.h"

namespace cinch::train {
namespace {

// Until one has been timed.
constexpr double kAssumedBytesPerSecond = 100e6;
constexpr double kAssumedSecondsPerDataset = 100e-6;
constexpr double kAssumedSecondsPerBox = 6e-6;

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
bool fits_everywhere(int64_t bytes, const std::vector<Affinity>& affinities, distributed::World& world) {
  const int64_t free = device::cpu::spare_memory();
  const std::vector<int64_t> all = all_gather(world, bytes);
  int64_t needed = 0;
  for (size_t rank = 0; rank < all.size(); ++rank)
    needed += affinities[rank].host == affinities[world.rank()].host ? all[rank] : 0;
  return !on_any_rank(world, needed > free / 5 * 4);
}

}  // namespace

Saver::Saver(const Job& job, const Trainer& trainer, distributed::Monitor& monitor, TrainingLog& log,
             const StopRule& stop_rule, std::function<void()> sync_metrics)
    : job_(job),
      trainer_(trainer),
      heartbeat_(monitor.heartbeat()),
      world_(monitor.world()),
      log_(log),
      stop_rule_(stop_rule),
      sync_metrics_(std::move(sync_metrics)),
      states_(trainer.owned_states()),
      saved_step_(job.start().is_branch ? 0 : job.start().position.step) {
  for (const Trainer::State& state : states_) values_ += state.values.size();
  const int64_t bytes = values_ * device::kF32Bytes;
  const int64_t tensors = job.plan().execution.on_gpu ? 0 : job.device().backend->allocated_bytes();
  can_save_async_ =
      job.run().loop.checkpoint_background && fits_everywhere(bytes + tensors, job.device().affinities, world_);
  const auto datasets = std::ranges::count_if(states_, [&](const Trainer::State& state) {
    return &state - states_.data() < io::ShardWriter::kUnpackedPieces ||
           !io::ShardWriter::is_packed(state.values.size());
  });
  std::array boxes{static_cast<double>(states_.size())};
  distributed::sum_over_ranks(world_, boxes);
  likely_write_seconds_ =
      static_cast<double>(bytes) / kAssumedBytesPerSecond + static_cast<double>(datasets) * kAssumedSecondsPerDataset;
  likely_commit_seconds_ = 0.1 + boxes[0] * kAssumedSecondsPerBox;
  const io::KeepRule rule{job.run().loop.checkpoint_keep, job.run().loop.checkpoint_keep_every};
  on_first_rank(world_, [&] { retention_.emplace(*job.folder().directory(), rule, saved_step_); });
}

bool Saver::is_busy() const {
  return (writing_.valid() && !is_ready(writing_)) || (committing_.valid() && !is_ready(committing_));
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

void Saver::begin(bool is_async) {
  const Clock::time_point start = Clock::now();
  finish();
  position_ = trainer_.position();
  heartbeat_.enter(position_.step, "saving");
  draft_ = on_first_rank(world_, [&] { return job_.folder().directory()->begin_checkpoint(position_.step).string(); });
  together(world_, [&] {
    if (!is_async) return;
    prepare();
    preparing_.wait();
    if (std::ssize(copy_) != values_)
      throw RunError("there is no memory for a copy to save from; set checkpoint.background=false");
    float* next = copy_.data();
    for (const Trainer::State& state : states_) {
      job_.device().backend->stream().download(next, state.values);
      next += state.values.size();
      heartbeat_.beat();
    }
  });
  // A deferred task runs on this thread, when its result is asked for.
  writing_ = std::async(is_async ? std::launch::async : std::launch::deferred,
                        [this, is_async] { return write_shard(is_async); });
  stall_ = is_async ? seconds_since(start) : 0;
}

std::vector<io::StoredBox> Saver::write_shard(bool from_copy) {
  const Clock::time_point start = Clock::now();
  io::ShardWriter shard(draft_, world_.rank());
  std::vector<float> streamed;
  int64_t offset = 0;
  for (const auto& [name, parameter, box, tensor] : states_) {
    if (!from_copy) {
      streamed.resize(tensor.size());
      job_.device().backend->stream().download(streamed.data(), tensor);
    }
    const std::span<const float> values = from_copy ? std::span(copy_).subspan(offset, tensor.size()) : streamed;
    offset += tensor.size();
    // Such a checkpoint could never be trained on, and would push out the last good ones.
    if (!all_finite(values)) {
      throw Divergence(kExitFailure, fmt::format("step {} is not saved: {} of {} overflowed", position_.step, name,
                                                 parameter->shape.name));
    }
    shard.write(name, parameter->shape, box, values);
    heartbeat_.beat();
  }
  std::vector<io::StoredBox> boxes = shard.finish();
  write_seconds_ = seconds_since(start);
  return boxes;
}

std::string Saver::commit(const std::vector<std::string>& shards) {
  const Clock::time_point start = Clock::now();
  io::Manifest manifest = job_.manifest_at(position_);
  for (const std::string& packed : shards) {
    std::ranges::move(distributed::unpack<std::vector<io::StoredBox>>(packed), std::back_inserter(manifest.pieces));
  }
  const double listing_seconds = seconds_since(start);
  const bool has_view = io::write_virtual_file(draft_, manifest, [&] {
    heartbeat_.beat();
    return stop_rule_.cause().has_value();
  });
  const Clock::time_point after_view = Clock::now();
  // A checkpoint must never be ahead of the metrics, or a resumed run would miss their lines.
  sync_metrics_();
  const std::string folder = job_.folder().directory()->commit_checkpoint(manifest).string();
  heartbeat_.beat();
  // While steps are skipped the weights may be beyond repair, and must not push out the checkpoints before them.
  Keys clauses = position_.skipped_in_a_row == 0 ? retention_->prune(position_.step) : Keys{};
  commit_seconds_ = listing_seconds + seconds_since(after_view);
  if (!has_view)
    clauses.push_back(fmt::format("there was no time for {}, which `cinch reshard` adds", io::kVirtualFileName));
  clauses.insert(clauses.begin(),
                 "saved " + folder + (stall_ > 0 ? fmt::format(" (training waited {})", with_seconds(stall_)) : ""));
  return join(clauses, "; ");
}

void Saver::advance(bool waits) {
  if (writing_.valid()) {
    if (!waits && on_any_rank(world_, !is_ready(writing_))) return;
    std::string own;
    distributed::together<Divergence>(world_, [&] { own = distributed::pack(writing_.get()); });
    likely_write_seconds_ = write_seconds_;
    committing_ = std::async(
        waits || world_.rank() > 0 ? std::launch::deferred : std::launch::async,
        [this, is_first = world_.rank() == 0, shards = world_.gather(own)] { return is_first ? commit(shards) : ""; });
  }
  if (!committing_.valid() || (!waits && on_any_rank(world_, !is_ready(committing_)))) return;
  together(world_, [&] { log_.say(committing_.get()); });
  likely_commit_seconds_ = 0.1 + broadcast(world_, commit_seconds_);
  saved_step_ = position_.step;
}

}  // namespace cinch::train
