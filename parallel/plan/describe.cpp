#include "parallel/plan/describe.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "parallel/plan/program.h"

namespace cinch::parallel {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kPlanFormat = 1;

// The layers before a position.
double in_layers(const Plan& plan, int64_t position) {
  return static_cast<double>(std::clamp<int64_t>(position, 0, 2 * plan.model.layers())) / 2;
}

Json whole_or_half(double layers) {
  return layers == std::floor(layers) ? Json(static_cast<int64_t>(layers)) : Json(layers);
}

const char* precision(const Plan& plan) { return plan.execution.dtype == device::DType::BF16 ? "bf16" : "fp32"; }

int64_t stream_values(const Plan& plan) {
  int64_t values = 0;
  for (const Route& route : plan.routing.routes) values += route.values_per_token();
  return values;
}

// A bar chart with a column per half layer, or fewer for a deep model, over a ruler that marks the stages.
std::string picture(const Plan& plan) {
  constexpr int64_t kRows = 6;
  constexpr int64_t kMostColumns = 96;
  constexpr std::array kEighths{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  const std::vector<int64_t>& widths = plan.model.widths;
  const int64_t widest = *std::max_element(widths.begin(), widths.end());
  const int64_t halves = 2 * std::ssize(widths);
  const int64_t columns = std::min(kMostColumns, halves * std::max<int64_t>(1, 48 / halves));
  const auto position_at = [&](int64_t column) { return (2 * column + 1) * halves / (2 * columns); };

  std::string text;
  for (int64_t row = kRows - 1; row >= 0; --row) {
    std::string line = fmt::format("{:>8} ", row == kRows - 1 ? std::to_string(widest) : "");
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t height = ceil_div(widths[position_at(column) / 2] * kRows * 8, widest);
      line += kEighths.at(std::clamp<int64_t>(height - 8 * row, 0, 8));
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  if (plan.stages.size() == 1) return text;
  text += fmt::format("{:>8} ", "stage");
  for (int64_t column = 0, stage = 0, marked = -1; column < columns; ++column) {
    while (!plan.stages[stage].positions.contains(position_at(column))) ++stage;
    text += std::exchange(marked, stage) == stage ? "─" : std::to_string(stage % 10);
  }
  return text + "\n";
}

std::string width_list(const std::vector<int64_t>& widths) {
  if (std::all_of(widths.begin(), widths.end(), [&](int64_t width) { return width == widths[0]; })) {
    return fmt::format("{} in every layer", widths[0]);
  }
  std::string text;
  for (size_t layer = 0; layer < widths.size(); ++layer) {
    text += fmt::format("{}{}", layer == 0 ? "" : layer % 16 == 0 ? "\n         " : " ", widths[layer]);
  }
  return text;
}

std::string stage_row(const Plan& plan, int index, const std::vector<int64_t>& rank_bytes) {
  const Stage& stage = plan.stages[index];
  const double from = in_layers(plan, stage.positions.begin);
  const double to = in_layers(plan, stage.positions.end);
  std::vector<std::string> holds;
  if (index == 0) holds.emplace_back("embedding");
  if (from < to) holds.push_back(fmt::format("layers {} to {}", from, to));
  if (index + 1 == std::ssize(plan.stages)) holds.emplace_back("head");
  int64_t parameters = 0;
  int64_t bytes = 0;
  for (int rank = 0; rank < plan.layout.ranks(); ++rank) {
    if (!stage.places.contains(plan.place_of(rank))) continue;
    parameters = std::max(parameters, plan.holdings[plan.place_of(rank)].values);
    if (!rank_bytes.empty()) bytes = std::max(bytes, rank_bytes[rank]);
  }
  double heaviest = 0;
  for (const Stage& other : plan.stages) heaviest = std::max(heaviest, other.load());
  return fmt::format("{:>5}  {:<32} {:>6} {:>15} {:>11} {:>6.2f}\n", index, join(holds, ", "), stage.places.size(),
                     with_commas(parameters), rank_bytes.empty() ? "-" : as_bytes(bytes),
                     stage.load() / heaviest * plan.imbalance());
}

}  // namespace

std::vector<int64_t> rank_bytes(const Plan& plan, int64_t optimizer_states) {
  if (plan.model.experts > 0) return {};
  std::vector<int64_t> bytes(plan.layout.ranks());
  for (int rank = 0; rank < std::ssize(bytes); ++rank) {
    bytes[rank] = plan.replica_of(rank) == 0 ? make_rank_plan(plan, rank).bytes() : bytes[plan.place_of(rank)];
  }
  for (const Block& block : plan.blocks) {
    bytes[block.owner] += optimizer_states * device::aligned_values(block.box.size()) * device::kF32Bytes;
  }
  return bytes;
}

std::string plan_text(const Plan& plan, const std::vector<int64_t>& rank_bytes) {
  const model::ModelSettings& model = plan.model;
  std::string text = picture(plan);
  text += fmt::format("widths   {}\n", width_list(model.widths));
  text += fmt::format("model    {}; {}, reference width {}, vocabulary {}; {} per token\n",
                      counted(plan.parameter_count(), "parameter"), counted(model.layers(), "layer"), model.width,
                      with_commas(model.vocab), with_prefix(static_cast<double>(plan.flops_per_token), "FLOP"));
  text += fmt::format("step     {} of {}; each replica runs {} of {}\n", counted(plan.batch.sequences, "sequence"),
                      counted(plan.batch.sequence, "token"), counted(plan.micro_batches(), "micro-batch"),
                      plan.batch.micro_batch);
  text +=
      fmt::format("layout   {} on {} in {}: {} of {}{}\n\n", counted(plan.layout.ranks(), "rank"),
                  plan.execution.on_gpu ? "GPUs" : "CPUs", precision(plan), counted(plan.layout.replicas, "replica"),
                  counted(plan.layout.stages(), "stage"), plan.layout.stages() > 1 ? ", 1F1B" : "");
  text += fmt::format("{:>5}  {:<32} {:>6} {:>15} {:>11} {:>6}\n", "stage", "holds", "tensor", "parameters/rank",
                      "memory/rank", "work");
  for (int stage = 0; stage < std::ssize(plan.stages); ++stage) text += stage_row(plan, stage, rank_bytes);
  if (plan.stages.size() == 1) return text;
  return text + fmt::format(
                    "\nbalance  the heaviest stage has {:.3f} times the mean work; {} per token cross between stages\n",
                    plan.imbalance(), counted(stream_values(plan), "stream value"));
}

std::string plan_json(const Plan& plan, const std::vector<int64_t>& rank_bytes, const std::string& device) {
  Json stages = Json::array();
  for (const Stage& stage : plan.stages) {
    stages.push_back({{"from", whole_or_half(in_layers(plan, stage.positions.begin))},
                      {"to", whole_or_half(in_layers(plan, stage.positions.end))},
                      {"tensor", stage.places.size()},
                      {"forward_flops_per_token", stage.flops}});
  }
  std::vector<int64_t> held(plan.layout.ranks());
  for (int rank = 0; rank < std::ssize(held); ++rank) held[rank] = plan.holdings[plan.place_of(rank)].values;
  const Json json = {{"format", kPlanFormat},
                     {"widths", plan.model.widths},
                     {"parameters", plan.parameter_count()},
                     {"flops_per_token", plan.flops_per_token},
                     {"device", device},
                     {"precision", precision(plan)},
                     {"ranks", plan.layout.ranks()},
                     {"pipeline", plan.layout.stages()},
                     {"replicas", plan.layout.replicas},
                     {"schedule", "1f1b"},
                     {"micro_batches", plan.micro_batches()},
                     {"stages", std::move(stages)},
                     {"imbalance", plan.imbalance()},
                     {"stream_values_per_token", stream_values(plan)},
                     {"rank_parameters", held},
                     {"rank_memory_bytes", rank_bytes.empty() ? Json() : Json(rank_bytes)}};
  return json.dump(2) + "\n";
}

}  // namespace cinch::parallel
