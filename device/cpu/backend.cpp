#include "device/cpu/backend.h"

#include <dnnl.h>
#include <hwy/targets.h>
#include <malloc.h>
#include <omp.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <cerrno>
#include <cstring>
#include <ctime>

#include "core/text.h"
#include "device/cpu/isa.h"
#include "device/cpu/kernels.h"
#include "device/cpu/machine.h"
#include "device/cpu/threads.h"

namespace cinch::device::cpu {
namespace {

class HostStopwatch final : public Stopwatch {
 public:
  void mark() override { marks_.push_back({now(CLOCK_MONOTONIC), now(CLOCK_THREAD_CPUTIME_ID)}); }

  std::vector<Instant> read() override {
    std::vector<Instant> instants = marks_;
    for (Instant& instant : instants) instant = {instant.wall - marks_[0].wall, instant.thread - marks_[0].thread};
    return instants;
  }

 private:
  static double now(clockid_t clock) {
    timespec time{};
    clock_gettime(clock, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  }

  std::vector<Instant> marks_;
};

class CpuBackend final : public Backend {
 public:
  Memory take_memory(int64_t bytes, const char* purpose) override {
    if (bytes == 0) return nullptr;
    void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) {
      throw RunError("cannot allocate {} for {}: {}", as_bytes(bytes), purpose, std::strerror(errno));
    }
    // Strided matrix panels miss the TLB on small pages. This is only advice, so a refusal does no harm.
    madvise(pages, bytes, MADV_HUGEPAGE);
    return {static_cast<std::byte*>(pages), [bytes](std::byte* data) { munmap(data, bytes); }};
  }

  Stream& stream() override { return stream_; }
  std::unique_ptr<Stopwatch> make_stopwatch() override { return std::make_unique<HostStopwatch>(); }

  int64_t peak_bytes() const override {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return int64_t{usage.ru_maxrss} * 1024;
  }

  DeviceInfo info() const override {
    // Highway gives its better targets the lower bits.
    const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
    return {fmt::format("CPU ({}{})", hwy::TargetName(targets & -targets), has_bf16() ? " with bf16" : ""), "",
            available_memory(),
            fmt::format("oneDNN {}.{}.{}", dnnl_version()->major, dnnl_version()->minor, dnnl_version()->patch)};
  }

 private:
  CpuStream stream_;
};

}  // namespace

float* Workspace::floats(int64_t count) {
  constexpr int64_t kLine = 64;
  const auto needed = static_cast<size_t>(count + kLine);
  if (storage_.size() < needed) {
    storage_ = std::vector<float>();  // Frees the old block first, which clearing would not.
    storage_.resize(needed);
  }
  void* start = storage_.data();
  size_t room = needed * sizeof(float);
  return static_cast<float*>(std::align(kLine, count * sizeof(float), start, room));
}

void CpuStream::upload(Tensor to, const void* from) {
  const int64_t bytes = to.cols * size_of(to.dtype);
  for (int64_t r = 0; r < to.rows; ++r) {
    std::memcpy(to.row_range({r, r + 1}).data, static_cast<const std::byte*>(from) + r * bytes, bytes);
  }
}

void CpuStream::download(void* to, Tensor from) {
  if (from.is_packed()) {
    return parallel_ranges(from.bytes(), 1, [&](Range own) {
      if (!own.empty()) std::memcpy(static_cast<std::byte*>(to) + own.begin, from.data + own.begin, own.size());
    });
  }
  const int64_t bytes = from.cols * size_of(from.dtype);
  for (int64_t r = 0; r < from.rows; ++r) {
    std::memcpy(static_cast<std::byte*>(to) + r * bytes, from.row_range({r, r + 1}).data, bytes);
  }
}

void CpuStream::zero(Tensor x) {
  parallel_for(x.rows, x.cols, [&](int64_t r) { std::memset(row_bytes(x, r), 0, x.cols * size_of(x.dtype)); });
}

void use_threads(int threads) { omp_set_num_threads(threads); }

std::unique_ptr<Backend> make_backend() {
  // oneDNN and MPI take their packing buffers from malloc on every call. Keeping those in the heap saves the page
  // faults of a fresh mapping each time.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  if (!has_avx512()) hwy::DisableTargets(HWY_AVX3 | (has_avx2() ? 0 : HWY_AVX2));
  return std::make_unique<CpuBackend>();
}

}  // namespace cinch::device::cpu
