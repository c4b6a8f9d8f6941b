#include <utility>

#include "core/error.h"
#include "core/output.h"
#include "core/text.h"
#include "tools/shape/shape.h"

namespace cinch::tools {

void shape_command(const ShapeRequest& request) {
  train::ConfigSource config = request.config;
  if (config.file.find('=') < config.file.find('/')) {
    config.overrides.insert(config.overrides.begin(), std::exchange(config.file, kUsualShapeConfig));
  }
  SettingsNode tree = train::load_run_config(config);
  apply_overrides(tree, request.wishes);
  if (tree.find("shape.parameters") == nullptr && tree.find("shape.backbone") == nullptr) {
    throw InputError("give a budget, as --parameters 400M or --backbone 300M; see `cinch shape --help`");
  }
  const Shape shape = *take_shape(tree, train::load_config(config.file));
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

}  // namespace cinch::tools
