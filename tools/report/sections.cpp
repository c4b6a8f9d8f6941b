#include "tools/report/sections.h"

#include "core/transformed.h"
#include "tools/charts/charts.h"

namespace cinch::tools {
namespace {

constexpr const char* kDash = "–";

bool is_count(double value) { return value >= 0 && value < 9e18; }

}  // namespace

std::string element(std::string_view tag, std::string_view text) {
  return fmt::format("<{0}>{1}</{0}>", tag, escaped(text));
}

std::string table(const std::vector<Cells>& rows, std::string_view kind) {
  return html_table(transformed(rows, [](const Cells& row) { return transformed(row, escaped); }), kind);
}

std::string html_table(const std::vector<Cells>& rows, std::string_view kind) {
  std::string html = fmt::format(R"(<div class="table"><table class="{}">)", kind);
  for (const Cells& row : rows) {
    html += "<tr>";
    for (const std::string& cell : row) html += fmt::format("<{0}>{1}</{0}>", &row == rows.data() ? "th" : "td", cell);
    html += "</tr>\n";
  }
  return html + "</table></div>\n";
}

std::string folded(std::string_view caption, std::string_view html, bool is_open) {
  return fmt::format("<details{}>{}{}</details>\n", is_open ? " open" : "", element("summary", caption), html);
}

std::string figures(const std::vector<std::string>& svgs) {
  return R"(<div class="figures">)" + join(svgs, "") + "</div>\n";
}

std::string loss_cell(double loss) { return std::isnan(loss) ? kDash : fmt::format("{:#.5g}", loss); }
std::string count_cell(double count) { return is_count(count) ? with_commas(std::llround(count)) : kDash; }
std::string bytes_cell(double bytes) { return is_count(bytes) ? as_bytes(std::llround(bytes)) : kDash; }
std::string duration_cell(double seconds) {
  return !is_count(seconds) ? kDash : seconds < 60 ? with_seconds(seconds) : as_duration(seconds);
}

}  // namespace cinch::tools
