#include "tests/emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <map>

#include "tests/emulator/contract.h"

namespace cinch::emulator {
namespace {

constexpr size_t kGuardBytes = 1 << 20;
constexpr ptrdiff_t kCheckedLowerMargin = 256;
// Each wait of the host's protects every page that has been touched, and a library's workspace has thousands.
constexpr size_t kLargeBytes = 4 << 20;
constexpr size_t kFilledOfLarge = 256 << 10;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

const char* name_of(Space space) {
  return space == Space::kDevice ? "global" : space == Space::kPinned ? "pinned" : "dynamic shared";
}

// In address order: a guard, `pages`, a margin, `start`, `end`, a margin, `pages_end`, a guard.
struct Region {
  Space space;
  uint8_t* pages;
  uint8_t* start;
  uint8_t* end;
  uint8_t* pages_end;

  void protect(int access) const { require(mprotect(pages, pages_end - pages, access) == 0, "mprotect failed"); }
};

std::map<const void*, Region> regions;  // By the start of the lower guard.

// The region whose pages or guards hold the address, if any.
const Region* region_around(const void* address) {
  auto above = regions.upper_bound(address);
  if (above == regions.begin()) return nullptr;
  const Region& region = (--above)->second;
  return address < region.pages_end + kGuardBytes ? &region : nullptr;
}

// A signalling NaN in f32 and in bf16, so that even an update in place changes its bits.
uint8_t canary(const uint8_t* address) { return aligned(address, 2) ? 0x81 : 0xff; }

void fill_margin(uint8_t* begin, uint8_t* end) {
  for (uint8_t* byte = begin; byte != end; ++byte) *byte = canary(byte);
  ASAN_POISON_MEMORY_REGION(begin, end - begin);
}

[[gnu::no_sanitize_address]] bool margin_intact(const uint8_t* begin, const uint8_t* end) {
  for (const uint8_t* byte = begin; byte != end; ++byte) {
    if (*byte != canary(byte)) return false;
  }
  return true;
}

[[noreturn]] void overrun(const Region& region) {
  violation("overrun of {} bytes of {} memory", region.end - region.start, name_of(region.space));
}

// Explains faults in our regions, and hands others to the handler that was there before.
class FaultHandler {
 public:
  FaultHandler() {
    struct sigaction action {};
    action.sa_sigaction = handle;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGSEGV, &action, &previous_);
  }
  ~FaultHandler() { sigaction(SIGSEGV, &previous_, nullptr); }

 private:
  static void handle(int /*signal*/, siginfo_t* info, void* /*context*/) {
    if (const Region* region = region_around(info->si_addr)) {
      if (info->si_addr < region->start || info->si_addr >= region->end) overrun(*region);
      violation("host access to device memory");
    }
    sigaction(SIGSEGV, &previous_, nullptr);  // The instruction will fault again.
  }

  static inline struct sigaction previous_ {};
};

}  // namespace

void* allocate(Space space, size_t bytes) {
  static const FaultHandler handler;  // No sooner, or MPI's own would replace it.
  const size_t padded = round_up(bytes, space == Space::kShared ? 16 : 256);
  const size_t paged = round_up(padded, sysconf(_SC_PAGESIZE));
  void* mapping = mmap(nullptr, paged + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(mapping != MAP_FAILED, "the host cannot map {} bytes", bytes);
  uint8_t* pages = static_cast<uint8_t*>(mapping) + kGuardBytes;
  uint8_t* start = pages + paged - padded;
  const Region region{space, pages, start, start + bytes, pages + paged};
  region.protect(PROT_READ | PROT_WRITE);
  std::memset(start, kNanByte, bytes < kLargeBytes ? bytes : kFilledOfLarge);
  fill_margin(pages, start);
  fill_margin(region.end, region.pages_end);
  if (space == Space::kDevice) region.protect(PROT_NONE);
  regions.emplace(mapping, region);
  return start;
}

void release(Space space, void* start) {
  const Region* region = region_around(start);
  require(region != nullptr && region->start == start && region->space == space,
          "freeing what is no allocation of {} memory", name_of(space));
  uint8_t* mapping = region->pages - kGuardBytes;
  ASAN_UNPOISON_MEMORY_REGION(region->pages, region->pages_end - region->pages);
  munmap(mapping, region->pages_end + kGuardBytes - mapping);
  regions.erase(mapping);
}

size_t allocated_bytes(Space space) {
  size_t bytes = 0;
  for (const auto& [mapping, region] : regions) bytes += region.space == space ? region.end - region.start : 0;
  return bytes;
}

bool lies_in(Space space, const void* start, size_t bytes) {
  const Region* region = region_around(start);
  return region != nullptr && region->space == space && start >= region->start && start <= region->end &&
         bytes <= static_cast<size_t>(region->end - static_cast<const uint8_t*>(start));
}

void require_device(const void* start, size_t bytes, const char* what) {
  require(bytes == 0 || lies_in(Space::kDevice, start, bytes), "{} ({} bytes) is not within one device allocation",
          what, bytes);
}

void check_margins(const void* start) {
  const Region& region = *region_around(start);
  const uint8_t* lowest = region.start - std::min(kCheckedLowerMargin, region.start - region.pages);
  if (!margin_intact(lowest, region.start) || !margin_intact(region.end, region.pages_end)) overrun(region);
}

void open_device_memory() {
  for (const auto& [mapping, region] : regions) {
    if (region.space == Space::kDevice) region.protect(PROT_READ | PROT_WRITE);
  }
}

void close_device_memory() {
  for (const auto& [mapping, region] : regions) {
    check_margins(region.start);
    if (region.space == Space::kDevice) region.protect(PROT_NONE);
  }
}

}  // namespace cinch::emulator
