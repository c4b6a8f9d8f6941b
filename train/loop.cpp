#include "train/loop.h"

#include <cmath>

#include "distributed/launcher.h"
#include "io/checkpoint/verify.h"
#include "io/run/divergence.h"
#include "train/log/startup.h"
#include "train/log/timing_report.h"
#include "train/saver.h"
#include "train/setup/run_tokens.h"
#include "train/stop.h"

namespace cinch::train {
namespace {

using Clock = std::chrono::steady_clock;
using distributed::SharedError;
using distributed::together;

// Steps between two looks at the ranks' speeds.
constexpr int64_t kPaceEvery = 20;

double seconds_since(Clock::time_point time) { return std::chrono::duration<double>(Clock::now() - time).count(); }

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

std::string skip_cause(const io::StepMetrics& metrics) {
  return fmt::format("a non-finite gradient (loss {:.4g}, norm {:.4g})", metrics.loss, metrics.grad_norm);
}

Progress::Options progress_options(const LoopSettings& loop, std::FILE* log) {
  Progress::Options options{
      .file = log, .line_every = loop.log_every, .steps = loop.steps, .last_step = loop.last_step()};
  if (log == stderr && loop.progress != "lines") options.bar_columns = distributed::terminal_columns();
  if (loop.progress == "bar" && !options.bar_columns) options.bar_columns = 80;
  return options;
}

// A run is done only if its last checkpoint loads.
void verify_checkpoint(Job& job, distributed::World& world) {
  together(world, [&] {
    const std::vector<io::StoredBox>& pieces = job.checkpoint->manifest().pieces;
    const Range own = shard(std::ssize(pieces), world.size(), world.rank());
    const io::fs::path& folder = job.checkpoint->folder();
    const auto refuse = [&](const std::string& cause) {
      throw Error(kDamaged, fmt::format("cannot load the checkpoint {}: {}", folder.string(), cause));
    };
    io::verify_pieces(folder, std::span(pieces).subspan(own.begin, own.size()), refuse,
                      [&](const io::StoredBox& /*piece*/) { job.heartbeat.beat(); });
  });
}

bool lacks_last_validation(const Job& job, distributed::World& world) {
  if (job.branch || job.start.step != job.run.loop.last_step() || job.data->valid().count() == 0) return false;
  return !distributed::on_first_rank(world, [&] {
            return io::is_validation_cut(job.directory->metrics_path(), job.start.step) ? "cut" : "";
          }).empty();
}

// The record is for sweeps, and a failure to write it must not hide the cause.
SharedError recorded_divergence(const Job& job, const std::string& cause, Progress& progress) {
  try {
    if (job.directory != nullptr) io::record_divergence(job.run.loop.output, cause);
  } catch (const Error& error) {
    progress.say(fmt::format("warning: {}", error.what()));
  }
  return {kExitFailure, fmt::format("{}. Start a new run with a lower optimizer.lr or a longer warm-up{}", cause,
                                    job.run.optimizer.clip > 0 ? "" : ", or with optimizer.clip")};
}

class Loop {
 public:
  Loop(Job& job, distributed::Monitor& monitor, Clock::time_point start, Progress& progress)
      : job_(job),
        settings_(job.run.loop),
        monitor_(monitor),
        world_(monitor.world()),
        progress_(progress),
        backend_(*job.device.backend),
        stop_rule_(monitor, settings_.grace_seconds, start, settings_.budget_seconds),
        trainer_(job.run, job.plan, *job.data, job.device, world_),
        tensor_bytes_(distributed::max_over_ranks(world_, backend_.allocated_bytes())),
        saver_(job, trainer_, world_, progress, stop_rule_, [this] { metrics_->sync(); }) {
    trainer_.watch(job.heartbeat, [this] { return stop_rule_.must_abandon(); });
  }

  int run() {
    if (job_.checkpoint) {
      trainer_.restore(*job_.checkpoint, job_.start, !job_.branch || job_.branch->keeps_optimizer,
                       job_.branch ? kExitBadInput : kDamaged);
    } else {
      trainer_.initialize();
    }
    const std::string jump = job_.checkpoint ? learning_rate_jump(job_.run, *job_.checkpoint) : "";
    job_.checkpoint.reset();
    timing_report_.check_files();
    open_run();
    if (!jump.empty()) progress_.say(jump);
    // The other run may move on, or go away.
    if (job_.branch) saver_.save_now();
    if (step() == settings_.last_step()) return validate_again();
    progress_.begin(step());
    std::string cause;
    try {
      while (step() < settings_.last_step() && (cause = cause_to_stop()).empty()) advance();
    } catch (const SharedError& error) {
      saver_.finish();
      if (!has_data_failed_ || step() == 0) throw;
      // A bad id deep in a large file, or a file system that has failed: the steps before are good, and are kept.
      saver_.save_now();
      throw SharedError(error.exit_status(),
                        fmt::format("{}. Step {} is saved: {}", error.what(), step(),
                                    error.exit_status() == kExitBadInput
                                        ? "repair the data in place to resume; another model.vocab needs a new `output`"
                                        : "run the same command again to resume"));
    }
    return end(is_validation_cut_ && cause.empty() ? cause_to_stop() : cause);
  }

 private:
  int64_t step() const { return trainer_.position().step; }

  // The first write to the run's folder: by now all input has been accepted.
  void open_run() {
    together(world_, [&] {
      if (job_.directory == nullptr) return;
      std::vector<std::string> lines = startup_log(job_);
      for (const std::string& line : job_.directory->start(job_.run.resolved.yaml(), job_.plan_json)) {
        lines.push_back(line);
      }
      for (const auto& [checkpoint, cause] : job_.damaged) {
        lines.push_back(fmt::format("warning: {}. It is passed over, and kept as {}", cause,
                                    job_.directory->set_aside(checkpoint)));
      }
      keep_tokenizer(job_.tokenizer.tokenizer, settings_.output);
      keep_hf_files(job_.hf_files, settings_.output);
      metrics_.emplace(job_.directory->metrics_path(), job_.branch ? 0 : step());
      for (const std::string& line : lines) progress_.say(line);
    });
    together(world_, [&] {
      if (io::is_folder(settings_.output)) return;
      throw InputError("output: {} is not visible on this machine; choose a folder that all ranks share",
                       settings_.output.string());
    });
    if (!monitor_.warning().empty()) progress_.say("warning: " + monitor_.warning());
    if (settings_.checkpoint_background && !saver_.can_save_async()) {
      progress_.say("note: a copy of the state would not fit in the host's memory, so training waits for each save");
    }
    for (const std::string& note : job_.branch ? job_.branch->notes : Keys{}) progress_.say(note);
    if (step() > 0 && !job_.branch) progress_.say(fmt::format("resuming after step {}", step()));
    if (!job_.branch && !settings_.resume_from.empty()) {
      progress_.say("note: train.resume_from is not read, as the run has checkpoints of its own");
    }
  }

  // The first that any rank has.
  std::string cause_to_stop() {
    stop_rule_.expect(step_seconds_, saver_.likely_seconds());
    const std::string own = stop_rule_.cause();
    for (const std::string& cause :
         world_.all_gather(own.empty() && trainer_.executor().has_abandoned() ? kBudgetCause : own)) {
      if (!cause.empty()) return cause;
    }
    return "";
  }

  int end(const std::string& cause) {
    if (!cause.empty()) progress_.say(fmt::format("stopping for {}", cause));
    saver_.save_now();
    const bool is_at_end = step() == settings_.last_step();
    if (is_at_end && !is_validation_cut_) return 0;
    // A script would start such a job again for ever.
    if (cause == kBudgetCause && step() == job_.start.step) {
      throw SharedError(kExitBadInput, fmt::format("{} leaves no time for {}; raise it", kBudgetCause,
                                                   is_at_end ? "the last validation" : "a step and a save"));
    }
    progress_.say(fmt::format("stopped {} step {} of {}; run the same command again to resume",
                              is_at_end ? "while validating" : "after", step(), settings_.steps));
    return kExitUnfinished;
  }

  // All that is left of a run whose last validation was cut short.
  int validate_again() {
    const std::optional<double> loss = validation_loss();
    if (is_validation_cut_) return end(cause_to_stop());
    if (!std::isfinite(loss.value_or(0))) {
      throw SharedError(kDiverged, fmt::format("step {} had a loss that is not finite: the run has diverged", step()));
    }
    together(world_, [&] {
      if (!metrics_) return;
      job_.directory->check_claim();
      io::complete_validation(job_.directory->metrics_path(), step(), loss, trainer_.set_losses());
      metrics_.emplace(job_.directory->metrics_path(), step());
    });
    if (loss) progress_.say(fmt::format("step {}/{}  validation loss {:.4f}", step(), settings_.steps, *loss));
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

  // Nothing if it was abandoned.
  std::optional<io::StepMetrics> take_step() {
    const Clock::time_point start = Clock::now();
    job_.heartbeat.enter(step() + 1, "training");
    reading_tokens([&] { trainer_.compute_gradients(); });
    if (trainer_.is_abandoned()) {
      backend_.stream().finish();
      progress_.say(fmt::format("step {} is abandoned, as it would not end in time", step() + 1));
      return std::nullopt;
    }
    job_.heartbeat.enter(step() + 1, "the update");
    const StepResult result = trainer_.update();
    // Also waits for the slowest rank, so that the time is the job's.
    const int64_t peak_bytes = distributed::max_over_ranks(world_, backend_.peak_bytes());
    const double seconds = seconds_since(start);
    if (result.targets > 0) step_seconds_ = seconds;
    const double tokens_per_second = result.targets > 0 ? static_cast<double>(job_.run.batch.tokens()) / seconds : 0;
    return io::StepMetrics{.step = step(),
                           .loss = result.loss,
                           .grad_norm = result.grad_norm,
                           .lr = result.rate,
                           .tokens = trainer_.position().tokens,
                           .step_seconds = seconds,
                           .tokens_per_second = tokens_per_second,
                           .flops_per_second = tokens_per_second * static_cast<double>(job_.plan.flops_per_token),
                           .peak_memory_bytes = peak_bytes,
                           .tensor_memory_bytes = tensor_bytes_,
                           .targets = result.targets,
                           .skipped = result.skipped,
                           .experts = result.experts};
  }

  std::optional<io::StepMetrics> take_timed_step() {
    parallel::Tracer tracer(backend_, false);
    trainer_.trace(&tracer);
    std::optional<io::StepMetrics> metrics = take_step();
    trainer_.trace(nullptr);
    const std::vector<parallel::Span> spans = tracer.finish();
    if (metrics && step() == settings_.trace_step) timing_report_.write_trace(step(), spans);
    if (metrics && metrics->targets > 0) timing_report_.report_slow_ranks(step(), spans);
    return metrics;
  }

  void record(const io::StepMetrics& metrics) {
    together(world_, [&] {
      if (!metrics_) return;
      job_.directory->check_claim();
      metrics_->append(metrics);
    });
    progress_.step(metrics);
  }

  std::optional<double> validation_loss() {
    job_.heartbeat.enter(step(), "validation");
    const double loss = reading_tokens([&] { return trainer_.validate(); });
    is_validation_cut_ = trainer_.is_abandoned();
    if (is_validation_cut_) return std::nullopt;
    if (trainer_.validated_targets() > 0) return loss;
    progress_.say("warning: there is no validation loss, as every held-out target is masked");
    return std::nullopt;
  }

  void validate(io::StepMetrics& metrics) {
    try {
      metrics.valid_loss = validation_loss();
      metrics.set_losses = trainer_.set_losses();
      metrics.valid_cut = is_validation_cut_;
    } catch (const SharedError&) {
      record(metrics);
      throw;
    }
  }

  bool saves_at(int64_t at) const {
    return is_due(at, settings_.checkpoint_every) || is_due(at, settings_.checkpoint_keep_every);
  }

  void save_if_due(bool skipped) {
    saver_.poll();
    const bool by_time = settings_.checkpoint_seconds > 0 &&
                         distributed::on_any_rank(world_, seconds_since(last_save_) >= settings_.checkpoint_seconds);
    if (skipped || step() == settings_.last_step() || !(by_time || saves_at(step()))) return;
    saver_.save_async();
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
    const bool timed =
        next == settings_.trace_step || (world_.size() > 1 && (next - job_.start.step) % kPaceEvery == 3);
    std::optional<io::StepMetrics> metrics = timed ? take_timed_step() : take_step();
    if (!metrics) return;
    if (profiles) timing_report_.write_profile();
    if (job_.data->valid().count() > 0 && (is_due(step(), settings_.valid_every) || step() == settings_.steps))
      validate(*metrics);
    job_.heartbeat.enter(step(), "recording");
    record(*metrics);
    // A finite loss shows that the weights are sound, so a run may end on a step that was skipped for its gradient.
    const bool ends_broken =
        step() == settings_.steps && !std::isfinite(metrics->loss + metrics->valid_loss.value_or(0));
    if (ends_broken || trainer_.position().skipped_in_a_row > settings_.max_skipped) {
      saver_.finish();
      throw divergence(*metrics);
    }
    if (metrics->skipped) {
      progress_.say(
          fmt::format("warning: step {} is skipped for {}; the weights are unchanged", step(), skip_cause(*metrics)));
    }
    if (metrics->targets == 0) {
      progress_.say(
          fmt::format("warning: step {} is empty, as every target is masked; the weights are unchanged", step()));
    }
    save_if_due(metrics->skipped);
  }

  SharedError divergence(const io::StepMetrics& metrics) const {
    const int64_t first = step() - trainer_.position().skipped_in_a_row + 1;
    std::string cause = metrics.skipped ? skip_cause(metrics) : "a loss that is not finite";
    if (first < step()) cause += fmt::format(", as had every step since step {}", first);
    return {kDiverged, fmt::format("step {} had {}: the run has diverged, and is not saved{}", step(), cause,
                                   saver_.saved_step() > 0 ? fmt::format(" beyond step {}", saver_.saved_step()) : "")};
  }

  Job& job_;
  const LoopSettings& settings_;
  distributed::Monitor& monitor_;
  distributed::World& world_;
  Progress& progress_;
  device::Backend& backend_;
  StopRule stop_rule_;
  Trainer trainer_;
  int64_t tensor_bytes_;
  std::optional<io::MetricsLog> metrics_;  // On rank 0.
  Saver saver_;
  TimingReport timing_report_{job_, world_, progress_};
  double step_seconds_ = 0;
  Clock::time_point last_save_ = Clock::now();
  bool has_data_failed_ = false;
  bool is_validation_cut_ = false;
};

}  // namespace

int run_loop(Job& job, distributed::Monitor& monitor, Clock::time_point start, std::FILE* log) {
  const LoopSettings& settings = job.run.loop;
  Progress progress(progress_options(settings, log));
  try {
    if (job.start.step < settings.last_step() || lacks_last_validation(job, monitor.world())) {
      return Loop(job, monitor, start, progress).run();
    }
  } catch (const SharedError& error) {
    if (error.exit_status() != kDiverged) throw;
    throw recorded_divergence(job, error.what(), progress);
  }
  verify_checkpoint(job, monitor.world());
  for (const auto& [checkpoint, cause] : job.damaged) progress.say("warning: " + cause);
  progress.say(fmt::format("{} is already at step {} of {}; to train on, raise {}", settings.output.string(),
                           job.start.step, settings.steps,
                           job.start.step < settings.steps ? "or remove train.stop_after" : "train.steps"));
  return 0;
}

}  // namespace cinch::train
