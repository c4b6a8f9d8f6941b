#include "tools/analyze/depth/findings.h"

#include <algorithm>

#include "core/text.h"
#include "io/file/json.h"

namespace cinch::tools::depth {
namespace {

using io::Json;

constexpr int kVersion = 1;

// The library writes NaN and infinity as null.
Json json_of(const Figure& figure) {
  if (figure.key == "first" || figure.key == "block") return std::llround(figure.values[0]);
  if (figure.dims.empty()) return figure.values[0];
  if (figure.dims.size() == 1) return figure.values;
  Json rows = Json::array();
  for (auto at = figure.values.begin(); at != figure.values.end(); at += figure.dims[1]) {
    rows.push_back(std::vector(at, at + figure.dims[1]));
  }
  return rows;
}

std::string range_of(const Figure& figure) {
  std::vector<double> known = figure.values;
  std::erase_if(known, [](double value) { return !std::isfinite(value); });
  if (known.empty()) return "undefined";
  if (figure.dims.empty()) return fmt::format("{:.4g}", known[0]);
  const auto [least, most] = std::minmax_element(known.begin(), known.end());
  return fmt::format("{:.3g} to {:.3g}", *least, *most);
}

std::string summary_of(const Finding& finding) {
  if (finding.figures.empty()) return with_prefix(finding.flops, "FLOP") + ", about " + as_duration(finding.seconds);
  std::vector<std::string> parts;
  for (const Figure& figure : finding.figures) {
    if (figure.key == "first" || figure.key == "threshold") continue;
    parts.push_back((figure.key == "matrix" ? "pairs" : figure.key) + " " + range_of(figure));
    if (figure.key == "share")
      parts.back() += fmt::format(" (of late pairs, above {})", finding.find("threshold")->values[0]);
  }
  return join(parts, ", ");
}

}  // namespace

const Figure* Finding::find(std::string_view key) const {
  const auto found = std::find_if(figures.begin(), figures.end(), [&](const Figure& one) { return one.key == key; });
  return found == figures.end() ? nullptr : &*found;
}

std::string findings_json(const Findings& findings) {
  Json json;
  json["format"] = "cinch-analysis";
  json["version"] = kVersion;
  Json& model = json["model"];
  model["path"] = findings.path;
  model["step"] = findings.step ? Json(*findings.step) : Json();
  model["residual"] = findings.model.residual;
  model["layers"] = findings.model.layers();
  model["width"] = findings.model.width;
  model["widths"] = findings.model.widths;
  model["experts"] = findings.model.experts;
  json["data"] = findings.data;
  json["seed"] = findings.seed;
  json["device"] = findings.device;
  json["precision"] = findings.precision;
  for (const Finding& finding : findings.all) {
    Json& one = json["analyses"][finding.name];
    one["windows"] = finding.starts.size();
    one["length"] = finding.length;
    one["starts"] = finding.starts;
    one["flops"] = finding.flops;
    one["seconds"] = finding.seconds;
    for (const Figure& figure : finding.figures) one[figure.key] = json_of(figure);
  }
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string findings_text(const Findings& findings) {
  std::string text;
  for (const Finding& finding : findings.all) {
    text += fmt::format("{:<12}{:>5} x {:<6}{}\n", finding.name, finding.starts.size(), finding.length,
                        summary_of(finding));
  }
  return text;
}

}  // namespace cinch::tools::depth
