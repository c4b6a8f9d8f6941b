#pragma once

#include <atomic>
#include <cstdint>
#include <string>

namespace cinch::distributed {

// What a rank is doing, written as it works and read by the monitor's thread. All text is static.
class Heartbeat {
 public:
  void enter(int64_t step, const char* phase) {
    step_ = step;
    phase_ = phase;
    act("working", false);
  }
  // A peer follows the action in the text.
  void act(const char* action, bool waiting, int peer = -1, int micro = -1) {
    action_.store(action, std::memory_order_relaxed);
    waiting_.store(waiting, std::memory_order_relaxed);
    peer_.store(peer, std::memory_order_relaxed);
    micro_.store(micro, std::memory_order_relaxed);
    beat();
  }
  void beat() { beats_.fetch_add(1, std::memory_order_relaxed); }

  int64_t beats() const { return beats_; }
  bool is_waiting() const { return waiting_; }
  bool is_starting() const { return step_ < 0; }
  // Such as "in step 5 (training), waiting for a receive from rank 2 for micro-batch 3".
  std::string text() const {
    const int peer = peer_;
    const int micro = micro_;
    return (is_starting() ? "starting" : "in step " + std::to_string(step_)) + " (" + phase_.load() + "), " +
           action_.load() + (peer < 0 ? "" : " rank " + std::to_string(peer)) +
           (micro < 0 ? "" : " for micro-batch " + std::to_string(micro));
  }

 private:
  std::atomic<int64_t> beats_ = 0;
  std::atomic<int64_t> step_ = -1;
  std::atomic<const char*> phase_ = "set-up";
  std::atomic<const char*> action_ = "working";
  std::atomic<bool> waiting_ = false;
  std::atomic<int> peer_ = -1;
  std::atomic<int> micro_ = -1;
};

}  // namespace cinch::distributed
