#include <algorithm>
#include <csignal>
#include <cstdio>

#include "core/output.h"
#include "core/text.h"
#include "core/yaml.h"
#include "device/cpu/isa.h"
#include "distributed/launcher.h"
#include "io/file/replace.h"
#include "launch/commands.h"
#include "parallel/view/view.h"
#include "tools/plan/measure.h"
#include "train/settings.h"
#include "train/setup/device.h"

namespace cinch::launch {
namespace {

namespace fs = std::filesystem;

SettingsNode load_for_plan(const PlanArguments& arguments) {
  ConfigArguments config = arguments.config;
  if (!arguments.gpu.empty()) {
    config.overrides.insert(config.overrides.end(), {"device=cuda", "parallel.machine=" + arguments.gpu});
  }
  if (arguments.gpus_per_node > 0)
    config.overrides.push_back(fmt::format("parallel.ranks_per_node={}", arguments.gpus_per_node));
  return config.config.empty() ? train::with({}, config.overrides) : load(config);
}

// The first rank goes on alone, once the others have left.
int measure(const PlanArguments& arguments) {
  train::Survey survey;
  const int status = on_all_ranks([&](distributed::World& world) {
    std::string device;
    bool bf16 = device::cpu::has_bf16();
    distributed::together(world, [&] {
      const SettingsNode tree = load_for_plan(arguments);
      device = train::EarlySettings::read(tree).device;
      if (!arguments.config.config.empty()) {
        const train::RunSettings run = train::RunSettings::read(
            train::with(tree, {"device=" + (device == "auto" ? train::likely_device() : device)}), arguments.ranks,
            train::Purpose::Plan);
        bf16 = bf16 || run.execution.dtype == device::DType::BF16;
      }
      if (world.rank() == 0) io::check_replaceable("--measure", arguments.measure, R"("cinch_machine_format":)");
    });
    survey = train::survey_links(device, world);
    survey.bf16 = bf16;
  });
  if (status != 0 || distributed::launch_info().rank != 0) return status;
  std::fprintf(stderr, "timing the ops of %s; this takes about a minute, and the machine should be idle\n",
               survey.machine.name.c_str());
  train::measure_speeds(survey);
  io::write_atomically(arguments.measure, parallel::machine_json(survey.machine));
  std::fprintf(stderr, "wrote %s; pass it as parallel.machine. %s\n", arguments.measure.c_str(),
               survey.timed_between && survey.timed_inside ? "Links inside and between nodes are measured"
               : survey.timed_between                      ? "Links inside a node are assumed"
               : survey.timed_inside                       ? "Links between nodes are assumed"
                                     : "Its links are assumed; measure under mpirun to time them");
  return 0;
}

// `auto` means the device that the description of the machine is of, and without one what this machine has.
std::string device_for(const SettingsNode& tree) {
  Settings settings(tree, train::RunSettings::keys());
  const auto machine = train::MachineSettings::read(settings);
  if (!machine.file.empty()) return train::read_machine(machine.file).on_gpu ? "cuda" : "cpu";
  if (machine.name.empty()) return train::likely_device();
  return machine.name == "cpu" ? "cpu" : "cuda";
}

void show_plan(const PlanArguments& arguments) {
  SettingsNode tree = load_for_plan(arguments);
  if (!arguments.measure.empty())
    tree = train::with(tree, {"parallel.machine=" + quote_yaml(fs::absolute(arguments.measure))});
  if (train::EarlySettings::read(tree).device == "auto") tree = train::with(tree, {"device=" + device_for(tree)});
  const auto run = train::RunSettings::read(tree, arguments.ranks, train::Purpose::Plan);
  parallel::Choice choice = run.choose();
  parallel::add_data_parallel(run.request, choice);
  const parallel::Plan& plan = choice.plan;
  const std::vector<int64_t> bytes = parallel::rank_bytes(plan);
  choice.candidates.front().bytes = static_cast<double>(*std::max_element(bytes.begin(), bytes.end()));
  if (!arguments.svg.empty()) io::write_atomically(arguments.svg, parallel::schedule_svg(plan));
  if (!arguments.trace.empty()) io::write_atomically(arguments.trace, parallel::chrome_trace(plan));
  if (!arguments.candidates && arguments.json) choice.candidates.clear();
  print(arguments.json ? parallel::plan_json(plan, bytes, run.loop.device, choice.candidates)
                       : parallel::choice_text(choice, bytes),
        "the plan");
}

}  // namespace

int plan_command(const PlanArguments& arguments) {
  std::signal(SIGXFSZ, SIG_IGN);
  if (!arguments.measure.empty()) {
    if (const int status = measure(arguments); status != 0) return status;
    if (distributed::launch_info().rank != 0) return 0;
  }
  if (arguments.config.config.empty()) {
    if (arguments.measure.empty()) throw InputError("CONFIG is required; see `cinch plan --help`");
    return 0;
  }
  if (!arguments.svg.empty() && arguments.svg == arguments.trace)
    throw InputError("--svg and --trace both name {}; give each a file", arguments.svg);
  if (!arguments.svg.empty()) io::check_replaceable("--svg", arguments.svg, parallel::kScheduleSvgMark);
  if (!arguments.trace.empty()) io::check_replaceable("--trace", arguments.trace, parallel::kPredictedTraceMark);
  show_plan(arguments);
  return 0;
}

}  // namespace cinch::launch
