#include "tools/analyze/depth/analysis_plan.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/parse_number.h"
#include "core/text.h"
#include "device/cpu/machine.h"

namespace cinch::tools::depth {
namespace {

constexpr int64_t kMostWindows = 65536;
constexpr int64_t kMostLength = 65536;

double later_flops(const ModelCosts& costs) {
  return std::accumulate(costs.flops_from.begin() + 1, costs.flops_from.end(), 0.0);
}

Cost of_one_pass(const ModelCosts& costs) { return {costs.flops_from[0]}; }
Cost of_states(const ModelCosts& costs) { return {costs.flops_from[0], costs.state_bytes}; }

Cost of_causal(const ModelCosts& costs) {
  const double last_two = costs.flops_from[std::max<int64_t>(0, costs.model.layers() - 2)];
  return {2 * costs.flops_from[0] - last_two + later_flops(costs), costs.state_bytes};
}

Cost of_permutation(const ModelCosts& costs) {
  double flops = costs.flops_from[0] + costs.head_flops;
  for (const auto& swap : possible_swaps(costs.model)) flops += costs.flops_from[swap.first] + costs.head_flops;
  return {flops};
}

Cost of_pruning(const ModelCosts& costs) {
  const auto passes = static_cast<double>(costs.model.layers() + 1);
  return {costs.flops_from[0] + later_flops(costs) + passes * costs.head_flops};
}

Cost of_lens(const ModelCosts& costs) {
  return {2 * costs.flops_from[0] + static_cast<double>(costs.model.layers() + 2) * costs.head_flops,
          static_cast<double>(3 * costs.model.vocab * device::kF32Bytes)};
}

// The cheapest come first, so that a run that is cut short has the most to show.
constexpr std::array kAnalyses{
    Analysis{"routing", routing_weights, of_one_pass, 16, 256, {}, &ModelCosts::weighs_sources},
    Analysis{"mixing", mixing_ranks, of_one_pass, 4, 256, {}, &ModelCosts::mixes_streams},
    Analysis{"units", unit_use, of_one_pass, 32, 512, 0.01},
    Analysis{"entropy", matrix_entropies, of_states, 8, 512},
    Analysis{"angular", angular_distances, of_states, 128, 512, 0.2},
    Analysis{"lens", logit_lens, of_lens, 32, 512},
    Analysis{"pruning", pruning_losses, of_pruning, 16, 256},
    Analysis{"causal", causal_scores, of_causal, 16, 256, 0.3},
    Analysis{"permutation", permutation_scores, of_permutation, 12, 256, 0.02}};

const Analysis& analysis_named(const char* flag, const std::string& name) {
  std::vector<std::string> names;
  for (const Analysis& analysis : kAnalyses) {
    if (analysis.name == name) return analysis;
    names.emplace_back(analysis.name);
  }
  throw InputError("{}: there is no analysis '{}'; they are {}", flag, printable(name), join(names, ", "));
}

// The last that names the analysis, or else the last that names none. It checks all the words.
template <typename Number>
std::optional<Number> value_for(const Analysis& analysis, const char* flag, const std::vector<std::string>& words,
                                Number least, Number most) {
  std::optional<Number> own;
  std::optional<Number> common;
  for (const std::string& word : words) {
    const size_t equals = word.find('=');
    const bool is_named = equals != std::string::npos;
    const bool is_own = is_named && analysis_named(flag, word.substr(0, equals)).run == analysis.run;
    const std::optional<Number> value = parse_number<Number>(word.substr(is_named ? equals + 1 : 0));
    const bool is_in_range = value && least <= *value && *value <= most;
    if (!is_in_range) {
      throw InputError("{} {}: give {} from {} to {}, alone or after an analysis and '='", flag, printable(word),
                       std::is_integral_v<Number> ? "a whole number" : "a number", least, most);
    }
    if (is_own || !is_named) (is_own ? own : common) = value;
  }
  return own ? own : common;
}

void check_names(const AnalyzeRequest& request, const ModelCosts& costs) {
  for (const std::string& name : request.only) {
    const Analysis& analysis = analysis_named("--only", name);
    if (analysis.needs == nullptr || costs.*analysis.needs) continue;
    throw InputError("--only {}: model.residual = {} has no {}; leave it out", name, costs.model.residual,
                     analysis.needs == &ModelCosts::weighs_sources ? "sources to weigh" : "streams to mix");
  }
  for (const std::string& word : request.thresholds) {
    const std::string name = word.substr(0, word.find('='));
    if (name != word && analysis_named("--threshold", name).threshold) continue;
    throw InputError("--threshold {}: write NAME=VALUE, for units, angular, causal or permutation", printable(word));
  }
}

void check_fits(const Analysis& analysis, const ModelCosts& costs, int64_t most_tokens) {
  if (analysis.length > most_tokens) {
    throw InputError("--length {} needs {}, and the data holds {}; lower it, or name more data", analysis.length,
                     counted(analysis.length + 1, "token"), with_commas(most_tokens + 1));
  }
  const auto bytes = static_cast<int64_t>(analysis.cost(costs).host_bytes) * analysis.length;
  const std::optional<int64_t> available = device::cpu::available_memory();
  if (bytes <= available.value_or(bytes)) return;
  throw InputError("{} needs {} of memory for a window of {}, and {} is free; lower --length", analysis.name,
                   as_bytes(bytes), counted(analysis.length, "token"), as_bytes(*available));
}

}  // namespace

ModelCosts::ModelCosts(const model::ModelSettings& settings, int64_t length)
    : model(settings), flops_from(settings.layers() + 1) {
  const model::UnitBuilder builder(model, {.tokens = length, .sequence = length});
  for (int64_t layer = model.layers() - 1; layer >= 0; --layer) {
    flops_from[layer] = flops_from[layer + 1];
    for (const auto& [unit, probes] : builder.layer(layer)) {
      flops_from[layer] += static_cast<double>(unit.flops);
      weighs_sources = weighs_sources || probes.source_weights.has_value();
      mixes_streams = mixes_streams || probes.mixing.has_value();
    }
  }
  head_flops = static_cast<double>(builder.head().front().unit.flops);
  const auto pieces = std::ssize(builder.state(0).front().probes.state);
  state_bytes = static_cast<double>((model.layers() + 1) * pieces * model::widest(model) * device::kF32Bytes);
}

std::vector<Analysis> choose_analyses(const AnalyzeRequest& request, const model::ModelSettings& model,
                                      int64_t sequence, int64_t most_tokens) {
  const ModelCosts costs(model, 1);
  check_names(request, costs);
  std::vector<Analysis> chosen;
  for (Analysis one : kAnalyses) {
    const bool applies = one.needs == nullptr || costs.*one.needs;
    if (request.only.empty() ? !applies : std::ranges::count(request.only, one.name) == 0) continue;
    one.windows = value_for<int64_t>(one, "--windows", request.windows, 1, kMostWindows).value_or(one.windows);
    one.length = value_for<int64_t>(one, "--length", request.lengths, 2, kMostLength)
                     .value_or(std::min({one.length, sequence, most_tokens}));
    if (const auto given = value_for<double>(one, "--threshold", request.thresholds, 0, 1e6)) one.threshold = given;
    check_fits(one, costs, most_tokens);
    one.flops = one.cost({model, one.length}).flops * static_cast<double>(one.windows * one.length);
    chosen.push_back(one);
  }
  return chosen;
}

}  // namespace cinch::tools::depth
