#include <utility>

#include "cli/command.h"
#include "core/error.h"
#include "core/text.h"
#include "distributed/launcher.h"
#include "parallel/plan/machine.h"
#include "tools/plan/plan.h"

namespace cinch::cli {
namespace {

// The word after --measure is its file only if it looks like one.
void settle_measure(tools::PlanRequest& request) {
  std::string& word = request.measure;
  train::ConfigSource& config = request.config;
  const auto is_override = [](const std::string& text) { return text.find('=') != std::string::npos; };
  const bool is_file = word.ends_with(".json") && !is_override(word);
  if (is_override(config.file)) config.overrides.insert(config.overrides.begin(), std::exchange(config.file, ""));
  if (is_file) return;
  if (is_override(word)) {
    config.overrides.push_back(word);
  } else if (config.file.empty()) {
    config.file = word;
  } else if (!word.empty()) {
    throw InputError("--measure {}: the file's name must end in .json", printable(word));
  }
  word = "machine.json";
}

// With --measure, all ranks time the links. The first goes on alone, once the others have left.
int run_plan(const tools::PlanRequest& request) {
  if (request.measure.empty()) {
    if (!is_own_work(std::max({request.svg, request.trace, request.machine_file}))) return 0;
    if (!request.machine_file.empty()) tools::write_built_in_machine(request);
    if (request.machine_file.empty() || !request.config.file.empty()) tools::plan_command(request);
    return 0;
  }
  tools::MachineSurvey survey;
  const int status =
      run_on_all_ranks([&](distributed::World& world) { survey = tools::survey_machine(request, world); });
  if (status != 0 || distributed::launch_info().rank != 0) return status;
  tools::write_machine(request, survey);
  if (!request.config.file.empty()) tools::plan_command(request);
  return 0;
}

}  // namespace

CLI::Option* add_gpu(CLI::App& command, std::string& gpu, const char* help) {
  std::vector<std::string> gpus = parallel::built_in_machines();
  std::erase(gpus, "cpu");
  const auto check = [known = join(gpus, ", ")](std::string& word) {
    word = CLI::detail::to_lower(word);
    return parallel::built_in_machine(word).value_or(parallel::Machine{}).on_gpu
               ? ""
               : fmt::format(
                     "{} is not one of {}, nor a list of them with counts, such as h100:4,a100:12, of at most {} GPUs",
                     printable(word), known, parallel::kMaxRanks);
  };
  return command.add_option("--gpu", gpu, help)->transform(CLI::Validator(check, "{" + join(gpus, ",") + "}"));
}

CLI::Option* add_cluster(CLI::App& command, tools::PlannedJob& job) {
  add_ranks(command, "--ranks,--gpus", job.ranks, "Plan for this many ranks (default: one replica)");
  CLI::Option* gpu = add_gpu(
      command, job.gpu, "Plan for this GPU, from any machine; or for a list in rank order, such as h100:4,a100:12");
  add_ranks(command, "--gpus-per-node", job.gpus_per_node,
            "The ranks on each node (default: 8 GPUs, or all CPU ranks)");
  return gpu;
}

Command declare_plan(CLI::App& app) {
  const auto request = std::make_shared<tools::PlanRequest>();
  CLI::App& command =
      *app.add_subcommand("plan", "Find the best layout, and show its time and memory; it needs no data or GPU");
  add_config(command, request->config);
  command.get_option("CONFIG")->required(false);
  CLI::Option* gpu = add_cluster(command, *request);
  CLI::Option* measure =
      command
          .add_option(
              "--measure", request->measure,
              "Time this machine, write FILE.json (default: machine.json), and plan with it; under mpirun, time "
              "the links too")
          ->expected(0, 1)
          ->type_name("FILE.json")
          ->excludes(gpu);
  command
      .add_option("--write-machine", request->machine_file,
                  "Write the built-in description of --gpu, or of a CPU, as a file to edit")
      ->type_name("FILE.json")
      ->excludes(measure);
  command.add_option("--svg", request->svg, "Draw the schedule")->type_name("FILE");
  command.add_option("--trace", request->trace, "Write the predicted step as a Chrome trace")->type_name("FILE");
  CLI::Option* json = add_json(command, request->json);
  command.add_flag("--candidates", request->candidates, "Add the runners-up to the JSON")->needs(json);
  command.callback([&command, request] {
    if (command.count("--measure") > 0) settle_measure(*request);
  });
  return {command, [request] { return run_plan(*request); }};
}

}  // namespace cinch::cli
