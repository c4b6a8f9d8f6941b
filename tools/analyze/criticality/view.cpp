#include <fmt/core.h>

#include <algorithm>

#include "core/table.h"
#include "core/text.h"
#include "tools/analyze/view.h"
#include "tools/report/sections.h"

namespace cinch::tools {
namespace {

using io::Json;
using Table = CriticalityView::Table;

std::string word(const Json& object, const char* key) { return object.at(key).get<std::string>(); }

std::string shown(double value) { return std::isnan(value) ? "-" : fmt::format("{:.4g}", value); }
std::string shown(const Json& object, const char* key) { return shown(number_in(object, key)); }

std::string range(double least, double most) {
  return shown(least) == shown(most) ? shown(least) : shown(least) + " to " + shown(most);
}
std::string range(const Json& pair) { return range(number_of(pair.at(0)), number_of(pair.at(1))); }

std::string with_error(const Json& estimate) {
  const double error = number_in(estimate, "error");
  return shown(estimate, "mean") + (error > 0 ? fmt::format(" ±{:.2g}", error) : "");
}

void describe_plain(const Json& plain, const Json& theory, std::vector<std::string>& lines) {
  const Json& critical = plain.at("critical");
  if (critical.is_null()) {
    lines.push_back(fmt::format("No initialization is critical at model.skip = {}.", shown(plain, "skip")));
  } else {
    const double kernel = number_in(critical, "kernel");
    lines.push_back(fmt::format(
        "Critical initialization: model.scaling.weight_variance={:.9g} model.scaling.bias_variance={:.9g}, at {}.",
        number_in(critical, "weight_variance"), number_in(critical, "bias_variance"),
        std::isnan(kernel) ? "any K" : fmt::format("K* = {:.9g}", kernel)));
  }
  if (!plain.at("best_ratio").is_null()) {
    lines.push_back(fmt::format("Best aspect ratio: r* = {} for nu = {} and {} outputs; this model has {}.",
                                shown(plain, "best_ratio"), shown(plain, "nu"), count_cell(number_in(plain, "outputs")),
                                shown(theory, "inverse_widths")));
  }
  lines.push_back(plain.at("best_skip").is_null()
                      ? "This activation has no prediction of the best residual weight."
                      : fmt::format("Best residual weight: model.skip={}.", shown(plain, "best_skip")));
}

std::string verdict(const Json& check) {
  std::vector<std::string> faults;
  for (const auto& line : check.at("lines").items()) {
    const double exponent = number_in(line.value(), "exponent");
    if (line.value().at("flat").get<bool>()) continue;
    faults.push_back(std::isnan(exponent) ? line.key() + " diverges"
                                          : fmt::format("{} changes as size^{:.2f}", line.key(), exponent));
  }
  const std::string axis = word(check, "axis") == "both" ? "width and depth" : word(check, "axis");
  if (check.at("transfers").get<bool>()) {
    return fmt::format("Across {}, the parametrization transfers: every change is flat.", axis);
  }
  if (faults.empty()) return fmt::format("Across {}, nothing moved; raise optimizer.lr.", axis);
  return fmt::format("Across {}, the parametrization does not transfer: {}.", axis, join(faults, ", "));
}

std::vector<std::string> summary_of(const Json& json) {
  const Json& model = json.at("model");
  const Json& theory = json.at("theory");
  const bool takes_attention = json.contains("method") && json.at("method").at("weights") == "drawn" &&
                               json.at("rows").at(0).contains("measured") && model.at("kind") == "transformer";
  std::vector<std::string> lines{
      fmt::format("A {}{} of width {}, with {} layers, {} and {} scaling.",
                  model.at("residual").is_null() ? "" : word(model, "residual") + " ", word(model, "kind"),
                  count_cell(number_in(model, "width")), count_cell(number_in(model, "layers")),
                  word(model, "activation"), word(model, "scaling")),
      fmt::format("Predicted{}: C(1)/C(0) = {}{}, and {} at a sum of 1/width of {}.",
                  takes_attention ? ", with attention as measured" : "", range(theory.at("growth")),
                  theory.at("regime").is_null() ? "" : " (" + word(theory, "regime") + ")",
                  theory.at("fluctuation").is_null() ? "no F" : "F = " + shown(theory, "fluctuation"),
                  shown(theory, "inverse_widths"))};
  if (!theory.at("plain").is_null()) describe_plain(theory.at("plain"), theory, lines);
  if (json.contains("tuning")) {
    lines.push_back(fmt::format("Tuned {} tensors into {}, and measured that afresh.",
                                count_cell(number_in(json.at("tuning"), "tensors")), word(json.at("tuning"), "file")));
  }
  if (json.contains("method")) {
    const Json& method = json.at("method");
    const double draws = number_in(method, "draws");
    const char* unit = word(method, "weights") != "stored" ? (draws == 1 ? "initialization" : "initializations")
                                                           : (draws == 1 ? "batch" : "batches");
    lines.push_back(fmt::format("Measured {}on {} x {} of {}; ± is one standard error.",
                                draws > 0 ? fmt::format("over {} {}, ", count_cell(draws), unit) : "",
                                count_cell(number_in(method, "windows")), count_cell(number_in(method, "length")),
                                word(method, "data")));
  }
  for (const Json& check : json.value("coordinates", Json::array())) lines.push_back(verdict(check));
  return lines;
}

Table branch_table(const Json& branches) {
  Table table{"Branches", {{"branch", "K", "alpha", "diffusion rate c"}}};
  for (const Json& one : branches) {
    table.rows.push_back(
        {word(one, "kind"), count_cell(number_in(one, "channels")), shown(one, "alpha"), shown(one, "diffusion_rate")});
  }
  return table;
}

Table group_table(const Json& groups) {
  Table table{"Groups of tensors, at the peak learning rate", {{"group", "optimizer", "std", "lr", "eps", "decay"}}};
  for (const auto& group : groups.items()) {
    Cells& cells = table.rows.emplace_back(Cells{group.key(), word(group.value(), "optimizer")});
    for (const char* key : {"std", "rate", "eps", "decay"}) cells.push_back(range(group.value().at(key)));
  }
  return table;
}

// A key with "m." is a measurement's, one with "p." a prediction's, and any other the row's own.
Table row_table(const char* caption, const Json& rows,
                const std::vector<std::pair<const char*, std::string>>& columns) {
  Table table{caption, {{"after"}}};
  for (const Json& row : rows) table.rows.push_back({word(row, "name")});
  for (const auto& [heading, key] : columns) {
    Cells cells{heading};
    for (const Json& row : rows) {
      const Json& predicted = row.at("predicted");
      const bool is_count = key == "width" || key == "channels";
      cells.push_back(key == "p.variance"     ? range(number_in(predicted, "least"), number_in(predicted, "most"))
                      : key.starts_with("p.") ? shown(predicted, key.c_str() + 2)
                      : key.starts_with("m.") ? with_error(row.at("measured").at(key.substr(2)))
                      : !is_count             ? shown(row, key.c_str())
                      : row.at(key) == 0      ? "-"
                                              : count_cell(number_in(row, key.c_str())));
    }
    if (std::ranges::count(cells, "-") == std::ssize(rows)) continue;
    for (size_t i = 0; i < cells.size(); ++i) table.rows[i].push_back(cells[i]);
  }
  return table;
}

std::vector<Table> depth_tables(const Json& json) {
  const Json& rows = json.at("rows");
  if (!rows.at(0).contains("measured")) {
    return {row_table("Predicted, by depth", rows,
                      {{"width", "width"},
                       {"M", "channels"},
                       {"tau", "tau"},
                       {"ms(R)", "p.added"},
                       {"C", "p.variance"},
                       {"chi_par", "p.parallel"},
                       {"chi_perp", "p.perpendicular"},
                       {"F", "p.fluctuation"}})};
  }
  if (json.at("method").at("weights") == "stored") {
    return {row_table("Measured, by depth", rows,
                      {{"width", "width"},
                       {"tau", "tau"},
                       {"ms(R)", "m.added"},
                       {"C", "m.variance"},
                       {"at initialization", "p.variance"},
                       {"chi_par", "m.parallel"},
                       {"chi_perp", "m.perpendicular"},
                       {"product", "m.product"},
                       {"cosine", "m.cosine"}})};
  }
  return {row_table("Variance, by depth", rows,
                    {{"width", "width"},
                     {"M", "channels"},
                     {"tau", "tau"},
                     {"ms(R)", "m.added"},
                     {"target", "target"},
                     {"predicted", "p.added"},
                     {"C", "m.variance"},
                     {"predicted", "p.variance"},
                     {"cosine", "m.cosine"}}),
          row_table("Susceptibilities and fluctuation, by depth", rows,
                    {{"chi_par", "m.parallel"},
                     {"predicted", "p.parallel"},
                     {"chi_perp", "m.perpendicular"},
                     {"predicted", "p.perpendicular"},
                     {"product", "m.product"},
                     {"F", "m.fluctuation"},
                     {"predicted", "p.fluctuation"}})};
}

Table check_table(const Json& check) {
  Table table{fmt::format("Coordinate check ({}): RMS change after {} steps at the learning rate {}, over {}",
                          word(check, "axis"), count_cell(number_in(check, "steps")), shown(check, "rate"),
                          counted(check.at("draws").get<int64_t>(), "initialization")),
              {{"width x layers"}}};
  for (const Json& size : check.at("sizes")) {
    table.rows[0].push_back(count_cell(number_in(size, "width")) + " x " + count_cell(number_in(size, "layers")));
  }
  table.rows[0].emplace_back("most / least");
  for (const auto& line : check.at("lines").items()) {
    Cells& cells = table.rows.emplace_back(Cells{line.key()});
    for (const Json& change : line.value().at("changes")) cells.push_back(with_error(change));
    cells.push_back(shown(line.value(), "spread"));
  }
  return table;
}

}  // namespace

CriticalityView criticality_view(const Json& json) {
  const Json& model = json.at("model");
  CriticalityView view{.title = "Criticality of " + word(model, "path"),
                       .summary = summary_of(json),
                       .notes = json.at("notes").get<std::vector<std::string>>(),
                       .warnings = json.at("warnings").get<std::vector<std::string>>()};
  if (!model.at("step").is_null()) view.title += ", step " + count_cell(number_in(model, "step"));
  if (const Json& branches = json.at("theory").at("branches"); !branches.empty())
    view.tables.push_back(branch_table(branches));
  view.tables.push_back(group_table(json.at("groups")));
  for (Table& table : depth_tables(json)) view.tables.push_back(std::move(table));
  for (const Json& check : json.value("coordinates", Json::array())) view.tables.push_back(check_table(check));
  return view;
}

// What matters most comes last, where a terminal still shows it.
std::string text_of(const CriticalityView& view) {
  std::string text = view.title + "\n";
  for (const auto& [caption, rows] : view.tables) text += "\n" + caption + "\n" + as_table(rows, {}, "  ");
  text += "\n";
  for (const std::string& line : view.summary) text += line + "\n";
  for (const std::string& note : view.notes) text += note + "\n";
  for (const std::string& warning : view.warnings) text += "warning: " + warning + "\n";
  return text;
}

}  // namespace cinch::tools
