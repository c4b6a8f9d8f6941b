#include "distributed/monitor/monitor.h"

#include "distributed/monitor/listener.h"
// clang-format off
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
// clang-format on
#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>
#include <thread>

#include "distributed/monitor/watchdog.h"

namespace cinch::distributed {
namespace {

namespace asio = boost::asio;
using ErrorCode = boost::system::error_code;

// SIGHUP stays ignored under nohup. SIGUSR2 and SIGXCPU are schedulers' warnings of a limit.
const std::map<int, const char*>& stop_signals() {
  static const std::map<int, const char*> signals = [] {
    std::map<int, const char*> names{
        {SIGTERM, "SIGTERM"}, {SIGINT, "SIGINT"}, {SIGUSR1, "SIGUSR1"}, {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}};
    struct sigaction hangup {};
    sigaction(SIGHUP, nullptr, &hangup);
    if (hangup.sa_handler != SIG_IGN) names.emplace(SIGHUP, "SIGHUP");
    return names;
  }();
  return signals;
}

// Open MPI's mpirun turns Ctrl-C, SIGHUP and SIGTERM into a SIGTERM to every rank, and a SIGKILL one second later.
bool announces_kill(int signal) { return signal == SIGTERM && std::getenv("OMPI_COMM_WORLD_RANK") != nullptr; }

class WatchedWorld final : public World {
 public:
  WatchedWorld(World& world, Heartbeat& heartbeat) : world_(world), heartbeat_(heartbeat) {}

  int rank() const override { return world_.rank(); }
  int size() const override { return world_.size(); }
  std::vector<std::string> all_gather(const std::string& mine) override {
    return waiting([&] { return world_.all_gather(mine); });
  }
  std::string broadcast(std::string mine, int root) override {
    return waiting([&] { return world_.broadcast(std::move(mine), root); });
  }
  std::vector<std::string> gather(const std::string& mine) override {
    return waiting([&] { return world_.gather(mine); });
  }
  int64_t max(int64_t mine) override {
    return waiting([&] { return world_.max(mine); });
  }
  void beat() override { heartbeat_.beat(); }
  std::unique_ptr<Communicator> connect(const std::vector<Group>& groups) override { return world_.connect(groups); }
  [[noreturn]] void abort(int exit_status) override {
    world_.abort(exit_status);
    std::_Exit(exit_status);
  }

 private:
  template <typename Call>
  std::invoke_result_t<Call> waiting(const Call& call) {
    heartbeat_.act("waiting for all ranks", true);
    auto result = call();
    heartbeat_.act("working", false);
    return result;
  }

  World& world_;
  Heartbeat& heartbeat_;
};

// For the calling thread.
void mask_stop_signals(int how) {
  sigset_t set;
  sigemptyset(&set);
  for (const auto& [number, name] : stop_signals()) sigaddset(&set, number);
  pthread_sigmask(how, &set, nullptr);
}

// The main thread may be stuck anywhere, so nothing is unwound.
[[noreturn]] void end_process(const std::string& message) {
  if (!message.empty()) std::fprintf(stderr, "\ncinch: error: %s\n", message.c_str());
  std::_Exit(kExitFailure);
}

// Asio restores a signal's default action when the last set lets go of it, so this set is never destroyed.
void ignore_stop_signals() {
  static auto* const kept = new asio::signal_set(*new asio::io_context);
  for (const auto& [number, name] : stop_signals()) {
    kept->add(number);
    std::signal(number, SIG_IGN);
  }
}

}  // namespace

// The lines are `beat BEATS WAITING STARTING TEXT`, `stop CAUSE`, `fail`, and `bye` before a rank leaves in order.
class Monitor::Service {
 public:
  Service(World& world, Options options)
      : watched(world, heartbeat),
        options_(std::move(options)),
        rank_(world.rank()),
        hosts_(world.all_gather(options_.host)),
        interval_(std::min(1.0, options_.timeout / 10)),
        watchdog_(hosts_, options_.timeout) {
    if (!options_.fail) options_.fail = end_process;
    const Endpoint endpoint = broadcast(world, rank_ == 0 && world.size() > 1 ? listen() : Endpoint{});
    if (const auto channel = rank_ > 0 ? connect_to(context_, endpoint, rank_) : nullptr) admit(0, channel);
    const bool connected = rank_ == 0 || !peers_.empty();
    if (options_.takes_signals) take_signals();
    tick();
    context_.restart();
    thread_ = std::jthread([this] {
      if (options_.takes_signals) mask_stop_signals(SIG_UNBLOCK);
      context_.run();
    });

    if (const auto missing = first_over_ranks(world, connected ? std::nullopt : std::optional(rank_))) {
      warning = fmt::format(
          "rank {} on {} cannot reach {} by TCP, so there are no heartbeats; each rank notices only its own hang",
          *missing, hosts_[*missing], hosts_[0]);
    }
    asio::post(context_, [this, alone = !warning.empty()] {
      if (listener_) listener_->close();
      if (alone) leave();
    });
  }

  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  // A late signal must not kill a job that is about to exit in order.
  ~Service() {  // NOLINT(bugprone-exception-escape): a monitor that cannot stop must end the process
    asio::post(context_, [this] {
      leave();
      context_.stop();
    });
    thread_.join();
    if (options_.takes_signals && stopping) ignore_stop_signals();
    if (options_.takes_signals) mask_stop_signals(SIG_UNBLOCK);
  }

  void request_stop(const std::string& cause) {
    asio::post(context_, [this, cause] { stop(cause); });
  }

  Heartbeat heartbeat;
  WatchedWorld watched;
  std::string warning;
  StopRequest request;  // Written once, before `stopping`.
  std::atomic<bool> stopping = false;
  std::atomic<bool> is_urgent = false;
  std::atomic<bool> dismissed = false;

 private:
  Endpoint listen() {
    const bool one_node = std::ranges::count(hosts_, hosts_[0]) == std::ssize(hosts_);
    try {
      listener_.emplace(context_, one_node, static_cast<int>(hosts_.size()),
                        [this](int rank, const std::shared_ptr<Channel>& channel) { admit(rank, channel); });
      return listener_->endpoint();
    } catch (const std::exception&) {
      return {};
    }
  }

  void admit(int rank, const std::shared_ptr<Channel>& channel) {
    if (peers_.contains(rank)) peers_[rank]->close();
    peers_[rank] = channel;
    watchdog_.receive_report(rank, {});
    channel->on_line = [this, rank](const std::string& line) { receive(rank, line); };
    channel->on_end = [this, rank] {
      if (dismissed) watchdog_.release(rank);
      if (watchdog_.watches(rank)) fail(watchdog_.death_of(rank));
    };
    if (stopping) channel->send("stop " + request.cause);
  }

  void tell_peers(const std::string& line) {
    for (const auto& [rank, channel] : peers_) channel->send(line);
  }

  void leave() {
    tell_peers("bye");
    for (const auto& [rank, channel] : peers_) watchdog_.release(rank);
    has_left_ = true;
  }

  void receive(int rank, const std::string& line) {
    std::istringstream words(line);
    std::string kind;
    HeartbeatReport report;
    words >> kind;
    if (kind == "beat") words >> report.beats >> report.waiting >> report.starting;
    std::getline(words >> std::ws, report.text);
    if (kind == "beat" && watchdog_.watches(rank)) watchdog_.receive_report(rank, report);
    if (kind == "stop") stop(report.text);
    if (kind == "fail") fail("");
    if (kind == "bye") watchdog_.release(rank);
  }

  void stop(const std::string& cause) {
    if (stopping) return;
    request = {Clock::now(), cause};
    stopping = true;
    tell_peers("stop " + cause);
  }

  // Rank 0 reports for the job. Where it is the one that is lost, rank 1 does; the launcher has usually ended the rest
  // by the time that they would. A rank that is told to fail waits too, or the launcher might cut the message off.
  void fail(const std::string& message) {
    if (message.empty() && !reports_) failure_.clear();  // Another rank has reported meanwhile.
    if (std::exchange(failed_, true)) return;
    failure_ = message;
    reports_ = !message.empty() && (rank_ <= 1 || has_left_);
    if (rank_ == 0 || reports_) tell_peers("fail");
    timer_.expires_after(std::chrono::milliseconds(reports_ ? 0 : message.empty() ? 200 : 2000));
    timer_.async_wait([this](const ErrorCode& /*error*/) { options_.fail(failure_); });
  }

  void tick() {
    const HeartbeatReport own{heartbeat.beats(), heartbeat.is_waiting(), heartbeat.is_starting(), heartbeat.text()};
    watchdog_.receive_report(rank_, own);
    if (!has_left_) tell_peers(fmt::format("beat {} {:d} {:d} {}", own.beats, own.waiting, own.starting, own.text));
    const Clock::time_point now = Clock::now();
    const double seconds = std::min(seconds_between(std::exchange(last_tick_, now), now), 2 * interval_);
    if (const auto failure = watchdog_.pass(seconds, rank_ == 0 || !watchdog_.watches(0))) return fail(*failure);
    timer_.expires_after(std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(interval_)));
    timer_.async_wait([this](const ErrorCode& error) {
      if (!error && !failed_) tick();
    });
  }

  // No handler may run on a thread that computes: oneDNN's sgemm points its stack into the heap, which the handler's
  // frame would overwrite. So this thread blocks the signals, and OpenMP's threads, which it starts later, inherit
  // that. On MPI's threads, Asio's handlers would make system calls fail with EINTR.
  void take_signals() {
    mask_stop_signals(SIG_BLOCK);
    for (const auto& [number, name] : stop_signals()) {
      signals_.add(number);
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      action.sa_flags |= SA_RESTART;
      sigaction(number, &action, nullptr);
    }
    await_signal();
  }

  // A launcher may pass on the terminal's Ctrl-C, so only one that comes clearly later counts as a second.
  void await_signal() {
    signals_.async_wait([this](const ErrorCode& error, int signal) {
      if (error) return;
      if (signal == SIGINT && stopping && Clock::now() - request.since > std::chrono::seconds(1)) {
        fail("interrupted again; the checkpoints saved before are whole");
      }
      if (announces_kill(signal)) is_urgent = true;
      const char* name = stop_signals().at(signal);
      stop(hosts_.size() > 1 ? fmt::format("{} on rank {}", name, rank_) : name);
      await_signal();
    });
  }

  Options options_;
  int rank_;
  std::vector<std::string> hosts_;
  double interval_;
  Watchdog watchdog_;
  asio::io_context context_;
  asio::steady_timer timer_{context_};
  asio::signal_set signals_{context_};
  std::optional<Listener> listener_;
  std::map<int, std::shared_ptr<Channel>> peers_;
  Clock::time_point last_tick_ = Clock::now();
  bool has_left_ = false;
  bool failed_ = false;
  bool reports_ = false;
  std::string failure_;
  std::jthread thread_;
};

Monitor::Monitor(World& world, Options options) : service_(std::make_unique<Service>(world, std::move(options))) {}
Monitor::~Monitor() = default;

World& Monitor::world() { return service_->watched; }
Heartbeat& Monitor::heartbeat() { return service_->heartbeat; }
const std::string& Monitor::warning() const { return service_->warning; }
void Monitor::dismiss() {
  service_->dismissed = true;
  world().all_gather("");
}

void Monitor::request_stop(const std::string& cause) { service_->request_stop(cause); }

std::optional<StopRequest> Monitor::stop_request() const {
  if (!service_->stopping) return std::nullopt;
  return StopRequest{service_->request.since, service_->request.cause, service_->is_urgent};
}

}  // namespace cinch::distributed
