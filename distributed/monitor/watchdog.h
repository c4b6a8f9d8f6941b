#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace cinch::distributed {

// A rank's pulse, as it travels.
struct Report {
  int64_t beats = 0;
  bool waiting = false;
  bool starting = true;
  std::string text = "starting";
};

// Judges the ranks that one rank watches, itself among them. It counts only the time that it is told of, so a job that
// is suspended as a whole does not wake to find itself overdue.
class Watchdog {
 public:
  Watchdog(std::vector<std::string> hosts, double timeout);

  // The first report of a rank begins its watch.
  void hear(int rank, const Report& report);
  void release(int rank) { ranks_[rank].watched = false; }
  bool watches(int rank) const { return ranks_[rank].watched; }

  // Why the job must end, if it must. Unless it `sees_all` whom it waits for, standing still proves nothing.
  std::optional<std::string> pass(double seconds, bool sees_all);
  std::string death_of(int rank) const;

 private:
  struct Rank {
    Report report;
    double silent = 0;
    bool watched = false;
  };

  std::string name(int rank) const;
  std::string others_than(int rank) const;

  std::vector<std::string> hosts_;
  double timeout_;
  std::vector<Rank> ranks_;
  double still_ = 0;  // Since any rank got further.
};

}  // namespace cinch::distributed
