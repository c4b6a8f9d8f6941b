#include "launch/job.h"

#include <algorithm>
#include <cctype>
#include <cmath>
#include <cstdio>

#include <boost/algorithm/string/replace.hpp>
#include "core/text.h"
#include "core/yaml.h"
#include "io/file/files.h"
#include "io/run/run_directory.h"
#include "launch/job_quoting.h"
#include "launch/mpi_family.h"
#include "parallel/plan/layout.h"
#include "train/setup/resume.h"
#include "train/setup/run_tokenizer.h"
#include "train/setup/settings.h"

namespace cinch::launch {
namespace {

namespace fs = std::filesystem;
using Words = Placeholder::Words;

// A GPU rank also runs NCCL's threads, the monitor and the checkpoint's writer.
constexpr int kCoresPerGpu = 4;

std::string absolute(const std::string& path) { return fs::absolute(expand_home(path)).string(); }

std::string existing_file(const char* flag, const std::string& path) {
  if (path.empty()) return "";
  if (!io::is_present(absolute(path)) || io::is_folder(absolute(path))) {
    throw InputError("{} {}: there is no such file", flag, printable(path));
  }
  return absolute(path);
}

// The words after CONFIG. The user's come after those that they may overrule.
Words settings_of(const JobRequest& job, const train::RunSettings& run, int cores) {
  Words words{fmt::format("monitor.grace={}", job.warning)};
  for (const std::string& word : job.config.overrides) {
    const std::string key = word.substr(0, word.find('='));
    if (key == "output" || key == "device") continue;
    const std::string value = parse_yaml(run.resolved.find(key).value_or("null"), key, false).text;
    words.push_back(value.starts_with('/') ? key + "=" + value : word);
  }
  // Without a scheduler, the ranks may as well divide up all the cores.
  if (run.loop.threads == 0 && (job.scheduler != Scheduler::Mpirun || job.cores > 0)) {
    words.push_back(fmt::format("threads={}", cores));
  }
  words.insert(words.end(), {"device=" + train::device_name(run.loop.device), "output=" + run.loop.output.string()});
  return words;
}

// As PBS and file names allow it.
std::string plain_name(std::string name) {
  const auto is_odd = [](unsigned char c) { return std::isalnum(c) == 0 && c != '-' && c != '.'; };
  std::replace_if(name.begin(), name.end(), is_odd, '_');
  return name.empty() || std::isalnum(name.front()) == 0 ? "cinch" + name : name;
}

std::string job_name(const JobRequest& job, const fs::path& output) {
  if (job.name.empty()) return plain_name((output.has_filename() ? output : output.parent_path()).filename());
  if (job.scheduler == Scheduler::Pbs && job.name != plain_name(job.name)) {
    throw InputError("--name {}: PBS takes letters and digits, and after the first also - _ .", printable(job.name));
  }
  if (job.scheduler == Scheduler::Lsf && job.name.find('[') != std::string::npos) {
    throw InputError("--name {}: LSF would take the bracket for a job array", printable(job.name));
  }
  return job.name;
}

std::string log_of(const JobRequest& job, const std::string& name) {
  std::string log = absolute(job.log.empty() ? plain_name(name) + ".log" : job.log);
  if (io::is_folder(log) || !io::is_folder(fs::path(log).parent_path())) {
    throw InputError("--log {}: name a file in a folder that exists", printable(log));
  }
  if (job.scheduler == Scheduler::Slurm && log.find('\\') != std::string::npos) {
    throw InputError("--log {}: Slurm drops backslashes from a log's path; name another", printable(log));
  }
  return log;
}

Placeholder if_given(int64_t number) { return number > 0 ? Placeholder{number} : Placeholder{""}; }

bool has_memory_directive(const JobRequest& job) {
  return std::ranges::any_of(job.directives, [](const std::string& option) {
    const std::string key = option.substr(0, option.find_first_of("= "));
    return key == "--mem" || key.starts_with("--mem-per-");
  });
}

// For Slurm, where 0 is all that the node has. Its three options for memory exclude each other.
std::string memory_of(const JobRequest& job, bool shares_nodes) {
  if (job.gibibytes > 0) return fmt::format("{}G", job.gibibytes);
  return shares_nodes || has_memory_directive(job) ? "" : "0";
}

void add_resources(const JobRequest& job, int cores, TemplateValues& values) {
  const int64_t cores_per_node = int64_t{cores} * job.tasks_per_node();
  const std::string clock =
      fmt::format("{:02}:{:02}:{:02}", job.seconds / 3600, job.seconds / 60 % 60, job.seconds % 60);
  const std::string select =
      fmt::format("select={}:ncpus={}:mpiprocs={}:ompthreads={}{}{}", job.nodes, cores_per_node, job.tasks_per_node(),
                  cores, job.gpus > 0 ? fmt::format(":ngpus={}", job.gpus) : "",
                  job.gibibytes > 0 ? fmt::format(":mem={}gb", job.gibibytes) : "");
  values.placeholders.insert({
      {"nodes", {job.nodes}},
      {"min_nodes", if_given(job.min_nodes)},
      {"gibibytes", if_given(job.gibibytes)},
      {"ranks", {job.ranks()}},
      {"tasks_per_node", {job.tasks_per_node()}},
      {"gpus_per_node", if_given(job.gpus)},
      {"cores_per_task", {cores}},
      {"cores_per_node", {cores_per_node}},
      {"cores", {cores_per_node * job.nodes}},
      {"select", {select}},
      {"time", {job.seconds > 0 ? clock : ""}},
      {"minutes", if_given((job.seconds + 59) / 60)},
      {"seconds", if_given(job.seconds)},
      {"warning", {job.warning}},
      {"warning_minutes", {(job.warning + 59) / 60}},
      {"restarts", {job.restarts}},
      {"account", {job.account, "--account"}},
      {"partition", {job.partition, "--partition"}},
  });
}

// The job would say so only after its wait in the queue. It is no error yet, as the files may change meanwhile.
void warn_of_conflicts(const SettingsNode& tree, const train::RunSettings& run, int ranks) {
  try {
    const std::vector<fs::path> checkpoints = io::list_checkpoints(run.loop.output);
    if (!checkpoints.empty()) train::resumed_settings(tree, ranks, io::CheckpointReader(checkpoints.back()));
    if (io::is_present(run.data.tokenizer)) train::open_tokenizer(run, !checkpoints.empty());
  } catch (const Error& error) {
    std::fprintf(stderr, "warning: %s\n", error.what());
  }
}

}  // namespace

void check_job_flags(const JobRequest& job) {
  const auto refuse_if = [&](bool wrong, std::string_view problem) {
    if (wrong) throw InputError("--scheduler {} {}", name_of(*job.scheduler), problem);
  };
  const bool plain = job.scheduler == Scheduler::Mpirun;
  const bool slurm = job.scheduler == Scheduler::Slurm;
  refuse_if(plain && !(job.account.empty() && job.partition.empty() && job.directives.empty()),
            "takes no --account, --partition or --directive");
  refuse_if(plain && job.gibibytes > 0, "takes no --mem, as it reserves nothing");
  refuse_if(job.gibibytes > 0 && has_memory_directive(job), "takes --mem or a --directive for memory, not both");
  refuse_if(plain && job.min_nodes > 0 && job.hostfile.empty(), "needs --hostfile for --min-nodes");
  refuse_if(plain && job.nodes > 1 && job.hostfile.empty(), "needs --hostfile for more than one node");
  refuse_if(!plain && !job.hostfile.empty(), "chooses the hosts itself; remove --hostfile");
  refuse_if(!slurm && !job.mpi.empty(), "takes no --mpi, which is for srun; see --mpirun");
  refuse_if(slurm && job.mpirun != "mpirun", "starts the ranks with srun; remove --mpirun");
  refuse_if(job.scheduler == Scheduler::Pbs && job.seconds == 0,
            "needs --time, as it sends no warning before its limit");
  // A hostfile may list spare hosts.
  if (job.min_nodes > job.nodes - (plain ? 0 : 1)) {
    throw InputError("--min-nodes {} leaves no node to lose, as --nodes is {}", job.min_nodes, job.nodes);
  }
  if (job.ranks() > parallel::kMaxRanks) {
    throw InputError("--nodes {} gives {} ranks, over the limit of {}", job.nodes, job.ranks(), parallel::kMaxRanks);
  }
  // Slurm's warning may come a minute early, and LSF's is in whole minutes.
  const int64_t lead = job.warning + (slurm || job.scheduler == Scheduler::Lsf ? 60 : 0);
  if (job.seconds > 0 && job.seconds <= lead) {
    throw InputError("--time leaves no time to train: the warning may come {} s before the limit; see --warning", lead);
  }
}

void check_grace(const JobRequest& job, const SettingsNode& tree, double seconds) {
  const SettingsNode* grace = tree.find("monitor.grace");
  if (grace == nullptr || grace->origin != "command line" || seconds <= static_cast<double>(job.warning)) return;
  throw InputError(
      "monitor.grace={0} is more than the {1} s of warning before the time limit; pass --warning {0} instead",
      grace->text, job.warning);
}

train::DeviceKind device_of(const JobRequest& job, const SettingsNode& tree) {
  const train::DeviceKind given = train::EarlySettings::read(tree).device;
  if (job.gpus > 0) {
    if (given == train::DeviceKind::Cpu && tree.find("device")->origin == "command line") {
      throw InputError("device=cpu would leave the GPUs idle; use --tasks-per-node in place of --gpus-per-node");
    }
    return train::DeviceKind::Cuda;
  }
  // A directive may ask for GPUs in a site's own way.
  if (given == train::DeviceKind::Cuda && job.scheduler != Scheduler::Mpirun && job.directives.empty()) {
    throw InputError("device = cuda, but the job asks for no GPU; add --gpus-per-node, or set device=cpu");
  }
  return given == train::DeviceKind::Auto ? train::DeviceKind::Cpu : given;
}

int cores_of(const JobRequest& job, int threads) {
  if (job.cores > 0 && threads > job.cores) {
    throw InputError("threads = {}, but --cores-per-task is {}; give each thread a core", threads, job.cores);
  }
  return job.cores > 0 ? job.cores : std::max(threads, job.gpus > 0 ? kCoresPerGpu : 1);
}

Words mpirun_words(const JobRequest& job) {
  const fs::path home = fs::read_symlink("/proc/self/exe").parent_path();
  const fs::path own = home.parent_path().parent_path() / "bin/mpirun";
  if (job.mpirun == "mpirun" && io::is_present(home / "env/bin/mpirun") && io::is_present(own)) return {own};
  Words words = split_words(job.mpirun, "--mpirun");
  if (words.empty()) throw InputError("--mpirun needs a command");
  return words;
}

TemplateValues site_values(const JobRequest& job, const fs::path& output, int cores, bool shares_nodes) {
  const fs::path self = fs::read_symlink("/proc/self/exe");
  // A bare name is left to the ranks' PATH, which in a container is not this one.
  const std::string binary = job.binary.find('/') == std::string::npos ? job.binary : absolute(job.binary);
  const std::string name = job_name(job, output);
  const std::string log = log_of(job, name);
  const std::string mpi = job.mpi.empty() ? slurm_plugin(mpi_family()) : job.mpi;

  TemplateValues values{*job.scheduler, {}, job.directives, self.parent_path() / "templates"};
  values.placeholders = {
      {"name", {name, "--name"}},
      {"log", {log, "--log"}},
      {"log_pattern", {boost::replace_all_copy(log, "%", "%%"), "--log"}},  // Slurm expands %j and the like.
      {"folder", {fs::current_path().string(), "the working directory"}},
      {"site", {existing_file("--site", job.site), "--site"}},
      {"hostfile", {existing_file("--hostfile", job.hostfile), "--hostfile"}},
      {"mpi", {mpi, "--mpi"}},
      {"intel_mpi", if_given(mpi_family() == MpiFamily::Intel && mpi == "pmi2" ? 1 : 0)},
      {"memory", {memory_of(job, shares_nodes)}},
      {"output", {output.string(), "output"}},
      {"mpirun", {mpirun_words(job), "--mpirun"}},
      {"container", {split_words(job.container, "--container"), "--container"}},
      {"binary", {binary.empty() ? self.string() : binary, "--binary"}},
  };
  add_resources(job, cores, values);
  return values;
}

void add_settings(const Words& words, TemplateValues& values) {
  values.placeholders.insert(
      {{"settings", {words, "the setting"}}, {"setting_lines", {words, "the setting", "\n    "}}});
}

CheckedJob check_job(const JobRequest& job) {
  check_job_flags(job);
  const SettingsNode given = train::load_run_config(job.config);
  const SettingsNode tree = train::with_device(given, device_of(job, given));
  const auto run = train::RunSettings::read(tree, job.ranks());
  check_grace(job, tree, run.loop.grace_seconds);
  if (!job.gpu.empty() && !run.execution.on_gpu)
    throw InputError("--gpu {} needs --gpus-per-node, or the job would run on CPUs", job.gpu);
  const std::string forecast = check_plan(job, tree, run);
  warn_of_conflicts(tree, run, static_cast<int>(job.ranks()));

  const io::fs::path file = find_settings(job.config.file, train::presets_folder());
  const bool is_preset = file != job.config.file && file.parent_path() == train::presets_folder();
  const std::string config = absolute(file);
  const int cores = cores_of(job, run.loop.threads);
  TemplateValues values = site_values(job, run.loop.output, cores, false);
  values.placeholders.insert(
      {{"config", {is_preset ? job.config.file : config, "CONFIG"}},
       {"budget_seconds", if_given(std::llround(std::ceil(std::min(run.loop.budget_seconds, 1e15))))}});
  add_settings(settings_of(job, run, cores), values);
  if (job.min_nodes > 0) add_smaller_jobs(job, tree, run, values);
  return {values, forecast};
}

}  // namespace cinch::launch
