#include "core/transformed.h"
#include "tools/analyze/view.h"
#include "tools/charts/charts.h"
#include "tools/report/sections.h"

namespace cinch::tools {
namespace {

using io::Json;

// A matrix gives a heat map, and vectors give curves.
struct Drawing {
  std::string name;
  const char* analysis;
  const char* title;
  const char* x_label;
  const char* y_label;
  std::vector<std::pair<const char*, const char*>> keys;  // With their legends.
};

std::vector<Drawing> drawings() {
  return {
      {"angular", "angular", "Angular distance, over π", "later state", "state", {{"matrix", ""}}},
      {"causal", "causal", "Causal score", "layer that is affected", "layer that is skipped", {{"matrix", ""}}},
      {"permutation", "permutation", "Permutation score", "later layer", "layer", {{"matrix", ""}}},
      {"pruning", "pruning", "Layer pruning", "layer that is skipped", "rise in loss", {{"increase", ""}}},
      {"lens",
       "lens",
       "Logit lens",
       "state",
       "nats",
       {{"cross_entropy", "cross-entropy"}, {"kl", "KL from the final"}}},
      {"lens-top5", "lens", "Logit lens: the final top 5", "state", "share already in the top 5", {{"top5", ""}}},
      {"routing", "routing", "AttnRes routing weights", "source", "mixer", {{"weights", ""}}},
      {"mixing", "mixing", "Effective rank of the streams' mixing", "last sublayer", "first sublayer", {{"rank", ""}}},
      {"entropy",
       "entropy",
       "Matrix entropy",
       "state",
       "entropy",
       {{"entropy", "whole stream"}, {"written", "written part"}}},
      {"units",
       "units",
       "Use of the MLP's units",
       "layer",
       "share",
       {{"evenness", "evenness"}, {"participation", "participation ratio / units"}, {"idle", "idle"}}},
      {"experts", "units", "The experts' shares", "expert", "layer", {{"expert_shares", ""}}}};
}

std::string draw(const Drawing& drawing, const Json& found) {
  const Json& first = found.at(drawing.keys[0].first);
  if (!first.empty() && first.front().is_array()) {
    const auto rows = transformed(first, [](const Json& row) { return transformed(row, number_of); });
    return svg_of(HeatMap{drawing.title, drawing.x_label, drawing.y_label, rows});
  }
  LineChart chart{drawing.title, drawing.x_label, drawing.y_label};
  for (const auto& [key, legend] : drawing.keys) {
    if (!found.contains(key)) continue;  // An earlier release wrote the file.
    std::vector<Point>& points = chart.series.emplace_back(Series{legend}).points;
    for (const Json& value : found.at(key)) points.push_back({static_cast<double>(points.size()), number_of(value)});
  }
  return svg_of(chart);
}

}  // namespace

std::vector<Picture> analysis_pictures(const Json& json) {
  const Json& analyses = json.at("analyses");
  std::vector<Picture> pictures;
  for (const Drawing& drawing : drawings()) {
    const auto found = analyses.find(drawing.analysis);
    if (found != analyses.end() && found->contains(drawing.keys[0].first))
      pictures.push_back({drawing.name, draw(drawing, *found)});
  }
  return pictures;
}

std::vector<std::string> analysis_picture_names() { return transformed(drawings(), &Drawing::name); }

}  // namespace cinch::tools
