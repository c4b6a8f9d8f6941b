#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <deque>
#include <set>
#include <thread>

#include <boost/algorithm/string.hpp>
#include <cstdlib>
#include "core/clock.h"
#include "core/error.h"
#include "core/text.h"
#include "core/transformed.h"
#include "distributed/gpu_module.h"
#include "io/file/files.h"
#include "launch/job.h"
#include "launch/mpi_family.h"
#include "tools/sweep/command.h"
#include "tools/sweep/results.h"

namespace cinch::tools {
namespace {

namespace fs = std::filesystem;

constexpr const char* kGpusVariable = "CUDA_VISIBLE_DEVICES";
constexpr int kCannotStart = 127;
// A launcher loses a signal that comes before its ranks are up, so it is repeated.
constexpr std::chrono::seconds kRepeatSignal(5);

std::atomic<bool> stopping = false;
std::atomic<int> interrupts = 0;

void on_signal(int number) {
  stopping = true;
  if (number == SIGINT) ++interrupts;
}

void catch_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGUSR1}) std::signal(number, on_signal);
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, on_signal) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
}

// The parts of an environment variable, of which an unset or empty one has none.
Keys list_in(const char* variable, const char* separator) {
  const char* value = std::getenv(variable);
  Keys parts;
  if (value != nullptr && *value != '\0') boost::split(parts, std::string_view(value), boost::is_any_of(separator));
  return parts;
}

// The words before a run's settings file.
Keys train_command_words(const SweepRequest& request) {
  Keys words;
  if (request.ranks > 1) {
    words = launch::mpirun_words(request.job);
    const Keys folders = words[0].find('/') == std::string::npos ? list_in("PATH", ":") : Keys{""};
    const auto folder = std::ranges::find_if(folders, [&](const fs::path& one) {
      return access((one / words[0]).c_str(), X_OK) == 0 && !io::is_folder(one / words[0]);
    });
    if (folder == folders.end())
      throw InputError("--mpirun: there is no program {}; --ranks needs one", printable(words[0]));
    words[0] = fs::path(*folder) / words[0];
    const launch::MpiFamily family = launch::mpi_family();
    // Intel's mpirun is a shell script, which SIGUSR1 would kill.
    if (family == launch::MpiFamily::Intel && fs::path(words[0]).filename() == "mpirun")
      words[0] = fs::path(words[0]).replace_filename("mpiexec");
    // By default, the launchers of several runs would all bind to the first cores, and Cray's would copy the binary.
    const Keys options =
        family == launch::MpiFamily::Cray ? Keys{"--cpu-bind", "none", "--no-transfer"} : Keys{"--bind-to", "none"};
    if (request.job.mpirun == "mpirun") words.insert(words.end(), options.begin(), options.end());
    words.insert(words.end(), {"-n", std::to_string(request.ranks)});
  }
  words.insert(words.end(), {fs::read_symlink("/proc/self/exe"), "train"});
  return words;
}

// In a process group of its own, which Ctrl-C does not reach. It saves and stops if this process is killed.
pid_t spawn(Keys words, const std::string& gpus, const fs::path& log) {
  // Here, since the child may not allocate. This process has no more use for the variable.
  if (!gpus.empty()) setenv(kGpusVariable, gpus.c_str(), 1);
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child < 0) throw RunError("cannot start a run: {}", std::strerror(errno));
  if (child > 0) return child;
  setpgid(0, 0);
  std::signal(SIGUSR1, SIG_DFL);
  prctl(PR_SET_PDEATHSIG, SIGUSR1);
  const int input = open("/dev/null", O_RDONLY | O_CLOEXEC);
  const int output = open(log.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
  if (getppid() == parent && dup2(input, STDIN_FILENO) >= 0 && dup2(output, STDOUT_FILENO) >= 0 &&
      dup2(output, STDERR_FILENO) >= 0) {
    execv(argv[0], argv.data());
  }
  _exit(kCannotStart);
}

class Runner {
 public:
  Runner(const SweepRequest& request, const Keys& gpus, Sweep& sweep)
      : request_(request), sweep_(sweep), command_(train_command_words(request)) {
    slots_ = transformed(gpus, [](const std::string& own) { return Slot{own}; });
    for (Configuration& configuration : sweep.configurations) std::ranges::for_each(configuration.runs, expect_again);
    enqueue();
  }

  int run() {
    catch_signals();
    const SweepResults results = results_of(sweep_);
    std::fprintf(stderr, "%s in %s, %s to train\n", counted(results.runs, "run").c_str(), sweep_.folder.c_str(),
                 std::to_string(results.runs_left).c_str());
    while (true) {
      for (Slot& slot : slots_) {
        if (slot.pid != 0) collect(slot);
        if (slot.pid == 0 && !stopping && !queue_.empty()) start(slot);
      }
      const bool is_idle = std::ranges::all_of(slots_, [](const Slot& slot) { return slot.pid == 0; });
      if (is_idle && (stopping || queue_.empty())) break;
      if (stopping) pass_signal_on();
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
    if (results_of(sweep_).runs_left == 0) return 0;
    const bool has_failed = failed_ > 0 && !stopping;
    std::fprintf(stderr, "%s; run the same command again to carry on\n",
                 has_failed ? (counted(failed_, "run") + " failed").c_str() : "the sweep is unfinished");
    return has_failed ? kExitFailure : kExitUnfinished;
  }

 private:
  struct Attempt {
    SweepRun* run = nullptr;
    int restarts = 0;
  };
  // For one of the runs that go at once.
  struct Slot {
    std::string gpus;
    pid_t pid = 0;
    Attempt attempt;
  };

  void enqueue() {
    const std::vector<Standing> standings = standings_of(sweep_);
    for (size_t i = 0; i < standings.size(); ++i) {
      for (const size_t index : standings[i].wanted) {
        SweepRun& run = sweep_.configurations[i].runs[index];
        if (standings[i].may_train(run) && queued_.emplace(&run, run.goal()).second) queue_.push_back({&run});
      }
    }
  }

  void start(Slot& slot) {
    slot.attempt = queue_.front();
    queue_.pop_front();
    const fs::path folder = sweep_.folder_of(*slot.attempt.run);
    prepare_run(sweep_, *slot.attempt.run);
    Keys words = command_;
    words.push_back(folder / kRunSettingsName);
    slot.pid = spawn(std::move(words), slot.gpus, folder / kRunLogName);
    std::fprintf(stderr, "%s: %s\n", slot.attempt.run->name.c_str(),
                 slot.attempt.restarts > 0 ? "starting again" : "starting");
  }

  void collect(Slot& slot) {
    int code = 0;
    if (waitpid(slot.pid, &code, WNOHANG) != slot.pid) return;
    slot.pid = 0;
    // The signal may have come before the run could catch it.
    const int status = stopping ? kExitUnfinished : WIFEXITED(code) ? WEXITSTATUS(code) : 128 + WTERMSIG(code);
    SweepRun& run = *slot.attempt.run;
    const int64_t goal = run.goal();
    run.outcome = record_outcome(sweep_, run, goal, status);
    const std::string text = outcome_text(sweep_, run, goal);
    if (run.outcome.state == RunState::Failed) {
      if (status != 0 && status != kExitBadInput && slot.attempt.restarts++ < request_.job.restarts) {
        expect_again(run);
        queue_.push_back(slot.attempt);
      } else {
        ++failed_;
      }
    }
    write_results(sweep_);
    std::fprintf(stderr, "%s (%s left)\n", text.c_str(), with_commas(results_of(sweep_).runs_left).c_str());
    enqueue();
  }

  // As SIGUSR1, which launchers pass on. After a SIGTERM of their own they kill.
  void pass_signal_on() {
    const bool kills = interrupts > 1 && !has_killed_;
    if (!kills && signalled_ && Clock::now() - *signalled_ < kRepeatSignal) return;
    if (!signalled_) std::fprintf(stderr, "stopping once the runs have saved; a second Ctrl-C does not wait\n");
    signalled_ = Clock::now();
    has_killed_ = has_killed_ || kills;
    for (const Slot& slot : slots_) {
      if (slot.pid != 0) kill(slot.pid, !kills ? SIGUSR1 : request_.ranks > 1 ? SIGTERM : SIGKILL);
    }
  }

  const SweepRequest& request_;
  Sweep& sweep_;
  Keys command_;
  std::vector<Slot> slots_;
  std::deque<Attempt> queue_;
  std::set<std::pair<const SweepRun*, int64_t>> queued_;  // Ever, with their goals.
  int64_t failed_ = 0;
  std::optional<Clock::time_point> signalled_;
  bool has_killed_ = false;
};

}  // namespace

std::vector<std::string> assign_gpus(const SweepRequest& request, bool on_gpus) {
  train_command_words(request);
  Keys slots(std::max(1, request.jobs));
  if (!on_gpus) return slots;
  if (const auto reason = distributed::why_no_gpu()) {
    throw InputError("device = cuda, but {}; set device=cpu, or use --dry-run or --scheduler slurm", *reason);
  }
  // One run may span several hosts.
  if (slots.size() == 1 || list_in("CINCH_SHARE_GPU", ",") == Keys{"1"}) return slots;
  const int count = distributed::load_gpu_module("cuda").count_devices();
  if (count < int64_t{request.jobs} * request.ranks) {
    throw InputError("--jobs {} of {} each need more than this machine's {}; run fewer at once", request.jobs,
                     counted(request.ranks, "rank"), counted(count, "GPU"));
  }
  const Keys visible = list_in(kGpusVariable, ",");
  for (int gpu = 0; gpu < request.jobs * request.ranks; ++gpu) {
    std::string& slot = slots[gpu / request.ranks];
    slot += (slot.empty() ? "" : ",") + (gpu < std::ssize(visible) ? visible[gpu] : std::to_string(gpu));
  }
  return slots;
}

int run_here(const SweepRequest& request, const Keys& gpus, Sweep& sweep) { return Runner(request, gpus, sweep).run(); }

}  // namespace cinch::tools
