#include <CLI/CLI.hpp>
#include <algorithm>

#include "cli/analyze.h"
#include "cli/checkpoints.h"
#include "cli/convert.h"
#include "cli/eval.h"
#include "cli/manual.h"
#include "cli/report.h"
#include "core/error.h"
#include "core/text.h"
#include "device/cpu/machine.h"
#include "launch/commands.h"
#include "launch/job.h"
#include "launch/tasks.h"
#include "parallel/plan/layout.h"
#include "parallel/plan/machine.h"
#include "tools/doctor/doctor.h"
#include "tools/generate/generate.h"
#include "tools/prepare/command.h"
#include "tools/sweep/command.h"
#include "train/train.h"

namespace cinch::launch {
namespace {

struct Arguments {
  ConfigArguments config;
  PlanArguments plan;
  ReportArguments report;
  AnalyzeArguments analyze;
  ReshardArguments reshard;
  GrowArguments grow;
  InspectArguments inspect;
  EvalArguments eval;
  JobArguments job;
  SweepArguments sweep;
  ShapeArguments shape;
  tools::convert::ImportRequest to_import;
  tools::convert::ExportRequest to_export;
  DataArguments data;
  std::string device = "auto";
  GenerateArguments generate;
};

CLI::App* add_config_command(CLI::App& app, const char* name, const char* summary, ConfigArguments& arguments) {
  CLI::App* command = app.add_subcommand(name, summary);
  command->add_option("CONFIG", arguments.config, "A YAML file, or a preset such as demo, 200m or 2b")
      ->required()
      ->type_name("");
  command->add_option("OVERRIDES", arguments.overrides, "key=value, such as train.steps=100; null removes a key")
      ->type_name("");
  return command;
}

void declare_plan(CLI::App& app, PlanArguments& arguments) {
  CLI::App* plan = add_config_command(
      app, "plan", "Find the best layout, and show its time and memory; it needs no data or GPU", arguments.config);
  plan->get_option("CONFIG")->required(false);
  plan->add_option("--ranks,--gpus", arguments.ranks, "Plan for this many ranks (default: one replica)")
      ->check(CLI::Range(1, parallel::kMaxRanks));
  std::vector<std::string> cards = parallel::built_in_machines();
  std::erase(cards, "cpu");
  CLI::Option* gpu = plan->add_option("--gpu", arguments.gpu, "Plan for this card, from any machine")
                         ->transform(CLI::IsMember(cards, CLI::ignore_case));
  plan->add_option("--gpus-per-node", arguments.gpus_per_node,
                   "The ranks on each node (default: 8 GPUs, or all CPU ranks)")
      ->check(CLI::Range(1, parallel::kMaxRanks));
  plan->add_option("--measure", arguments.measure,
                   "Time this machine, write FILE.json (default: machine.json), and plan with it; under mpirun, time "
                   "the links too")
      ->expected(0, 1)
      ->type_name("FILE.json")
      ->excludes(gpu);
  plan->add_option("--svg", arguments.svg, "Draw the schedule")->type_name("FILE");
  plan->add_option("--trace", arguments.trace, "Write the predicted step as a Chrome trace")->type_name("FILE");
  CLI::Option* json = plan->add_flag("--json", arguments.json, "Print one JSON value");
  plan->add_flag("--candidates", arguments.candidates, "Add the runners-up to it")->needs(json);
}

// The word after --measure is its file only if it looks like one.
void settle_measure(PlanArguments& arguments) {
  std::string& word = arguments.measure;
  ConfigArguments& config = arguments.config;
  const auto is_override = [](const std::string& text) { return text.find('=') != std::string::npos; };
  const bool is_file = word.ends_with(".json") && !is_override(word);
  if (is_override(config.config)) config.overrides.insert(config.overrides.begin(), std::exchange(config.config, ""));
  if (is_file) return;
  if (is_override(word)) {
    config.overrides.push_back(word);
  } else if (config.config.empty()) {
    config.config = word;
  } else if (!word.empty()) {
    throw InputError("--measure {}: the file's name must end in .json", printable(word));
  }
  word = "machine.json";
}

void declare(CLI::App& app, Arguments& arguments) {
  app.set_version_flag("--version", "cinch " CINCH_VERSION);
  app.require_subcommand(1);
  add_config_command(app, "train", "Train, or carry on from the run's newest checkpoint; under mpirun, on all ranks",
                     arguments.config);
  declare_plan(app, arguments.plan);
  declare_job_flags(
      *add_config_command(app, "job", "Write a script for Slurm, PBS, LSF or mpirun that sees a run through",
                          arguments.job.config),
      arguments.job);
  app.add_subcommand("doctor", "Check libraries, devices, links between ranks and numerics; under mpirun, on all ranks")
      ->add_option("DEVICE,--device", arguments.device, "auto, cpu or cuda; device=cuda will do too");
  declare_import(app, arguments.to_import);
  declare_export(app, arguments.to_export);
  declare_report(app, arguments.report);
  declare_data(app, arguments.data);
  declare_eval(app, arguments.eval);
  declare_analyze(app, arguments.analyze);
  declare_reshard(app, arguments.reshard);
  declare_grow(app, arguments.grow);
  declare_inspect(app, arguments.inspect);
  declare_generate(app, arguments.generate);
  declare_sweep(app, arguments.sweep);
  declare_shape(app, arguments.shape);
}

std::string usage_problem(CLI::App& app, const CLI::ParseError& error, int argc, char** argv) {
  if (!app.get_subcommands().empty()) {
    const CLI::App* chosen = app.get_subcommands().front();
    std::string command = chosen->get_name();
    for (const CLI::App* inner : chosen->get_subcommands()) command += " " + inner->get_name();
    const bool stray_flag = command == "train" && error.get_name() == "ExtrasError";
    return fmt::format("{}; {}see `cinch {} --help`", error.what(),
                       stray_flag ? "settings go without dashes, as optimizer.lr=1e-3; " : "", command);
  }
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  const std::string problem = argc < 2 ? "name a command" : fmt::format("there is no command '{}'", printable(argv[1]));
  return fmt::format("{}; the commands are {}. See `cinch --help`", problem, join(names, ", "));
}

// What a command for one process writes, if it does not only print.
std::filesystem::path output_of(const CLI::App& app, const Arguments& arguments) {
  if (app.got_subcommand("report")) return arguments.report.page;
  // Those of all other commands are empty.
  for (const std::string& output : {arguments.data.output, arguments.plan.svg, arguments.plan.trace,
                                    arguments.reshard.new_run, arguments.grow.request.new_run.string(),
                                    arguments.job.script, arguments.to_import.output, arguments.to_export.output}) {
    if (!output.empty()) return output;
  }
  return {};
}

int train_command(const ConfigArguments& arguments) {
  int status = 0;
  const int failure = on_all_ranks([&](distributed::World& world) {
    SettingsNode tree;
    distributed::together(world, [&] { tree = load(arguments); });
    status = train::train(tree, world, stderr);
  });
  return failure != 0 ? failure : status;
}

int doctor_command(const std::string& device) {
  return on_all_ranks([&](distributed::World& world) { tools::doctor(device, world, stdout); });
}

int run_alone(const CLI::App& app, const Arguments& arguments) {
  if (app.got_subcommand("data")) return data_command(app, arguments.data);
  if (app.got_subcommand("plan")) return plan_command(arguments.plan);
  if (app.got_subcommand("report")) return report_command(arguments.report);
  if (app.got_subcommand("reshard")) return reshard_command(arguments.reshard);
  if (app.got_subcommand("grow")) return grow_command(arguments.grow);
  if (app.got_subcommand("inspect")) return inspect_command(arguments.inspect);
  if (app.got_subcommand("generate")) return generate_command(arguments.generate);
  if (app.got_subcommand("job")) return job_command(arguments.job);
  if (app.got_subcommand("sweep")) return sweep_command(arguments.sweep);
  if (app.got_subcommand("shape")) return shape_command(arguments.shape);
  if (app.got_subcommand("import")) return import_command(arguments.to_import);
  return export_command(arguments.to_export);
}

int run(int argc, char** argv) {
  CLI::App app("Trains language models whose layers differ in width.", "cinch");
  Arguments arguments;
  declare(app, arguments);
  // For the installed man page and shell completion.
  if (const Keys words(argv + 1, argv + argc); argc > 1 && (words[0] == "--man" || words[0] == "--complete")) {
    const std::string text =
        words[0] == "--man" ? man_page(app) : join(completions(app, {words.begin() + 1, words.end()}), "\n");
    std::fputs((text.empty() || text.ends_with('\n') ? text : text + "\n").c_str(), stdout);
    return 0;
  }
  // `cinch help COMMAND` is `cinch COMMAND --help`.
  std::string help = "--help";
  if (argc > 1 && std::string_view(argv[1]) == "help") *std::rotate(argv + 1, argv + 2, argv + argc) = help.data();
  try {
    app.parse(argc, argv);
    if (app.get_subcommand("plan")->count("--measure") > 0) settle_measure(arguments.plan);
  } catch (const InputError& error) {
    return is_own_work({}) ? report(error) : 0;
  } catch (const CLI::ParseError& error) {
    // The other ranks leave quietly: a failing one could make the launcher kill the first before it has spoken.
    if (!is_own_work({})) return 0;
    return error.get_exit_code() == 0 ? app.exit(error)
                                      : report(InputError("{}", usage_problem(app, error, argc, argv)));
  }
  if (app.got_subcommand("train")) return train_command(arguments.config);
  if (app.got_subcommand("doctor"))
    return doctor_command(arguments.device.substr(arguments.device.starts_with("device=") ? 7 : 0));
  if (app.got_subcommand("eval")) return eval_command(arguments.eval);
  if (app.got_subcommand("analyze")) return analyze_command(arguments.analyze);
  if (!arguments.plan.measure.empty()) return plan_command(arguments.plan);
  return is_own_work(output_of(app, arguments)) ? run_alone(app, arguments) : 0;
}

}  // namespace
}  // namespace cinch::launch

int main(int argc, char** argv) {
  try {
    cinch::device::cpu::restart_unbound(argv);
    return cinch::launch::run(argc, argv);
  } catch (const std::exception& error) {
    return cinch::launch::report(error);
  }
}
