#include "tools/plan/plan.h"

#include <algorithm>
#include <csignal>
#include <cstdio>

#include "core/output.h"
#include "core/text.h"
#include "core/yaml.h"
#include "device/cpu/isa.h"
#include "io/file/atomic_output.h"
#include "parallel/view/view.h"
#include "tools/charts/charts.h"
#include "train/setup/device.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

namespace fs = std::filesystem;

// What tells the picture and a machine from other programs' files.
constexpr const char* kScheduleSvgMark = "<!-- cinch plan -->";
constexpr const char* kMachineMark = R"("cinch_machine_format":)";

std::string schedule_svg(const parallel::Plan& plan) {
  // After the three parts of a pass.
  constexpr int kUpdate = 3;
  constexpr int kVocabulary = 4;
  const parallel::Layout& layout = plan.layout;
  const parallel::Simulation& step = plan.simulation;
  Timeline timeline{
      .title = fmt::format("{}: a simulated step of {}, {:.1f}% idle{}", summary(layout), with_seconds(step.seconds),
                           100 * step.bubble, layout.chunks > 1 ? "; every other stage is pale" : ""),
      .kinds = {"forward", "backward", "weight gradients", "update", "vocabulary"},
      .width = std::clamp(36.0 * layout.chunks * (plan.micro_batches() + layout.pipeline()), 1400.0, 30000.0)};
  for (const auto& rank : step.pipeline_ranks) {
    const Timeline::Span reduce{rank.end, rank.agreed, kUpdate, false, "reduce the gradients"};
    const Timeline::Span update{rank.agreed, rank.updated, kUpdate, false, "update"};
    timeline.lanes.push_back({fmt::format("PP rank {}", timeline.lanes.size()), {reduce, update}});
  }
  for (const parallel::Event& pass : step.passes) {
    if (pass.end <= pass.start) continue;
    const parallel::Stage& stage = plan.stages[pass.index];
    const bool has_layers = stage.kind == parallel::Stage::Kind::Layers;
    timeline.lanes[stage.pipeline_rank].second.push_back(
        {pass.start, pass.end, has_layers ? static_cast<int>(pass.part) : kVocabulary,
         has_layers && stage.number / layout.pipeline() % 2 == 1, name_of(plan, pass), std::to_string(pass.micro)});
  }
  std::string svg = svg_of(timeline);
  return svg.insert(svg.find('>') + 1, kScheduleSvgMark);
}

// `auto` means the device that the description of the machine is of, and without one what this machine has.
train::DeviceKind device_for(const SettingsNode& tree) {
  Settings settings(tree, train::RunSettings::keys());
  const auto machine = train::MachineSettings::read(settings, tree);
  if (!machine.file.empty())
    return train::read_machine(machine.file).on_gpu ? train::DeviceKind::Cuda : train::DeviceKind::Cpu;
  if (machine.name.empty()) return train::likely_device();
  return machine.name == "cpu" ? train::DeviceKind::Cpu : train::DeviceKind::Cuda;
}

}  // namespace

SettingsNode load_for_plan(const PlannedJob& request) {
  train::ConfigSource config = request.config;
  if (!request.gpu.empty()) {
    const SettingsNode given = train::with({}, config.overrides);
    if (const SettingsNode* own = given.find("parallel.machine"); own != nullptr && own->text != request.gpu)
      throw InputError("both --gpu {} and parallel.machine={} describe the machine; keep one", request.gpu,
                       printable(own->text));
    config.overrides.insert(config.overrides.end(), {"device=cuda", "parallel.machine=" + request.gpu});
  }
  if (request.gpus_per_node > 0)
    config.overrides.push_back(fmt::format("parallel.ranks_per_node={}", request.gpus_per_node));
  return config.file.empty() ? train::with({}, config.overrides) : train::load_run_config(config);
}

train::RunSettings read_for_plan(const PlannedJob& request, const SettingsNode& tree) {
  const bool is_open = train::EarlySettings::read(tree).device == train::DeviceKind::Auto;
  return train::RunSettings::read(is_open ? train::with_device(tree, device_for(tree)) : tree,
                                  train::ranks_with_gpus(request.gpu, request.ranks), train::Purpose::Plan);
}

MachineSurvey survey_machine(const PlanRequest& request, distributed::World& world) {
  train::DeviceKind device{};
  bool bf16 = device::cpu::has_bf16();
  distributed::together(world, [&] {
    const SettingsNode tree = load_for_plan(request);
    device = train::EarlySettings::read(tree).device;
    if (!request.config.file.empty()) {
      const train::RunSettings run = train::RunSettings::read(
          train::with_device(tree, device == train::DeviceKind::Auto ? train::likely_device() : device), request.ranks,
          train::Purpose::Plan);
      bf16 = bf16 || run.execution.dtype == device::DType::BF16;
    }
    if (world.rank() == 0) io::check_replaceable("--measure", request.measure, kMachineMark);
  });
  train::Device opened = train::open_device(device, false, world);
  MachineSurvey survey = survey_links(opened, world);
  opened.use_threads(world.rank(), 0);
  if (world.size() > 1) survey_kinds(opened, world, survey);
  survey.bf16 = bf16;
  return survey;
}

void write_machine(const PlanRequest& request, MachineSurvey& survey) {
  std::fprintf(stderr, "timing the ops of %s; this takes about a minute, and the machine should be idle\n",
               survey.machine.name.c_str());
  measure_speeds(survey);
  survey.machine.kinds = survey.kinds;
  int first = 0;
  for (const parallel::Machine& kind : survey.kinds) {
    fmt::print(stderr, "{} from rank {} on: {}, at {:.2f} times that speed\n", counted(kind.ranks, "rank"), first,
               kind.name, kind.relative_speed);
    first += kind.ranks;
  }
  io::write_atomically(request.measure, parallel::machine_json(survey.machine));
  std::fprintf(stderr, "wrote %s; pass it as parallel.machine. %s\n", request.measure.c_str(),
               survey.timed_between && survey.timed_inside ? "Links inside and between nodes are measured"
               : survey.timed_between                      ? "Links inside a node are assumed"
               : survey.timed_inside                       ? "Links between nodes are assumed"
                                     : "Its links are assumed; measure under mpirun to time them");
}

// An edited file bears the same mark, so this replaces nothing.
void write_built_in_machine(const PlanRequest& request) {
  parallel::Machine machine = *parallel::built_in_machine(request.gpu.empty() ? "cpu" : request.gpu);
  if (!machine.kinds.empty())
    throw InputError("--write-machine takes one GPU, not the list {}; write one, and add `kinds` to it", request.gpu);
  if (io::is_present(request.machine_file))
    throw InputError("--write-machine: {} exists; delete it, or name another file", request.machine_file);
  io::check_replaceable("--write-machine", request.machine_file, kMachineMark);
  if (request.gpus_per_node > 0) machine.ranks_per_node = request.gpus_per_node;
  io::write_atomically(request.machine_file, parallel::machine_json(machine));
  fmt::print(stderr, "wrote {}; edit it, and pass it as parallel.machine\n", request.machine_file);
}

void plan_command(const PlanRequest& request) {
  std::signal(SIGXFSZ, SIG_IGN);
  if (request.config.file.empty()) throw InputError("CONFIG is required; see `cinch plan --help`");
  if (!request.svg.empty() && request.svg == request.trace)
    throw InputError("--svg and --trace both name {}; give each a file", request.svg);
  if (!request.svg.empty()) io::check_replaceable("--svg", request.svg, kScheduleSvgMark);
  if (!request.trace.empty()) io::check_replaceable("--trace", request.trace, parallel::kPredictedTraceMark);
  SettingsNode tree = load_for_plan(request);
  if (!request.measure.empty())
    tree = train::with(tree, {"parallel.machine=" + quote_yaml(fs::absolute(request.measure))});
  const train::RunSettings run = read_for_plan(request, tree);
  parallel::Choice choice = run.choose();
  if (request.candidates || !request.json) parallel::complete_rivals(run.request, choice);
  const parallel::Plan& plan = choice.plan;
  const std::vector<int64_t> bytes = choice.rank_bytes.empty() ? parallel::rank_bytes(plan) : choice.rank_bytes;
  choice.candidates.front().bytes = static_cast<double>(std::ranges::max(bytes));
  if (!request.svg.empty()) io::write_atomically(request.svg, schedule_svg(plan));
  if (!request.trace.empty()) io::write_atomically(request.trace, parallel::chrome_trace(plan));
  if (!request.candidates && request.json) choice.candidates.clear();
  print(request.json ? parallel::plan_json(plan, bytes, train::device_name(run.loop.device), choice.candidates)
                     : parallel::choice_text(choice, bytes, run.loop.steps),
        "the plan");
}

}  // namespace cinch::tools
