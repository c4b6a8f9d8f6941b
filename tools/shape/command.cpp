#include "tools/shape/shape.h"

#include "core/error.h"
#include "core/text.h"
#include "tools/sweep/command.h"

namespace cinch::launch {

int shape_command(const ShapeArguments& arguments) {
  ConfigArguments config = arguments.config;
  if (config.config.find('=') < config.config.find('/')) {
    config.overrides.insert(config.overrides.begin(), std::exchange(config.config, ShapeArguments().config.config));
  }
  SettingsNode tree = load(config);
  apply_overrides(tree, arguments.wishes);
  if (tree.find("shape.parameters") == nullptr && tree.find("shape.backbone") == nullptr) {
    throw InputError("give a budget, as --parameters 400M or --backbone 300M; see `cinch shape --help`");
  }
  const tools::Shape shape = *tools::take_shape(tree, load_config(config.config));
  apply_overrides(tree, shape.overrides);
  check_scales(tree);
  const model::ModelSettings model = tools::read_model(tree);
  const tools::ParameterCount count = tools::count_parameters(model);
  const double aspect = static_cast<double>(shape.width) / static_cast<double>(shape.layers);
  if (arguments.json) {
    print_result(
        fmt::format(R"({{"layers": {}, "width": {}, "aspect": {}, "head_size": {}, "inner": {}, "parameters": {}, )"
                    R"("backbone_parameters": {}, "overrides": ["{}"]}})"
                    "\n",
                    shape.layers, shape.width, aspect, shape.head_size, shape.inner, count.total, count.backbone,
                    join(shape.overrides, R"(", ")")));
  } else {
    print_result(fmt::format("{} of width {}: aspect {:.1f}{}, inner size {}\n{} parameters, {} in the layers\n{}\n",
                             counted(shape.layers, "layer"), shape.width, aspect,
                             model.has_attention() ? fmt::format(", head size {}", shape.head_size) : "", shape.inner,
                             with_commas(count.total), with_commas(count.backbone), join(shape.overrides, " ")));
  }
  return 0;
}

}  // namespace cinch::launch
