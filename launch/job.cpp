#include "launch/job.h"

#include <csignal>

#include "core/output.h"
#include "io/file/atomic_output.h"

namespace cinch::launch {
namespace {

namespace fs = std::filesystem;

// The second line of every script, whatever its template.
constexpr std::string_view kMark = "# Written by `cinch job`, which may replace this file while this line is here.\n";

// By a rename, since bash may still be reading the old script.
void write_script(const fs::path& file, const std::string& script) {
  using fs::perms;
  io::write_atomically(file, script);
  // Whoever the umask lets read it may run it.
  const auto readers = fs::status(file).permissions() & (perms::owner_read | perms::group_read | perms::others_read);
  fs::permissions(file, static_cast<perms>(static_cast<unsigned>(readers) >> 2), fs::perm_options::add);
}

}  // namespace

void check_script_file(const JobRequest& job) {
  if (!job.script.empty()) io::check_replaceable("-o", job.script, kMark);
}

void write_job_script(const JobRequest& job, const TemplateValues& values, const std::string& usual_template) {
  std::string script =
      fill_template(job.own_template.empty() ? values.library / usual_template : fs::path(job.own_template), values);
  script.insert(script.find('\n') + 1, kMark);
  if (!job.script.empty()) {
    write_script(job.script, script);
  } else {
    print(script, "the script");
  }
}

void job_command(const JobRequest& job) {
  std::signal(SIGXFSZ, SIG_IGN);
  check_script_file(job);
  const CheckedJob checked = check_job(job);
  write_job_script(job, checked.values, name_of(*job.scheduler) + ".in");
  fmt::print(stderr, "{}", checked.forecast);
}

}  // namespace cinch::launch
