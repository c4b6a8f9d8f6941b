#include <algorithm>

#include "cli/command.h"
#include "model/widths.h"
#include "tools/shape/command.h"

namespace cinch::cli {
namespace {

constexpr const char* kProfilesGroup = "To list width profiles";

void add_budget(CLI::App& command, const char* flag, std::optional<double>& budget, const char* help,
                const std::map<std::string, double>& units) {
  command.add_option(flag, budget, help)
      ->transform(CLI::AsNumberWithUnit(units).description(""))
      ->check([](const std::string& text) {
        const double value = std::strtod(text.c_str(), nullptr);
        return value > 0 && value < 1e30 ? "" : "must be a number above 0";
      })
      ->type_name("N");
}

void add_profile_flags(CLI::App& command, tools::ShapeRequest& request) {
  const size_t others = command.get_options().size();
  add_budget(command, "--flops", request.flops, "A budget of training FLOPs per token, as 12G",
             {{"k", 1e3},
              {"m", 1e6},
              {"g", 1e9},
              {"t", 1e12},
              {"kflop", 1e3},
              {"mflop", 1e6},
              {"gflop", 1e9},
              {"tflop", 1e12}});
  add_budget(command, "--seconds", request.seconds, "A budget for a step, as 3.5 or 80ms",
             {{"s", 1}, {"ms", 1e-3}, {"us", 1e-6}});
  add_budget(command, "--kv-bytes", request.kv_bytes, "A budget for one sequence's KV cache, as 512MiB or 1.5GB",
             {{"b", 1}, {"kb", 1e3}, {"mb", 1e6}, {"gb", 1e9}, {"kib", 1 << 10}, {"mib", 1 << 20}, {"gib", 1 << 30}});
  const auto add_list = [&](const char* flag, auto& values, const char* help) {
    return command.add_option(flag, values, help)->delimiter(',')->allow_extra_args(false);
  };
  Keys shapes = model::width_shapes();
  shapes.emplace_back("all");
  const auto is_share = [](const std::string& text) {
    const double value = std::strtod(text.c_str(), nullptr);
    return value > 0 && value < 1 ? "" : "each must be above 0 and below 1";
  };
  add_list("--profiles", request.shapes, "The shapes to compare with the constant width (default: all)")
      ->check(CLI::IsMember(shapes));
  add_list("--ratios", request.ratios, "The narrowest layer over the reference width (default: 0.3,0.6)")
      ->check(is_share);
  add_list("--waists", request.waists, "A bowtie's waist, as a share of the depth (default: 0.75)")->check(is_share);
  add_cluster(command, request);
  command.add_option("--svg", request.svg, "Draw the profiles and their frontier")->type_name("FILE");
  command.add_option("--sweep", request.sweep, "Write the sweep that trains them")->type_name("FILE.yaml");
  const std::vector<CLI::Option*> options = command.get_options();
  for (size_t i = others; i < options.size(); ++i) options[i]->group(kProfilesGroup);
}

}  // namespace

Command declare_shape(CLI::App& app) {
  const auto request = std::make_shared<tools::ShapeRequest>();
  CLI::App& command = *app.add_subcommand("shape", "Find the depth, width and width profiles that a budget allows");
  add_positional(command, "CONFIG", request->config.file,
                 "The model to reshape: a YAML file or a preset (default: depthbench)");
  add_positional(command, "OVERRIDES", request->config.overrides, "key=value, such as model.vocab=32000");
  const auto wish = [&](const char* flag, const char* key, const char* summary) {
    const auto add = [request, key](const std::string& text) { request->wishes.push_back(key + ("=" + text)); };
    return command.add_option_function<std::string>(flag, add, summary)->type_name("N");
  };
  CLI::Option* parameters = wish("--parameters", "shape.parameters", "A budget of parameters, as 400M, 1.6B or 4e8");
  wish("--backbone", "shape.backbone", "Instead: a budget for the layers alone")->excludes(parameters);
  CLI::Option* aspect = wish("--aspect", "shape.aspect", "Width over layers");
  command.add_option("--layers", request->depths, "Instead: the depth (default: the model's); several list profiles")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->type_name("N")
      ->excludes(aspect);
  wish("--quantum", "shape.quantum", "Widths are multiples of it (default: lcm(32, 2 heads))");
  add_json(command, request->json);
  add_profile_flags(command, *request);
  command.callback([&command, request] {
    const auto lists = [](const CLI::Option* one) { return one->get_group() == kProfilesGroup && one->count() > 0; };
    request->lists_profiles = request->depths.size() > 1 || std::ranges::any_of(command.get_options(), lists);
  });
  return {command, [request] {
            if (is_own_work(std::max(request->svg, request->sweep))) tools::shape_command(*request);
            return 0;
          }};
}

}  // namespace cinch::cli
