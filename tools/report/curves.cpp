#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cstdio>

#include "tools/charts/charts.h"
#include "tools/report/run.h"
#include "tools/report/sections.h"

// The runs' numbers, for page/curves.js to draw.
namespace cinch::tools {
namespace {

using io::Json;

// The most points of a curve. They bound the page's size, whatever the runs' lengths.
constexpr int64_t kFinePoints = 8192;
constexpr int64_t kCoarsePoints = 1024;
constexpr int64_t kLayerPoints = 256;

struct Bins {
  std::vector<double> step, mean, low, high;
};

// A curve of too many points is merged in bins of steps, which are the same for all runs, so that the noise of shared
// batches cancels in a difference. A value that is not finite spoils its bin's mean, and not its extremes.
Bins binned(const Curve& curve, int64_t most, int64_t longest) {
  const int64_t width = std::ssize(curve.steps) <= most ? 1 : (longest - 1) / most + 1;
  Bins bins;
  for (size_t first = 0, end = 0; first < curve.steps.size(); first = end) {
    double steps = 0, sum = 0, low = NAN, high = NAN;
    for (; end < curve.steps.size() && (curve.steps[end] - 1) / width == (curve.steps[first] - 1) / width; ++end) {
      steps += static_cast<double>(curve.steps[end]);
      sum += curve.values[end];
      low = std::fmin(low, curve.values[end]);
      high = std::fmax(high, curve.values[end]);
    }
    bins.step.push_back(steps / static_cast<double>(end - first));
    bins.mean.push_back(sum / static_cast<double>(end - first));
    bins.low.push_back(low);
    bins.high.push_back(high);
  }
  return bins;
}

// Text, as JSON's own numbers would have 17 digits, and no NaN.
std::string packed(const std::vector<double>& values, int digits) {
  return fmt::format("{:.{}g}", fmt::join(values, " "), digits);
}

Json data_of(const Run& run, size_t index, int64_t longest) {
  Json curves = Json::object();
  for (const auto& [key, curve] : run.curves) {
    const bool is_axis = key == "tokens" || key == "seconds";
    const Bins bins = binned(curve, key == "loss" || key == "grad_norm" ? kFinePoints : kCoarsePoints, longest);
    Json& own = curves[key] = {{"step", packed(bins.step, 12)}, {"mean", packed(bins.mean, is_axis ? 12 : 6)}};
    if (is_axis || bins.step.size() == curve.steps.size()) continue;
    own["low"] = packed(bins.low, 4);
    own["high"] = packed(bins.high, 4);
  }
  Json norms = Json::object();
  for (const auto& [kind, parts] : run.norms) {
    // Parts nearly always have the same steps, which are then given once.
    const std::vector<int64_t>* steps = nullptr;
    for (const auto& [part, curve] : parts) {
      const Bins bins = binned(curve, kLayerPoints, longest);
      Json own{{"part", part}, {"high", packed(bins.high, 4)}};
      if (steps == nullptr || *steps != curve.steps) own["step"] = packed(bins.step, 12);
      steps = &curve.steps;
      norms[kind].push_back(std::move(own));
    }
  }
  return {{"name", run.name},
          {"color", color_of(index)},
          {"dashes", dashes_of(index)},
          {"trunk", io::or_null(run.trunk)},
          {"validatesAsTrunk", run.validates_as_trunk},
          {"twin", io::or_null(run.twin)},
          {"fork", std::max<int64_t>(0, run.first_step - 1)},
          {"lastStep", run.last_step},
          {"flopsPerToken", run.flops_per_token},
          {"widths", run.widths},
          {"curves", std::move(curves)},
          {"norms", std::move(norms)}};
}

}  // namespace

std::string interactive_curves(const std::vector<Run>& runs) {
  if (kDygraphs.empty()) {
    constexpr const char* kMissing =
        "the runs' curves are left out, as this cinch was built without dygraphs; install libjs-dygraphs, or give "
        "cmake -DCINCH_DYGRAPHS=dygraph.min.js, and build again";
    std::fprintf(stderr, "warning: %s\n", kMissing);
    return element("aside", kMissing);
  }
  const int64_t longest = std::ranges::max_element(runs, {}, &Run::last_step)->last_step;
  Json data = Json::array();
  for (const Run& run : runs) data.push_back(data_of(run, data.size(), longest));
  // Without a "<", no name can end the element.
  const std::string json =
      boost::replace_all_copy(data.dump(-1, ' ', false, Json::error_handler_t::replace), "<", "\\u003c");
  return fmt::format(
      "{}<script type=\"application/json\" id=\"runs\">{}</script>\n<script>{}</script>\n<script>\n{}</script>\n",
      kCurvesHtml, json, kDygraphs, kCurvesScript);
}

}  // namespace cinch::tools
