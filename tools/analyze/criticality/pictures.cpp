#include <algorithm>

#include "tools/analyze/view.h"
#include "tools/charts/charts.h"
#include "tools/report/sections.h"

namespace cinch::tools {
namespace {

using io::Json;

constexpr const char* kDepth = "depth, as the share τ of the channels";
constexpr const char* kPrefix = "criticality-";

// Curves of the rows. One without a finite point is left out.
class Plot {
 public:
  Plot(const Json& rows, const char* x_key, LineChart chart) : rows_(rows), x_key_(x_key), chart_(std::move(chart)) {}

  // With `root`, of the square roots.
  Plot& measured(const char* key, const char* legend, int color, bool root = false) {
    return add({.name = legend, .color = color}, [&](const Json& row) {
      if (!row.contains("measured")) return Point{.y = NAN};
      const double mean = number_in(row.at("measured").at(key), "mean");
      const double error = number_in(row.at("measured").at(key), "error");
      return root ? Point{0, std::sqrt(mean), error / 2 / std::sqrt(mean)} : Point{0, mean, error};
    });
  }
  Plot& predicted(const char* key, const char* legend, int color) {
    return add({.name = legend, .dashed = true, .color = color},
               [&](const Json& row) { return Point{.y = number_in(row.at("predicted"), key)}; });
  }
  // Back from the last row, by the predicted gains.
  Plot& predicted_gradient(int color) {
    const double all = number_in(rows_.at(rows_.size() - 1).at("predicted"), "product");
    return add({.name = "predicted", .dashed = true, .color = color},
               [&](const Json& row) { return Point{.y = std::sqrt(all / number_in(row.at("predicted"), "product"))}; });
  }

  void draw(const char* name, std::vector<Picture>& pictures) {
    if (chart_.series.empty()) return;
    chart_.log_y = chart_.log_y || (least_ > 0 && most_ > 100 * least_);
    pictures.push_back({std::string(kPrefix) + name, svg_of(chart_)});
  }

 private:
  Plot& add(Series series, const std::function<Point(const Json&)>& point_of) {
    for (const Json& row : rows_) {
      Point point = point_of(row);
      point.x = number_in(row, x_key_);
      if (!std::isfinite(point.y)) continue;
      least_ = std::min(least_, point.y);
      most_ = std::max(most_, point.y);
      series.points.push_back(point);
    }
    if (series.points.size() > 1 || (!series.dashed && !series.points.empty()))
      chart_.series.push_back(std::move(series));
    return *this;
  }

  const Json& rows_;
  const char* x_key_;
  LineChart chart_;
  double least_ = INFINITY, most_ = 0;
};

Picture check_picture(const Json& check) {
  const std::string axis = check.at("axis").get<std::string>();
  LineChart chart{.title = "Coordinate check: " + (axis == "both" ? "width and depth" : axis) +
                           (check.at("transfers").get<bool>() ? ", transfers" : ", does not transfer"),
                  .x_label = axis == "depth" ? "layers" : "width",
                  .y_label = "RMS change after " + count_cell(number_in(check, "steps")) + " steps",
                  .log_x = true,
                  .log_y = true};
  for (const auto& line : check.at("lines").items()) {
    std::vector<Point>& points = chart.series.emplace_back(Series{line.key()}).points;
    for (const Json& change : line.value().at("changes")) {
      points.push_back({number_in(check.at("sizes").at(points.size()), chart.x_label.c_str()),
                        number_in(change, "mean"), number_in(change, "error")});
    }
  }
  return {kPrefix + axis, svg_of(chart)};
}

}  // namespace

std::vector<Picture> criticality_pictures(const Json& json) {
  const Json& rows = json.at("rows");
  const bool is_stored = json.contains("method") && json.at("method").at("weights") == "stored";
  const bool is_exact = !rows.at(rows.size() - 1).at("predicted").at("variance").is_null();
  std::vector<Picture> pictures;
  Plot variance(rows, "tau", {"Variance of the stream", kDepth, "C, the mean square"});
  variance.measured("variance", "measured", 0);
  if (is_exact) {
    variance.predicted("variance", is_stored ? "at initialization" : "predicted", 1);
  } else {
    variance.predicted("least", is_stored ? "least at initialization" : "predicted least", 1)
        .predicted("most", is_stored ? "most at initialization" : "predicted most", 2);
  }
  variance.draw("variance", pictures);

  Plot gradient(
      rows, "tau",
      {.title = "Gradient by depth", .x_label = kDepth, .y_label = "norm, over that at the top", .log_y = true});
  Plot gains(rows, "tau", {"Susceptibilities", kDepth, "gain of one branch"});
  Plot fluctuation(rows, "inverse_widths", {"Fluctuation", "sum of 1 / width", "F"});
  gradient.measured("gradient", "measured", 0, true);
  gains.measured("perpendicular", "χ⊥", 0).measured("parallel", "χ∥", 2);
  if (!is_stored) {
    // The gains of single rows chain only where each row takes the whole stream of the one before.
    const auto chains = [&](const Json& row) { return row.at("width") == rows.at(0).at("width"); };
    if (!json.at("theory").at("plain").is_null() || std::ranges::all_of(rows, chains)) gradient.predicted_gradient(1);
    gains.predicted("perpendicular", "χ⊥ predicted", 0).predicted("parallel", "χ∥ predicted", 2);
    fluctuation.measured("fluctuation", "measured", 0)
        .predicted("fluctuation", json.at("model").at("kind") == "transformer" ? "predicted, of the MLPs" : "predicted",
                   1);
  }
  gradient.draw("gradient", pictures);
  gains.draw("susceptibilities", pictures);
  fluctuation.draw("fluctuation", pictures);
  Plot(rows, "tau", {"Cosine between tokens", kDepth, "mean cosine"})
      .measured("cosine", "", 0)
      .draw("cosine", pictures);
  for (const Json& check : json.value("coordinates", Json::array())) pictures.push_back(check_picture(check));
  return pictures;
}

std::vector<std::string> criticality_picture_names() {
  std::vector<std::string> names{"variance", "gradient", "susceptibilities", "fluctuation", "cosine", "width",
                                 "depth",    "both"};
  for (std::string& name : names) name.insert(0, kPrefix);
  return names;
}

}  // namespace cinch::tools
