#include "tools/shape/command.h"

#include <utility>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "io/file/atomic_output.h"
#include "tools/shape/costs.h"
#include "tools/shape/frontier.h"
#include "tools/shape/shape.h"

namespace cinch::tools {
namespace {

void print_shape(const ShapeRequest& request, SettingsNode tree) {
  if (!request.depths.empty()) tree = train::with(std::move(tree), {"model.layers=" + request.depths.front()});
  const Shape shape = *take_shape(tree, train::load_config(request.config.file));
  apply_overrides(tree, shape.overrides);
  train::check_scales(tree);
  const model::ModelSettings model = read_model(tree);
  const ParameterCount count = count_parameters(model);
  const double aspect = static_cast<double>(shape.width) / static_cast<double>(shape.layers);
  if (request.json) {
    print(fmt::format(R"({{"layers": {}, "width": {}, "aspect": {}, "head_size": {}, "inner": {}, "parameters": {}, )"
                      R"("backbone_parameters": {}, "overrides": ["{}"]}})"
                      "\n",
                      shape.layers, shape.width, aspect, shape.head_size, shape.inner, count.total, count.backbone,
                      join(shape.overrides, R"(", ")")),
          "the result");
  } else {
    print(fmt::format("{} of width {}: aspect {:.1f}{}, inner size {}\n{} parameters, {} in the layers\n{}\n",
                      counted(shape.layers, "layer"), shape.width, aspect,
                      model.has_attention() ? fmt::format(", head size {}", shape.head_size) : "", shape.inner,
                      with_commas(count.total), with_commas(count.backbone), join(shape.overrides, " ")),
          "the result");
  }
}

void print_frontier(const ShapeRequest& request, const SettingsNode& tree) {
  if (!request.svg.empty() && request.svg == request.sweep)
    throw InputError("--svg and --sweep both name {}; give each a file", request.svg);
  if (!request.svg.empty()) io::check_replaceable("--svg", request.svg, kFrontierSvgMark);
  if (!request.sweep.empty()) io::check_replaceable("--sweep", request.sweep, kFrontierSweepMark);
  for (const std::string& word : request.config.overrides) {
    if (!word.starts_with("model.widths") || word.starts_with("model.widths.quantum=") || word.ends_with("=null"))
      continue;
    throw InputError("{}: each profile sets its own widths; choose them with --profiles, --ratios and --waists",
                     printable(word));
  }
  const Frontier frontier = find_frontier(request, tree);
  for (const std::string& warning : frontier.warnings) fmt::print(stderr, "warning: {}\n", warning);
  if (!request.svg.empty()) io::write_atomically(request.svg, frontier_svg(frontier));
  if (!request.sweep.empty()) io::write_atomically(request.sweep, frontier_sweep(frontier));
  print(request.json ? frontier_json(frontier) : frontier_text(frontier), "the result");
  if (request.sweep.empty()) return;
  fmt::print(stderr, "wrote {}; `cinch sweep` trains it{}\n", request.sweep,
             frontier.ranks > 1 ? fmt::format(", with --ranks {} or --scheduler slurm", frontier.ranks) : "");
}

}  // namespace

void shape_command(const ShapeRequest& given) {
  ShapeRequest request = given;
  train::ConfigSource& config = request.config;
  if (config.file.find('=') < config.file.find('/'))
    config.overrides.insert(config.overrides.begin(), std::exchange(config.file, ""));
  if (config.file.empty()) config.file = kUsualShapeConfig;
  // The paths in it go into the sweep, whose runs must find them unchanged if it is written again from elsewhere.
  if (const std::filesystem::path file = config.file;
      !request.sweep.empty() && file.has_parent_path() && io::is_present(file)) {
    config.file = std::filesystem::canonical(file.parent_path()) / file.filename();
  }
  const SettingsNode tree = train::with(load_for_plan(request), request.wishes);
  if (tree.find("shape.parameters") == nullptr && tree.find("shape.backbone") == nullptr && !request.flops &&
      !request.seconds && !request.kv_bytes) {
    throw InputError(
        "give a budget: --parameters, --backbone, --flops, --seconds or --kv-bytes; see `cinch shape --help`");
  }
  request.lists_profiles ? print_frontier(request, tree) : print_shape(request, tree);
}

}  // namespace cinch::tools
