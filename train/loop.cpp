#include "train/loop.h"

#include <chrono>
#include <cmath>

#include "core/text.h"
#include "distributed/launcher.h"
#include "parallel/view/view.h"
#include "train/job.h"
#include "train/mistakes.h"
#include "train/progress.h"
#include "train/trainer.h"

namespace cinch::train {
namespace {

using distributed::on_first_rank;
using distributed::SharedError;
using distributed::together;
using distributed::World;

int64_t last_step_of(const LoopSettings& loop) {
  return loop.stop_after > 0 ? std::min(loop.stop_after, loop.steps) : loop.steps;
}

bool is_due(int64_t step, int64_t every) { return every > 0 && step % every == 0; }

std::string skip_cause(const io::StepMetrics& metrics) {
  return fmt::format("a non-finite gradient (loss {:.4g}, norm {:.4g})", metrics.loss, metrics.grad_norm);
}

Progress::Options progress_options(const LoopSettings& loop, std::FILE* log) {
  Progress::Options options{
      .file = log, .line_every = loop.log_every, .steps = loop.steps, .last_step = last_step_of(loop)};
  if (log == stderr && loop.progress != "lines") options.bar_columns = distributed::terminal_columns();
  if (loop.progress == "bar" && !options.bar_columns) options.bar_columns = 80;
  return options;
}

class Loop {
 public:
  Loop(Job& job, World& world, Progress& progress)
      : job_(job),
        settings_(job.run.loop),
        world_(world),
        progress_(progress),
        backend_(*job.device.backend),
        trainer_(job.run, job.plan, *job.data, job.device, world),
        plan_json_(parallel::plan_json(job.plan, job.rank_bytes, settings_.device)),
        tensor_bytes_(distributed::max_over_ranks(world, backend_.allocated_bytes())) {}

  void run() {
    job_.checkpoint ? trainer_.restore(*job_.checkpoint) : trainer_.initialize();
    job_.checkpoint.reset();
    saved_step_ = step();
    open_run();
    try {
      while (step() < last_step_of(settings_)) advance();
    } catch (const SharedError& error) {
      // A bad token deep in a large file: the steps before it are good, and are kept.
      if (error.exit_status() != kExitBadInput || step() == 0) throw;
      if (step() > saved_step_) save();
      throw SharedError(
          kExitBadInput,
          fmt::format(
              "{}. Step {} is saved: correct that id in place to resume; another model.vocab needs a new `output`",
              error.what(), step()));
    }
  }

 private:
  int64_t step() const { return trainer_.position().step; }

  // The first write to the run's folder: by now all input has been accepted.
  void open_run() {
    std::vector<std::string> removed;
    together(world_, [&] {
      if (!job_.directory) return;
      removed = job_.directory->start(job_.run.resolved.yaml(), plan_json_);
      metrics_.emplace(job_.directory->metrics_path(), step());
    });
    together(world_, [&] {
      if (io::is_folder(settings_.output)) return;
      throw InputError("output: {} is not visible on this machine; choose a folder that all ranks share",
                       settings_.output.string());
    });
    introduce();
    for (const std::string& name : removed) {
      progress_.say(fmt::format("removed {}, which an earlier job left unfinished", name));
    }
    if (step() > 0) progress_.say(fmt::format("resuming after step {}", step()));
    progress_.begin(step());
  }

  void introduce() {
    const io::Sequences& train = job_.data->train();
    const double epochs =
        static_cast<double>(settings_.steps * job_.run.batch.sequences) / static_cast<double>(train.count());
    if (world_.rank() == 0) progress_.say(parallel::plan_text(job_.plan, job_.rank_bytes));
    progress_.say(fmt::format("data     {}: {}, {} held out", train.file().path().string(),
                              counted(train.tokens(), train.file().layout().is_text ? "byte token" : "token"),
                              counted(trainer_.validation_sequences(), "sequence")));
    progress_.say(fmt::format("run      {}, {}, {:.{}f} epochs; in {}", counted(settings_.steps, "step"),
                              counted(settings_.steps * job_.run.batch.tokens(), "token"), epochs, epochs < 0.1 ? 4 : 2,
                              settings_.output.string()));
    const device::DeviceInfo info = backend_.info();
    const std::string threads =
        job_.plan.execution.on_gpu ? "" : fmt::format(", {} per rank", counted(job_.threads.count, "thread"));
    progress_.say(fmt::format("device   {}{}: {}, {}{}\n", settings_.device, job_.device.reason, info.name,
                              job_.plan.execution.dtype == device::DType::BF16 ? "bf16" : "fp32", threads));
    for (const std::string& slow : info.slow_paths) progress_.say("note: " + slow);
    if (!job_.threads.advice.empty() && !job_.plan.execution.on_gpu) progress_.say("warning: " + job_.threads.advice);
    for (const std::string& warning : likely_mistakes(job_.run, train.file())) progress_.say("warning: " + warning);
    if (const Range steps{step() + 1, last_step_of(settings_) + 1};
        settings_.trace_step > 0 && !steps.contains(settings_.trace_step)) {
      progress_.say(fmt::format("warning: log.trace = {} is not among this job's steps, {} to {}", settings_.trace_step,
                                steps.begin, steps.end - 1));
    }
  }

  io::StepMetrics take_step() {
    const auto start = std::chrono::steady_clock::now();
    trainer_.compute_gradients();
    const StepResult result = trainer_.update();
    // Also waits for the slowest rank, so that the time is the job's.
    const int64_t peak_bytes = distributed::max_over_ranks(world_, backend_.peak_bytes());
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    const double tokens_per_second = static_cast<double>(job_.run.batch.tokens()) / seconds;
    return {.step = step(),
            .loss = result.loss,
            .grad_norm = result.grad_norm,
            .lr = result.rate,
            .tokens = trainer_.position().tokens,
            .step_seconds = seconds,
            .tokens_per_second = tokens_per_second,
            .flops_per_second = tokens_per_second * static_cast<double>(job_.plan.flops_per_token),
            .peak_memory_bytes = peak_bytes,
            .tensor_memory_bytes = tensor_bytes_,
            .skipped = result.skipped,
            .experts = result.experts};
  }

  // The first replica, or as many as make a few ranks, stand for all.
  io::StepMetrics take_traced_step() {
    constexpr int kFewRanks = 16;
    parallel::Tracer tracer(backend_, false);
    trainer_.trace(&tracer);
    const io::StepMetrics metrics = take_step();
    trainer_.trace(nullptr);
    const bool shown = world_.rank() < std::max(kFewRanks, job_.plan.layout.ranks_per_replica());
    const std::vector<std::string> events =
        world_.all_gather(shown ? parallel::trace_events(job_.plan, world_.rank(), tracer.finish()) : "");
    const io::fs::path file = settings_.output / "trace.json";
    together(world_, [&] {
      if (world_.rank() == 0) io::write_atomically(file, parallel::chrome_trace(job_.plan, events));
    });
    progress_.say(fmt::format("traced step {} in {}", step(), file.string()));
    return metrics;
  }

  void write_profile() {
    together(world_, [&] {
      std::vector<std::string> lines;
      for (const device::OpProfile& op : backend_.finish_profile()) {
        lines.push_back(fmt::format(R"({{"op": "{}", "calls": {}, "seconds": {}, "flops": {}, "bytes": {}}})", op.name,
                                    op.calls, op.seconds, op.flops, op.bytes));
      }
      if (world_.rank() != 0) return;
      io::write_atomically(settings_.output / "profile.json",
                           fmt::format("{{\"format\": 1, \"ops\": [\n{}\n]}}\n", join(lines, ",\n")));
    });
  }

  void record(const io::StepMetrics& metrics) {
    together(world_, [&] {
      if (metrics_) metrics_->append(metrics);
    });
    progress_.step(metrics);
  }

  void advance() {
    const bool profiles = settings_.profile && step() + 1 == last_step_of(settings_);
    if (profiles) backend_.start_profile();
    io::StepMetrics metrics = step() + 1 == settings_.trace_step ? take_traced_step() : take_step();
    if (profiles) write_profile();
    if (trainer_.validation_sequences() > 0 && (is_due(step(), settings_.valid_every) || step() == settings_.steps)) {
      try {
        metrics.valid_loss = trainer_.validate();
      } catch (const SharedError&) {
        record(metrics);
        throw;
      }
    }
    record(metrics);
    // A finite loss shows that the weights are sound, so a run may end on a step that was skipped for its gradient.
    const bool ends_broken = step() == settings_.steps && !std::isfinite(metrics.loss + metrics.valid_loss.value_or(0));
    if (ends_broken || trainer_.position().skipped_in_a_row > settings_.max_skipped) throw divergence(metrics);
    if (metrics.skipped) {
      progress_.say(
          fmt::format("warning: step {} is skipped for {}; the weights are unchanged", step(), skip_cause(metrics)));
    }
    if (step() == last_step_of(settings_) || (is_due(step(), settings_.checkpoint_every) && !metrics.skipped)) save();
  }

  SharedError divergence(const io::StepMetrics& metrics) const {
    const int64_t first = step() - trainer_.position().skipped_in_a_row + 1;
    std::string cause = metrics.skipped ? skip_cause(metrics) : "a loss that is not finite";
    if (first < step()) cause += fmt::format(", as had every step since step {}", first);
    return {kExitFailure,
            fmt::format("step {} had {}: the run has diverged, and is not saved{}. Start a new run with a lower "
                        "optimizer.lr or a longer warm-up",
                        step(), cause, saved_step_ > 0 ? fmt::format(" beyond step {}", saved_step_) : "")};
  }

  void save() {
    const io::fs::path draft = on_first_rank(world_, [&] { return job_.directory->begin_checkpoint(step()).string(); });
    std::string own_pieces;
    together(world_, [&] { own_pieces = io::to_json(trainer_.write_shard(draft)); });
    const std::vector<std::string> all_pieces = world_.all_gather(own_pieces);
    const std::string folder = on_first_rank(world_, [&] {
      io::Manifest manifest{trainer_.position(), world_.size(),      job_.run.resolved.yaml(),
                            plan_json_,          job_.data_checksum, job_.plan.tensor_shapes()};
      for (const std::string& text : all_pieces) {
        for (io::Piece& piece : io::pieces_from_json(text)) manifest.pieces.push_back(std::move(piece));
      }
      // A checkpoint must never be ahead of the metrics, or a resumed run would miss their lines.
      metrics_->sync();
      return job_.directory->commit_checkpoint(manifest).string();
    });
    saved_step_ = step();
    // While steps are skipped the weights may be beyond repair, and must not push out the checkpoints before them.
    const bool prunes = settings_.checkpoint_keep > 0 && trainer_.position().skipped_in_a_row == 0;
    const std::string removed = on_first_rank(
        world_, [&] { return prunes ? join(job_.directory->prune(settings_.checkpoint_keep), ", ") : ""; });
    progress_.say("saved " + folder + (removed.empty() ? "" : "; removed " + removed));
  }

  Job& job_;
  const LoopSettings& settings_;
  World& world_;
  Progress& progress_;
  device::Backend& backend_;
  Trainer trainer_;
  std::string plan_json_;
  int64_t tensor_bytes_;
  std::optional<io::MetricsLog> metrics_;  // On rank 0.
  int64_t saved_step_ = 0;
};

}  // namespace

void train(const SettingsNode& tree, World& world, std::FILE* log) {
  Job job(tree, world);
  const LoopSettings& settings = job.run.loop;
  Progress progress(progress_options(settings, world.rank() == 0 ? log : nullptr));
  const int64_t done = job.checkpoint ? job.checkpoint->manifest().position.step : 0;
  if (done >= last_step_of(settings)) {
    return progress.say(fmt::format("{} is already at step {} of {}; to train on, raise {}", settings.output.string(),
                                    done, settings.steps,
                                    done < settings.steps ? "or remove train.stop_after" : "train.steps"));
  }
  Loop(job, world, progress).run();
}

}  // namespace cinch::train
