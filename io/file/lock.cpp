#include "io/file/lock.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <random>
#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

constexpr int kLeaseSeconds = 20;
constexpr int kLongestLease = 600;

// The lock file's one line: format, seconds, host, the boot that the lock belongs to, a random token, renewals.
struct Lease {
  int format = 0;
  int seconds = 0;
  std::string host, boot;

  explicit Lease(const std::string& line) { std::istringstream(line) >> format >> seconds >> host >> boot; }
};

// Opening anew is what makes NFS look at the server's copy. Empty if it cannot be read, or with `must_read` only if
// there is no such file: a lock file that cannot be read may be a living job's.
std::string first_line(const fs::path& file, bool must_read = false) {
  std::ifstream stream(file);
  if (must_read && !stream && errno != ENOENT) fail_to_read("open", file, errno);
  std::array<char, 512> line{};
  if (stream.getline(line.data(), line.size()).bad() && must_read) fail_to_read("read", file, errno);
  return line.data();
}

std::string boot() {
  const std::string id = first_line("/proc/sys/kernel/random/boot_id");
  return id.empty() ? "unknown" : id;
}

// In place, so that a full disk does not stop it.
void overwrite(const fs::path& file, const std::string& line) {
  const Descriptor descriptor(file, O_WRONLY);
  [[maybe_unused]] const ssize_t written = write(descriptor, line.data(), line.size());
}

}  // namespace

std::string random_token() {
  std::random_device entropy;
  return fmt::format("{:08x}{:08x}", entropy(), entropy());
}

FolderLock::FolderLock(fs::path folder) : folder_(std::move(folder)), file_(folder_ / "claim") {
  if (!is_folder(folder_)) return;
  lock();
  found_ = first_line(file_, true);
  const Lease lease(found_);
  if (!found_.empty() && (lease.format != 1 || lease.boot.empty())) {
    throw InputError("output: {} is not from this cinch, and training would overwrite it; choose another output",
                     file_.string());
  }
  if (is_locked_ && lease.boot == boot()) return;
  const int seconds = std::clamp(lease.seconds, 0, kLongestLease);
  if (seconds > 1)
    std::fprintf(stderr, "waiting up to %d s to see whether the job on %s is still alive\n", seconds,
                 printable(lease.host).c_str());
  for (int tenth = 0; tenth < 10 * seconds && !found_.empty(); ++tenth) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const std::string now = first_line(file_, true);
    if (now.empty()) found_.clear();
    if (now != found_) refuse(now);
  }
}

FolderLock::~FolderLock() {
  renewal_ = {};
  if (is_held()) unlink(file_.c_str());
}

void FolderLock::lock() {
  lock_ = Descriptor(folder_, O_RDONLY | O_DIRECTORY);
  const Descriptor::Lock result = lock_.try_lock();
  if (result == Descriptor::Lock::Busy) refuse(first_line(file_));
  is_locked_ = result == Descriptor::Lock::Taken;
}

void FolderLock::refuse(const std::string& lease) const {
  const std::string host = Lease(lease).host;
  throw InputError("output: another job is training in {}{}; wait for it, or choose another output", folder_.string(),
                   host.empty() ? "" : ", from " + printable(host));
}

void FolderLock::take() {
  if (lock_ < 0) lock();
  if (const std::string now = first_line(file_, true); !now.empty() && now != found_) refuse(now);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  own_ = fmt::format("1 {} {} {} {} ", kLeaseSeconds, host[0] != 0 ? host.data() : "unknown",
                     is_locked_ ? boot() : "unlocked", random_token());
  const auto line = [this](int64_t renewals) { return fmt::format("{}{:012}\n", own_, renewals); };
  // Of two jobs that get this far at once, the one that writes last keeps the folder, and check() stops the other.
  OutputFile(file_).write(line(0));
  renewal_ = std::jthread([this, line](const std::stop_token& stop) {
    std::mutex mutex;
    std::unique_lock held(mutex);
    std::condition_variable_any pause;
    for (int64_t renewals = 1;
         !pause.wait_for(held, stop, std::chrono::seconds(1), [&] { return stop.stop_requested(); }); ++renewals) {
      if (is_held()) overwrite(file_, line(renewals));
    }
  });
  check();
}

bool FolderLock::is_held() const { return !own_.empty() && first_line(file_).starts_with(own_); }

void FolderLock::check() const {
  if (is_held()) return;
  // Exit 2, so that no script restarts this job against the other.
  const std::string other = first_line(file_);
  if (!other.empty())
    throw InputError("output: a job on {} has taken over {}, so this one stops", printable(Lease(other).host),
                     folder_.string());
  throw RunError("output: {} is gone or unreadable, so another job may have used the run; start again to resume",
                 file_.string());
}

}  // namespace cinch::io
