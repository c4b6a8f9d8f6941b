#include "distributed/monitor/watchdog.h"

#include <fmt/core.h>

#include <algorithm>

namespace cinch::distributed {

Watchdog::Watchdog(std::vector<std::string> hosts, double timeout)
    : hosts_(std::move(hosts)), timeout_(timeout), ranks_(hosts_.size()) {}

void Watchdog::receive_report(int rank, const HeartbeatReport& report) {
  if (report.beats != ranks_[rank].report.beats) stalled_seconds_ = 0;
  ranks_[rank] = {report, 0, true};
}

std::string Watchdog::name(int rank) const { return fmt::format("rank {} on {}", rank, hosts_[rank]); }

std::string Watchdog::others_than(int rank) const {
  constexpr int kMostNamed = 4;
  std::string text;
  for (int other = 0, named = 0; other < std::ssize(ranks_) && named < kMostNamed; ++other) {
    if (other == rank || !watches(other)) continue;
    text += fmt::format("\n  {} is {}", name(other), ranks_[other].report.text);
    ++named;
  }
  return text;
}

std::string Watchdog::death_of(int rank) const {
  return fmt::format("{} died; it was last {}{}", name(rank), ranks_[rank].report.text, others_than(rank));
}

std::optional<std::string> Watchdog::pass(double seconds, bool sees_all) {
  // Libraries set themselves up in single long calls.
  constexpr double kLeastWhileStarting = 600;
  bool starting = false;
  bool all_answer = true;
  int suspect = -1;  // The first rank that waits for no other, if there is one.
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    Rank& own = ranks_[rank];
    if (!own.watched) continue;
    own.silent += seconds;
    if (own.silent > timeout_) {
      return fmt::format("{} has not answered for {:g} s (monitor.timeout): it is stopped or cut off. It was last {}{}",
                         name(rank), timeout_, own.report.text, others_than(rank));
    }
    starting |= own.report.starting;
    all_answer &= own.silent < timeout_ / 2;
    if (suspect < 0 || (ranks_[suspect].report.waiting && !own.report.waiting)) suspect = rank;
  }
  stalled_seconds_ += seconds;
  const double limit = starting ? std::max(timeout_, kLeastWhileStarting) : timeout_;
  if (!sees_all || !all_answer || stalled_seconds_ <= limit || suspect < 0) return std::nullopt;
  return fmt::format("{} hangs {}: nothing has moved for {:g} s (monitor.timeout){}", name(suspect),
                     ranks_[suspect].report.text, limit, others_than(suspect));
}

}  // namespace cinch::distributed
