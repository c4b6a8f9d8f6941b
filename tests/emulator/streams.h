#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

// Streams run as late as they may: only when the host waits, and then only what that wait depends on. So a missing
// wait for a result gives a wrong answer every time. At half of the host's waits, the other streams go first, as far as
// their events allow, which shows one that starts too soon.
namespace cinch::emulator {

struct Stream;

// The point in a stream that follows its first `tasks` tasks. The default one has always been reached.
struct Mark {
  std::shared_ptr<Stream> stream;
  int64_t tasks = 0;
};

Mark end_of(cudaStream_t stream);

// `work` may be empty. It runs after the stream's earlier tasks and the marks, and may touch device memory.
void enqueue(cudaStream_t stream, std::function<void()> work, std::vector<Mark> after = {});

// Returns whether there was any work to run.
bool run_until(const Mark& mark);
void run_all_streams();

// NCCL operations that have been issued, and have not run.
inline int64_t queued_transfers = 0;

// For a call that may wait for the whole device, and so deadlock against a transfer that waits for another rank.
void require_no_transfers(const char* call);

}  // namespace cinch::emulator
