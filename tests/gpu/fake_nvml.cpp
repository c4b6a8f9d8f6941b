// As much of libnvidia-ml.so.1 as cinch uses. Under CINCH_EMULATED_CONFINED a rank finds only its own emulated GPU.
#include <cstdlib>
#include <string>

extern "C" int nvmlInit_v2() { return 0; }

extern "C" int nvmlDeviceGetHandleByPciBusId_v2(const char* address, void** /*handle*/) {
  constexpr int kNotFound = 6;
  if (std::getenv("CINCH_EMULATED_CONFINED") == nullptr) return 0;
  const char* rank = std::getenv(std::getenv("PMI_RANK") != nullptr ? "PMI_RANK" : "OMPI_COMM_WORLD_RANK");
  const int bus = std::stoi(std::string(address).substr(5), nullptr, 16);
  return rank != nullptr && bus == std::stoi(rank) + 1 ? 0 : kNotFound;
}
