#include "io/file/lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <fstream>
#include <mutex>
#include <random>
#include <sstream>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

constexpr int kLeaseSeconds = 20;
constexpr int kLongestLease = 600;

// One line: format, lease, host, the boot that the lock belongs to, a random token, renewals.
struct Fields {
  int format = 0;
  int lease = 0;
  std::string host, boot;

  explicit Fields(const std::string& claim) { std::istringstream(claim) >> format >> lease >> host >> boot; }
};

// Opening anew is what makes NFS look at the server's copy.
std::string first_line(const fs::path& file) {
  std::array<char, 512> line{};
  std::ifstream(file).getline(line.data(), line.size());
  return line.data();
}

// Empty only if there is no claim. One that cannot be read may be a living job's.
std::string claim_in(const fs::path& file) {
  std::ifstream stream(file);
  if (!stream && errno != ENOENT) fail_to_read("open", file, errno);
  std::array<char, 512> line{};
  if (stream.getline(line.data(), line.size()).bad()) fail_to_read("read", file, errno);
  return line.data();
}

std::string boot() {
  const std::string id = first_line("/proc/sys/kernel/random/boot_id");
  return id.empty() ? "unknown" : id;
}

// In place, so that a full disk does not stop it.
void overwrite(const fs::path& file, const std::string& line) {
  const int descriptor = open(file.c_str(), O_WRONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  [[maybe_unused]] const ssize_t written = write(descriptor, line.data(), line.size());
  close(descriptor);
}

}  // namespace

FolderLock::FolderLock(fs::path folder) : folder_(std::move(folder)), file_(folder_ / "claim") {
  if (!is_folder(folder_)) return;
  lock();
  found_ = claim_in(file_);
  const Fields fields(found_);
  if (!found_.empty() && (fields.format != 1 || fields.boot.empty())) {
    close(std::exchange(lock_, -1));
    throw InputError("output: {} is not from this cinch, and training would overwrite it; choose another output",
                     file_.string());
  }
  if (is_locked_ && fields.boot == boot()) return;
  const int lease = std::clamp(fields.lease, 0, kLongestLease);
  if (lease > 1)
    std::fprintf(stderr, "waiting up to %d s to see whether the job on %s is still alive\n", lease,
                 printable(fields.host).c_str());
  for (int tenth = 0; tenth < 10 * lease && !found_.empty(); ++tenth) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const std::string now = claim_in(file_);
    if (now.empty()) found_.clear();
    if (now == found_) continue;
    close(std::exchange(lock_, -1));
    refuse(now);
  }
}

FolderLock::~FolderLock() {
  renewal_ = {};
  if (is_held()) unlink(file_.c_str());
  if (lock_ >= 0) close(lock_);
}

void FolderLock::lock() {
  lock_ = open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  is_locked_ = lock_ >= 0 && flock(lock_, LOCK_EX | LOCK_NB) == 0;
  if (lock_ < 0 || is_locked_ || errno != EWOULDBLOCK) return;
  close(std::exchange(lock_, -1));
  refuse(first_line(file_));
}

void FolderLock::refuse(const std::string& claim) const {
  const std::string host = Fields(claim).host;
  throw InputError("output: another job is training in {}{}; wait for it, or choose another output", folder_.string(),
                   host.empty() ? "" : ", from " + printable(host));
}

void FolderLock::take() {
  if (lock_ < 0) lock();
  if (const std::string now = claim_in(file_); !now.empty() && now != found_) refuse(now);
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  std::random_device entropy;
  own_ = fmt::format("1 {} {} {} {:08x}{:08x} ", kLeaseSeconds, host[0] != 0 ? host.data() : "unknown",
                     is_locked_ ? boot() : "unlocked", entropy(), entropy());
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
    throw InputError("output: a job on {} has taken over {}, so this one stops", printable(Fields(other).host),
                     folder_.string());
  throw RunError("output: {} is gone or unreadable, so another job may have used the run; start again to resume",
                 file_.string());
}

}  // namespace cinch::io
