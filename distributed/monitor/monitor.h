#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "core/clock.h"
#include "distributed/heartbeat.h"
#include "distributed/world.h"

namespace cinch::distributed {

struct StopRequest {
  Clock::time_point since;
  std::string cause;
  bool is_urgent = false;  // The launcher is about to kill this rank.
};

// A thread beside training that needs neither MPI nor NCCL once it has started. It ends the job when a rank dies, falls
// silent or hangs, and spreads a request to stop. All ranks keep a TCP connection to rank 0 for that.
class Monitor {
 public:
  struct Options {
    double timeout = 600;
    std::string host;
    bool takes_signals = true;
    // Called on the monitor's thread, with a message on the one rank that is to report it. By default it ends the
    // process.
    std::function<void(const std::string&)> fail;
  };

  // Collective.
  Monitor(World& world, Options options);
  ~Monitor();

  // The same world, whose waits show in the heartbeat.
  World& world();
  Heartbeat& heartbeat();
  // Why there are no heartbeats, if there are none. Each rank then still notices its own hang.
  const std::string& warning() const;

  // Collective. After it, a rank that leaves is not taken for dead.
  void dismiss();

  void request_stop(const std::string& cause);
  // Cheap while there is none.
  std::optional<StopRequest> stop_request() const;

 private:
  class Service;
  std::unique_ptr<Service> service_;
};

}  // namespace cinch::distributed
