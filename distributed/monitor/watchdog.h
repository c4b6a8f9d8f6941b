#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace cinch::distributed {

// A snapshot of a rank's Heartbeat.
struct HeartbeatReport {
  int64_t beats = 0;
  bool waiting = false;
  bool starting = true;
  std::string text = "starting";
};

// Finds dead and hung ranks among those that one rank watches, itself included. It counts only the time that it is told
// of, so a job that is suspended as a whole does not wake to find itself overdue.
class Watchdog {
 public:
  Watchdog(std::vector<std::string> hosts, double timeout);

  // The first report of a rank begins its watch.
  void receive_report(int rank, const HeartbeatReport& report);
  void release(int rank) { ranks_[rank].watched = false; }
  bool watches(int rank) const { return ranks_[rank].watched; }

  // Why the job must end, if it must. Unless it `sees_all` whom it waits for, standing still proves nothing.
  std::optional<std::string> pass(double seconds, bool sees_all);
  std::string death_of(int rank) const;

 private:
  struct Rank {
    HeartbeatReport report;
    double silent = 0;
    bool watched = false;
  };

  std::string name(int rank) const;
  std::string others_than(int rank) const;

  std::vector<std::string> hosts_;
  double timeout_;
  std::vector<Rank> ranks_;
  double stalled_seconds_ = 0;  // Since any rank got further.
};

}  // namespace cinch::distributed
