#include "train/train.h"

#include <cmath>
#include <exception>

#include "device/cpu/machine.h"
#include "io/checkpoint/checkpoint.h"
#include "io/run/divergence.h"
#include "parallel/plan/mfu.h"
#include "train/log/startup.h"
#include "train/log/timing_report.h"
#include "train/saver.h"
#include "train/stop.h"

namespace cinch::train {
namespace {

using distributed::SharedError;

// In steps.
constexpr int64_t kStragglerCheckEvery = 20;

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

std::string skip_cause(const io::StepMetrics& metrics) {
  return fmt::format("a non-finite gradient (loss {:.4g}, norm {:.4g})", metrics.loss, metrics.grad_norm);
}

// A run is done only if its last checkpoint loads.
void verify_checkpoint(Job& job, distributed::Monitor& monitor) {
  distributed::World& world = monitor.world();
  distributed::together<DamagedCheckpoint>(world, [&] {
    const std::vector<io::StoredBox>& pieces = job.checkpoint()->manifest().pieces;
    const Range own = shard(std::ssize(pieces), world.size(), world.rank());
    const io::fs::path& folder = job.checkpoint()->folder();
    const auto refuse = [&](const std::string& cause) {
      throw DamagedCheckpoint(kExitBadInput, fmt::format("cannot load the checkpoint {}: {}", folder.string(), cause));
    };
    io::verify_pieces(folder, std::span(pieces).subspan(own.begin, own.size()), refuse,
                      [&](const io::StoredBox& /*piece*/) { monitor.heartbeat().beat(); });
  });
}

bool lacks_last_validation(const Job& job, distributed::World& world) {
  if (job.start().is_branch || job.start().position.step != job.run().loop.last_step() ||
      (job.data().dataset().valid().count() == 0 && job.tasks().empty()))
    return false;
  return on_first_rank(world, [&] {
    return io::is_validation_cut(job.folder().directory()->metrics_path(), job.start().position.step);
  });
}

// The record is for sweeps, and a failure to write it must not hide the cause.
SharedError recorded_divergence(const Job& job, const std::string& cause, TrainingLog& log) {
  try {
    if (job.folder().directory() != nullptr) io::record_divergence(job.run().loop.output, cause);
  } catch (const Error& error) {
    log.say(fmt::format("warning: {}", error.what()));
  }
  return {kExitFailure, fmt::format("{}. Start a new run with a lower optimizer.lr or a longer warm-up{}", cause,
                                    job.run().optimizer.clip > 0 ? "" : ", or with optimizer.clip")};
}

class Loop {
 public:
  Loop(Job& job, distributed::Monitor& monitor, Clock::time_point start, TrainingLog& log)
      : job_(job),
        settings_(job.run().loop),
        monitor_(monitor),
        world_(monitor.world()),
        log_(log),
        backend_(*job.device().backend),
        stop_rule_(monitor, settings_.grace_seconds, start, settings_.budget_seconds),
        trainer_(job.run(), job.plan(), job.data().dataset(), job.device(), world_, job.take_communicator()),
        tensor_bytes_(distributed::max_over_ranks(world_, backend_.allocated_bytes() - scratch_bytes_)),
        saver_(job, trainer_, monitor, log, stop_rule_, [this] { metrics_->sync(); }) {
    trainer_.watch(monitor.heartbeat(), [this] { return stop_rule_.must_abandon(); });
  }

  int run() {
    if (job_.checkpoint() != nullptr) {
      trainer_.restore(*job_.checkpoint(), job_.start().position, job_.start().keeps_optimizer);
    } else {
      trainer_.initialize();
    }
    job_.close_checkpoint();
    timing_report_.check_files();
    open_run();
    // The other run may move on, or go away.
    if (job_.start().is_branch) saver_.save_now();
    if (step() == settings_.last_step()) return validate_again();
    log_.begin(step());
    std::optional<StopCause> cause;
    try {
      while (step() < settings_.last_step() && !(cause = cause_to_stop())) advance();
    } catch (const SharedError& error) {
      saver_.finish();
      if (!has_data_failed_ || step() == 0) throw;
      check_records();
      // A bad id deep in a large file, or a file system that has failed: the steps before are good, and are kept.
      saver_.save_now();
      throw SharedError(error.exit_status(),
                        fmt::format("{}. Step {} is saved: {}", error.what(), step(),
                                    error.exit_status() == kExitBadInput
                                        ? "repair the data in place to resume; another model.vocab needs a new `output`"
                                        : "run the same command again to resume"));
    }
    return end(is_validation_cut_ && !cause ? cause_to_stop() : cause);
  }

 private:
  int64_t step() const { return trainer_.position().step; }

  // The first write to the run's folder: by now all input has been accepted.
  void open_run() {
    on_first_rank(world_, [&] {
      std::vector<std::string> lines = startup_log(job_);
      for (const std::string& line : job_.start_folder()) lines.push_back(line);
      metrics_.emplace(job_.folder().directory()->metrics_path(), job_.start().is_branch ? 0 : step());
      for (const std::string& line : lines) log_.say(line);
    });
    together(world_, [&] {
      if (io::is_folder(settings_.output)) return;
      throw InputError("output: {} is not visible on this machine; choose a folder that all ranks share",
                       settings_.output.string());
    });
    if (!monitor_.warning().empty()) log_.say("warning: " + monitor_.warning());
    if (settings_.checkpoint_background && !saver_.can_save_async()) {
      log_.say("note: a copy of the state would not fit in the host's memory, so training waits for each save");
    }
    for (const std::string& note : job_.start().notes) log_.say(note);
  }

  // The hosts talk only when the step's votes give cause, or when they have waited for one another anyway.
  std::optional<StopCause> cause_to_stop() {
    stop_rule_.expect(step_seconds_, saver_.likely_seconds());
    if (!may_stop_) return std::nullopt;
    const std::optional<StopCause> own = stop_rule_.cause();
    return first_over_ranks(world_, !own && trainer_.executor().has_abandoned() ? std::optional(StopCause{}) : own);
  }

  int end(const std::optional<StopCause>& cause) {
    check_records();
    if (cause) log_.say(fmt::format("stopping for {}", cause->text));
    saver_.save_now();
    const bool is_at_end = step() == settings_.last_step();
    if (is_at_end && !is_validation_cut_) return 0;
    // A script would start such a job again for ever.
    if (cause && cause->is_budget && step() == job_.start().position.step) {
      throw SharedError(kExitBadInput, fmt::format("{} leaves no time for {}; raise it", cause->text,
                                                   is_at_end ? "the last validation" : "a step and a save"));
    }
    log_.say(fmt::format("stopped {} step {} of {}; run the same command again to resume",
                         is_at_end ? "while validating" : "after", step(), settings_.steps));
    return kExitUnfinished;
  }

  // All that is left of a run whose last validation was cut short.
  int validate_again() {
    io::StepMetrics metrics{.step = step()};
    validate(true, metrics);
    if (is_validation_cut_) return end(cause_to_stop());
    const std::optional<double> loss = metrics.valid_loss;
    if (!std::isfinite(loss.value_or(0))) {
      throw Divergence(kExitFailure,
                       fmt::format("step {} had a loss that is not finite: the run has diverged", step()));
    }
    on_first_rank(world_, [&] {
      job_.folder().directory()->check_lock();
      io::complete_validation(job_.folder().directory()->metrics_path(), metrics);
      metrics_.emplace(job_.folder().directory()->metrics_path(), step());
    });
    log_.validation(metrics);
    return 0;
  }

  // Only the data can be at fault in what the trainer does now.
  template <typename Work>
  auto reading_tokens(const Work& work) {
    try {
      return work();
    } catch (const SharedError&) {
      has_data_failed_ = true;
      throw;
    }
  }

  parallel::Votes own_votes(double step_seconds) const {
    const auto flag = [](bool holds) { return holds ? 1.0F : 0.0F; };
    const double every = settings_.checkpoint_seconds;
    return {.has_failed = flag(record_error_ != nullptr),
            .wants_to_stop = flag(stop_rule_.may_stop(step_seconds)),
            .wants_to_save = flag(every > 0 && seconds_since(last_save_) >= every),
            .is_saving = flag(saver_.is_busy()),
            .has_grown = flag(backend_.peak_bytes() > peak_bytes_)};
  }

  // Nothing if it was abandoned.
  std::optional<io::StepMetrics> take_step() {
    const Clock::time_point start = Clock::now();
    const int64_t tokens = trainer_.next_batch().size() * job_.run().batch.sequence;
    monitor_.heartbeat().enter(step() + 1, "training");
    reading_tokens([&] { trainer_.compute_gradients(); });
    monitor_.heartbeat().enter(step() + 1, "the update");
    votes_ = own_votes(std::max(step_seconds_, seconds_since(start)));
    const std::optional<io::StepMetrics> taken = trainer_.update(votes_);
    may_stop_ = !taken || votes_.wants_to_stop > 0;
    if (votes_.has_failed > 0) check_records();
    if (!taken) {
      log_.say(fmt::format("step {} is abandoned, as it would not end in time", step() + 1));
      return std::nullopt;
    }
    io::StepMetrics metrics = *taken;
    if (votes_.has_grown > 0) peak_bytes_ = distributed::max_over_ranks(world_, backend_.peak_bytes());
    metrics.peak_memory_bytes = peak_bytes_;
    metrics.tensor_memory_bytes = tensor_bytes_;
    metrics.step_seconds = seconds_since(start);
    if (metrics.targets == 0) return metrics;
    step_seconds_ = metrics.step_seconds;
    metrics.tokens_per_second = static_cast<double>(tokens) / step_seconds_;
    metrics.flops_per_second = metrics.tokens_per_second * static_cast<double>(job_.plan().flops_per_token);
    if (mfu_per_flop_) metrics.mfu = *mfu_per_flop_ * metrics.flops_per_second;
    return metrics;
  }

  std::optional<io::StepMetrics> take_timed_step() {
    parallel::Tracer tracer(backend_, false);
    trainer_.executor().trace(&tracer);
    std::optional<io::StepMetrics> metrics = take_step();
    trainer_.executor().trace(nullptr);
    const std::vector<parallel::Span> spans = tracer.finish();
    if (metrics && step() == settings_.trace_step) timing_report_.write_trace(step(), spans);
    if (metrics && metrics->targets > 0) timing_report_.report_slow_ranks(step(), spans);
    return metrics;
  }

  // The other ranks learn of a failure by the next step's votes, and always before anything is saved.
  void record(const io::StepMetrics& metrics) {
    if (world_.rank() != 0) return;
    try {
      job_.folder().directory()->check_lock();
      metrics_->append(metrics);
      log_.step(metrics);
    } catch (const std::exception&) {
      record_error_ = std::current_exception();
    }
  }

  void check_records() {
    together(world_, [&] {
      if (record_error_ != nullptr) std::rethrow_exception(record_error_);
    });
  }

  std::optional<double> validation_loss() {
    monitor_.heartbeat().enter(step(), "validation");
    may_stop_ = true;
    const double loss = reading_tokens([&] { return trainer_.validate(); });
    is_validation_cut_ = trainer_.is_abandoned();
    if (is_validation_cut_) return std::nullopt;
    if (trainer_.validated_targets() > 0) return loss;
    log_.say("warning: there is no validation loss, as every held-out target is masked");
    return std::nullopt;
  }

  // On the held-out data and on the tasks, each if it is due or the step `is_last`.
  void validate(bool is_last, io::StepMetrics& metrics) {
    if (job_.data().dataset().valid().count() > 0 && (is_last || is_due(step(), settings_.valid_every))) {
      metrics.valid_loss = validation_loss();
      metrics.set_losses = trainer_.set_losses();
    }
    const int64_t tasks_every = job_.run().tasks.every.value_or(settings_.valid_every);
    if (!job_.tasks().empty() && !is_validation_cut_ && (is_last || is_due(step(), tasks_every))) {
      monitor_.heartbeat().enter(step(), "scoring tasks");
      may_stop_ = true;
      metrics.tasks = job_.tasks().score(trainer_.executor(), world_);
      is_validation_cut_ = trainer_.is_abandoned();
      if (is_validation_cut_) metrics.tasks.clear();
    }
    metrics.valid_cut = is_validation_cut_;
  }

  bool saves_at(int64_t at) const {
    return is_due(at, settings_.checkpoint_every) || is_due(at, settings_.checkpoint_keep_every);
  }

  void save_if_due(bool skipped) {
    if (votes_.is_saving == 0) saver_.poll();
    if (skipped || step() == settings_.last_step() || !(votes_.wants_to_save > 0 || saves_at(step()))) return;
    check_records();
    saver_.save_async();
    may_stop_ = true;
    last_save_ = Clock::now();
  }

  void advance() {
    const int64_t next = step() + 1;
    const bool saves_soon = saves_at(next) || saves_at(next + 1) ||
                            (settings_.checkpoint_seconds > 0 &&
                             seconds_since(last_save_) + 2 * step_seconds_ > 0.9 * settings_.checkpoint_seconds);
    if (saves_soon && next + (saves_at(next) ? 0 : 1) < settings_.last_step()) saver_.prepare();
    const bool profiles = settings_.profile && next == settings_.last_step();
    if (profiles) backend_.start_profile();
    const bool timed = next == settings_.trace_step ||
                       (world_.size() > 1 && (next - job_.start().position.step) % kStragglerCheckEvery == 3);
    std::optional<io::StepMetrics> metrics = timed ? take_timed_step() : take_step();
    if (!metrics) return;
    if (profiles) timing_report_.write_profile();
    try {
      validate(step() == settings_.steps, *metrics);
    } catch (const SharedError&) {
      record(*metrics);
      throw;
    }
    monitor_.heartbeat().enter(step(), "recording");
    record(*metrics);
    // A finite loss shows that the weights are sound, so a run may end on a step that was skipped for its gradient.
    const bool ends_broken =
        step() == settings_.steps && !std::isfinite(metrics->loss + metrics->valid_loss.value_or(0));
    if (ends_broken || trainer_.position().skipped_in_a_row > settings_.max_skipped) {
      check_records();
      saver_.finish();
      throw divergence(*metrics);
    }
    if (metrics->skipped) {
      log_.say(
          fmt::format("warning: step {} is skipped for {}; the weights are unchanged", step(), skip_cause(*metrics)));
    }
    if (metrics->targets == 0) {
      log_.say(fmt::format("warning: step {} is empty, as every target is masked; the weights are unchanged", step()));
    }
    save_if_due(metrics->skipped);
  }

  Divergence divergence(const io::StepMetrics& metrics) const {
    const int64_t first = step() - trainer_.position().skipped_in_a_row + 1;
    std::string cause = metrics.skipped ? skip_cause(metrics) : "a loss that is not finite";
    if (first < step()) cause += fmt::format(", as had every step since step {}", first);
    return {kExitFailure,
            fmt::format("step {} had {}: the run has diverged, and is not saved{}", step(), cause,
                        saver_.saved_step() > 0 ? fmt::format(" beyond step {}", saver_.saved_step()) : "")};
  }

  Job& job_;
  const LoopSettings& settings_;
  distributed::Monitor& monitor_;
  distributed::World& world_;
  TrainingLog& log_;
  device::Backend& backend_;
  StopRule stop_rule_;
  int64_t scratch_bytes_ = backend_.allocated_bytes();  // What start-up has taken and returned.
  Trainer trainer_;
  int64_t tensor_bytes_;
  std::optional<io::MetricsLog> metrics_;  // On rank 0.
  Saver saver_;
  TimingReport timing_report_{job_, world_, log_};
  std::optional<double> mfu_per_flop_ = parallel::mfu(1, world_.all_gather(backend_.info().name));
  double step_seconds_ = 0;
  Clock::time_point last_save_ = Clock::now();
  parallel::Votes votes_;  // Of the last step, summed over the ranks.
  bool may_stop_ = true;
  int64_t peak_bytes_ = 0;           // Of any rank.
  std::exception_ptr record_error_;  // On rank 0.
  bool has_data_failed_ = false;
  bool is_validation_cut_ = false;
};

// Takes a job's steps, and returns its exit status. `start` is when its budget of time began.
int run_loop(Job& job, distributed::Monitor& monitor, Clock::time_point start, std::FILE* file) {
  const LoopSettings& settings = job.run().loop;
  TrainingLog log(settings, file);
  // A GPU frees nothing while an error unwinds. After these two the GPUs are idle, and the process may train again.
  std::optional<Loop> loop;
  try {
    if (job.start().position.step < settings.last_step() || lacks_last_validation(job, monitor.world())) {
      return loop.emplace(job, monitor, start, log).run();
    }
  } catch (const DamagedCheckpoint&) {
    loop.reset();
    throw;
  } catch (const Divergence& error) {
    loop.reset();
    throw recorded_divergence(job, error.what(), log);
  }
  verify_checkpoint(job, monitor);
  for (const std::string& cause : job.folder().damage()) log.say("warning: " + cause);
  log.say(
      fmt::format("{} is already at step {} of {}; to train on, raise {}", settings.output.string(),
                  job.start().position.step, settings.steps,
                  job.start().position.step < settings.steps ? "or remove train.stop_after" : settings.length.key()));
  return 0;
}

int train_from_newest(const SettingsNode& tree, const EarlySettings& early, distributed::Monitor& monitor,
                      Clock::time_point start, std::FILE* log) {
  RunFolder folder(early.output, monitor.world());
  for (;;) {
    std::optional<Job> job;
    try {
      job.emplace(tree, folder, monitor.world());
      return run_loop(*job, monitor, start, monitor.world().rank() == 0 ? log : nullptr);
    } catch (const DamagedCheckpoint& error) {
      if (folder.checkpoint().empty()) throw;  // It is another run's.
      folder.pass_over(error);
    }
  }
}

}  // namespace

int train(const SettingsNode& tree, distributed::World& world, std::FILE* log) {
  const Clock::time_point start = Clock::now();
  EarlySettings early;
  distributed::together(world, [&] { early = EarlySettings::read(tree); });
  distributed::Monitor monitor(world, {early.timeout, device::cpu::host_name()});
  try {
    const int status = train_from_newest(tree, early, monitor, start, log);
    monitor.dismiss();
    return status;
  } catch (const distributed::SharedError&) {
    monitor.dismiss();
    throw;
  }
}

}  // namespace cinch::train
