#include "tools/report/report.h"

#include <algorithm>
#include <cstdio>
#include <set>

#include "core/error.h"
#include "core/transformed.h"
#include "io/file/atomic_output.h"
#include "tools/analyze/view.h"
#include "tools/report/sections.h"

namespace cinch::tools {
namespace {

namespace fs = io::fs;

// How every page starts.
constexpr const char* kReportMark = "<!doctype html>\n<!-- cinch report, format 1 -->\n";
constexpr const char* kHead = R"(<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
)";

std::string analysis_section(const io::Json& json) {
  const io::Json& model = json.at("model");
  const std::string step = model.at("step").is_null() ? "" : ", step " + count_cell(number_in(model, "step"));
  std::string html =
      element("h2", "Analysis of " + model.at("path").get<std::string>() + step) +
      element("p", fmt::format("{}, {} layers, on {}.", model.at("residual").get<std::string>(),
                               count_cell(number_in(model, "layers")), json.at("data").get<std::string>()));
  std::vector<Cells> shares{{"Score", "Threshold", "Share of later pairs above it"}};
  for (const auto& one : json.at("analyses").items()) {
    const double share = number_in(one.value(), "share");
    if (std::isnan(share)) continue;
    shares.push_back(
        {one.key(), fmt::format("{:g}", number_in(one.value(), "threshold")), fmt::format("{:.0f}%", 100 * share)});
  }
  return html + (shares.size() > 1 ? table(shares) : "") + figures(transformed(analysis_pictures(json), &Picture::svg));
}

// A long table is folded away, so that the pictures stay in view.
std::string criticality_section(const io::Json& json) {
  constexpr size_t kMostOpenRows = 14;
  const CriticalityView view = criticality_view(json);
  std::string html = element("h2", view.title);
  for (const std::string& line : view.summary) html += element("p", line);
  for (const std::string& warning : view.warnings) html += element("aside", warning);
  html += figures(transformed(criticality_pictures(json), &Picture::svg));
  for (const auto& [caption, rows] : view.tables) html += folded(caption, table(rows), rows.size() <= kMostOpenRows);
  for (const std::string& note : view.notes) html += element("p", note);
  return html;
}

std::string section_of(const fs::path& file) {
  return reading(file, [&](std::string_view text) {
    const io::Json json = io::parse_json(text);
    const bool is_sweep = json.contains("cinch_sweep_format");
    const auto has_format = [&](const char* name) { return json.contains("format") && json.at("format") == name; };
    if (!is_sweep && !has_format("cinch-analysis") && !has_format(kCriticalityFormat)) {
      throw InputError("{} is neither a sweep's results nor an analysis; for a run, name its folder", file.string());
    }
    if (json.at(is_sweep ? "cinch_sweep_format" : "version").get<double>() > 1) {
      throw InputError("{} was written by a newer cinch; use that one", file.string());
    }
    if (is_sweep) return sweep_section(json);
    return has_format(kCriticalityFormat) ? criticality_section(json) : analysis_section(json);
  });
}

// In a folder: its results, its analysis, or those of a run, by step.
std::vector<fs::path> findings_in(const fs::path& folder) {
  std::vector<fs::path> places = io::list_folder(io::is_folder(folder / "analysis") ? folder / "analysis" : folder);
  std::ranges::sort(places, {}, [](const fs::path& path) { return std::pair(path.native().size(), path); });
  places.insert(places.begin(), {folder, folder / "analysis"});
  std::vector<fs::path> files{folder / "results.json"};
  for (const fs::path& place : places) files.insert(files.end(), {place / "analysis.json", place / kCriticalityFile});
  std::erase_if(files, [](const fs::path& file) { return !io::is_present(file); });
  return files;
}

}  // namespace

void report_command(const ReportRequest& request) {
  io::check_replaceable("-o", request.page, kReportMark);
  std::set<fs::path> seen;
  const auto is_new = [&](const fs::path& path) { return seen.insert(fs::canonical(path)).second; };
  std::vector<fs::path> runs;
  std::string sections;
  for (const fs::path input : request.inputs) {
    const bool is_run = io::is_present(input / "plan.json");
    const std::vector<fs::path> files = io::is_folder(input) ? findings_in(input) : std::vector{input};
    if (!io::is_present(input) || (!is_run && files.empty())) {
      throw InputError("{} {}; name the folder of a run, a sweep or an analysis", input.string(),
                       io::is_present(input) ? "holds no plan.json, results.json, analysis.json or criticality.json"
                                             : "does not exist");
    }
    if (is_run && is_new(input)) runs.push_back(input);
    for (const fs::path& file : files) sections += is_new(file) ? section_of(file) : "";
  }
  io::write_atomically(request.page,
                       fmt::format("{}{}<style>\n{}</style>\n{}</head>\n<body>{}\n{}{}</body></html>\n", kReportMark,
                                   kHead, kStyle, element("title", request.title), element("h1", request.title),
                                   runs.empty() ? "" : runs_section(runs), sections));
  std::fprintf(stderr, "wrote %s\n", request.page.c_str());
}

}  // namespace cinch::tools
