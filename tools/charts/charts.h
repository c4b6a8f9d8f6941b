#pragma once

#include <string>
#include <string_view>
#include <vector>

// Charts as SVG, each a file of its own or part of a page. They hold no scripts, styles or ids.
namespace cinch::tools {

// Any bytes as the text of XML or HTML, or of an attribute in double quotes.
std::string escaped(std::string_view text);

// Of the series with this number, as in CSS. Once the colours are used up, they repeat with dashes.
const char* color_of(size_t series);
const char* dashes_of(size_t series);

struct Point {
  double x = 0;
  double y = 0;       // Not finite for a gap.
  double error = 0;   // A bar reaches this far up and down, where the point is marked.
  std::string label;  // Written beside a marked point, if there is room.
};

struct Series {
  std::string name;
  std::vector<Point> points;  // By rising x.
  bool line = true;
  bool dashed = false;
  int color = -1;  // By default, the series' own number.
};

struct LineChart {
  std::string title, x_label, y_label;
  std::vector<Series> series;
  bool log_x = false;
  bool log_y = false;
  double width = 520, plot_height = 230;  // In pixels.
};

struct HeatMap {
  std::string title, x_label, y_label;
  std::vector<std::vector<double>> rows;  // From the top. A value that is not finite stays blank.
};

struct Timeline {
  struct Span {
    double start = 0, end = 0;  // In seconds.
    int kind = 0;
    bool pale = false;
    std::string name;   // Shown under the pointer. A span that has one is drawn, however short it is.
    std::string label;  // Written on it, where that fits.
  };

  std::string title;
  std::vector<std::string> kinds;
  std::vector<std::pair<std::string, std::vector<Span>>> lanes;
  double width = 1040;  // In pixels.
};

enum class Best { Lowest, Highest };
// The best y within each x, of one point or more.
std::vector<Point> pareto_stairs(std::vector<Point> points, Best best);

// Charts of one width, two to a row.
std::string sheet_of(std::string_view title, const std::vector<LineChart>& charts);
std::string svg_of(const LineChart& chart);
std::string svg_of(const HeatMap& map);
std::string svg_of(const Timeline& timeline);

}  // namespace cinch::tools
