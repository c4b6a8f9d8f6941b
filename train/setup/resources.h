#pragma once

#include <string>
#include <tuple>
#include <vector>

// How the ranks that share a machine share its cores.
namespace cinch::train {

struct Affinity {
  std::string host;
  std::vector<int> cpus;  // Those that the rank may run on.

  auto fields() { return std::tie(host, cpus); }
};

struct Threads {
  int count = 1;
  std::string advice;  // If cores are oversubscribed, or left idle by the launcher's binding.
};

// `requested` threads, or for zero the rank's share of the cores that it may use. OMP_NUM_THREADS counts as a request.
Threads choose_threads(const std::vector<Affinity>& affinities, int rank, int requested);

}  // namespace cinch::train
