#include "tools/charts/charts.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/box.h"
#include "core/utf8.h"
#include "tools/charts/labels.h"

namespace cinch::tools {
namespace {

constexpr double kWidth = 520;
constexpr double kLeft = 62;
constexpr double kTop = 30;
constexpr double kPlotHeight = 230;
constexpr double kRight = kWidth - 20;
constexpr double kBottom = kTop + kPlotHeight;
constexpr double kLane = 22;

// The first four are Okabe and Ito's, which most colour-blind readers tell apart.
constexpr std::array kColors{"#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e6b400", "#222222",
                             "#4cc9f0", "#7b2ff7", "#86c232", "#c4004f", "#7a4a21", "#9a9a9a"};

std::string text_at(double x, double y, std::string_view text, std::string_view anchor = "middle",
                    std::string_view more = "") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" {}>{}</text>)", x, y, anchor, more, escaped(text));
}

std::string box(double x, double y, double width, double height, std::string_view color, std::string_view tip = "") {
  return fmt::format(R"(<rect x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" fill="{}"{})", x, y, width, height,
                     color, tip.empty() ? "/>" : fmt::format("><title>{}</title></rect>", escaped(tip)));
}

std::string document(std::string_view title, double width, double height, std::string_view body) {
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}" )"
      R"(role="img" aria-label="{2}" font-family="sans-serif" font-size="11" fill="#222">{3}{4}{5}</svg>)"
      "\n",
      width, height, escaped(title), box(0, 0, width, height, "#fff"),
      text_at(kLeft, 18, title, "start", R"(font-size="13" font-weight="bold")"), body);
}

std::string axis_labels(double right, double bottom, std::string_view x_label, std::string_view y_label) {
  return text_at((kLeft + right) / 2, bottom + 32, x_label) +
         text_at(-(kTop + bottom) / 2, 14, y_label, "middle", R"svg(transform="rotate(-90)")svg");
}

std::string tick_text(double value) {
  const double size = std::abs(value);
  if (size >= 1e4 && size < 1e6) return fmt::format("{:.5g}k", value / 1e3);
  return size >= 1e6 && size < 1e9 ? fmt::format("{:.5g}M", value / 1e6) : fmt::format("{:.5g}", value);
}

// Maps values to pixels.
struct Axis {
  double from = 0, to = 0;
  bool log = false;
  double low = INFINITY, high = -INFINITY;  // After the logarithm.
  bool whole = true;

  // Beyond this, differences overflow.
  bool shows(double value) const { return std::abs(value) < 1e300 && (!log || value > 0); }
  double scaled(double value) const { return log ? std::log10(value) : value; }
  void cover(double value) {
    low = std::min(low, scaled(value));
    high = std::max(high, scaled(value));
    whole = whole && value == std::floor(value);
  }
  void pad(double fraction) {
    if (low > high) low = high = 0;
    const double alone = log || whole || high == 0 ? 0.5 : std::abs(high) / 10;
    const double margin =
        high - low > 1e-6 * std::abs(high) ? fraction * (high - low) : std::max(alone, 1e-6 * std::abs(high));
    low -= margin;
    high += margin;
  }
  double pixel(double value) const { return from + (to - from) * (scaled(value) - low) / (high - low); }

  std::vector<double> ticks() const {
    std::vector<double> found;
    if (log && high - low > 0.8) {
      for (int power = static_cast<int>(std::floor(low)); power <= high;
           power += 1 + static_cast<int>((high - low) / 7)) {
        for (const double digit : {1.0, 2.0, 5.0}) {
          const double value = digit * std::pow(10, power);
          if ((digit == 1 || high - low < 2.5) && low <= scaled(value) && scaled(value) <= high) found.push_back(value);
        }
      }
      return found;
    }
    const double first = log ? std::pow(10, low) : low;
    const double last = log ? std::pow(10, high) : high;
    double step = std::pow(10, std::floor(std::log10((last - first) / 6)));
    for (const double factor : {2.0, 2.5, 2.0}) step *= (last - first) / step > 6.5 ? factor : 1;
    if (whole) step = std::max(step, 1.0);
    for (int i = 0; i < 12 && (std::ceil(first / step) + i) * step <= last; ++i) {
      found.push_back((std::ceil(first / step) + i) * step + 0.0);
    }
    return found;
  }
};

std::string stroke_of(const Series& series, size_t color) {
  return fmt::format(R"(fill="none" stroke="{}" stroke-width="1.5" stroke-linejoin="round" stroke-dasharray="{}")",
                     color_of(color), series.dashed ? "4 4" : dashes_of(color));
}

Rectangle error_bar(const Point& point, const Axis& x, const Axis& y) {
  return {x.pixel(point.x) - 0.5, std::max(y.pixel(point.y + point.error), y.to), x.pixel(point.x) + 0.5,
          y.shows(point.y - point.error) ? std::min(y.pixel(point.y - point.error), y.from) : y.from};
}

std::string curve(const Series& series, size_t color, const Axis& x, const Axis& y) {
  constexpr size_t kMostMarks = 48;
  std::string path;
  std::string marks;
  bool joins = false;
  for (const Point& point : series.points) {
    const bool shown = x.shows(point.x) && y.shows(point.y);
    if (shown) path += fmt::format("{}{:.1f} {:.1f}", joins ? 'L' : 'M', x.pixel(point.x), y.pixel(point.y));
    joins = shown;
    if (!shown || series.dashed || (series.line && series.points.size() > kMostMarks)) continue;
    if (point.error > 0) {
      const Rectangle bar = error_bar(point, x, y);
      marks += box(bar.left, bar.top, 1, bar.bottom - bar.top, color_of(color));
    }
    marks +=
        fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.6" fill="{}"><title>{} ({:.5g}, {:.5g})</title></circle>)",
                    x.pixel(point.x), y.pixel(point.y), color_of(color),
                    escaped(point.label.empty() ? series.name : point.label), point.x, point.y);
  }
  return (series.line ? fmt::format(R"(<path d="{}" {}/>)", path, stroke_of(series, color)) : "") + marks;
}

// The box around each stretch of its line, which is tight for stairs.
void add_line_obstacles(const Series& series, const Axis& x, const Axis& y, std::vector<Rectangle>& obstacles) {
  for (size_t i = 1; i < series.points.size(); ++i) {
    const auto [left, right] = std::minmax({x.pixel(series.points[i - 1].x), x.pixel(series.points[i].x)});
    const auto [top, bottom] = std::minmax({y.pixel(series.points[i - 1].y), y.pixel(series.points[i].y)});
    obstacles.push_back({left - 1, top - 1, right + 1, bottom + 1});
  }
}

// A thin line leads to a label that lies away from its point.
std::string point_labels(const LineChart& chart, const Axis& x, const Axis& y) {
  constexpr double kMark = 4;
  constexpr size_t kMostLabels = 200;
  std::vector<std::string_view> labels;
  std::vector<LabelWish> wishes;
  std::vector<Rectangle> obstacles;
  for (const Series& series : chart.series) {
    if (series.line) add_line_obstacles(series, x, y, obstacles);
    for (const Point& point : series.points) {
      if (point.label.empty() || !x.shows(point.x) || !y.shows(point.y) || labels.size() == kMostLabels) continue;
      labels.emplace_back(point.label);
      const double width = 6.2 * static_cast<double>(code_points(point.label).size()) + 2;
      const LabelWish& wish = wishes.emplace_back(LabelWish{x.pixel(point.x), y.pixel(point.y), width, 12});
      obstacles.push_back({wish.x - kMark, wish.y - kMark, wish.x + kMark, wish.y + kMark});
      if (point.error > 0) obstacles.push_back(error_bar(point, x, y));
    }
  }
  const std::vector<std::optional<Rectangle>> places =
      place_labels(wishes, obstacles, {x.from, y.to - 6, chart.width, y.from + 4});
  std::string svg;
  for (size_t i = 0; i < places.size(); ++i) {
    if (!places[i]) continue;
    const Rectangle& place = *places[i];
    const double near_x = std::clamp(wishes[i].x, place.left, place.right);
    const double near_y = std::clamp(wishes[i].y, place.top, place.bottom);
    if (std::hypot(near_x - wishes[i].x, near_y - wishes[i].y) > 2 * kMark) {
      svg += fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" stroke="#999" stroke-width="0.6"/>)",
                         wishes[i].x, wishes[i].y, near_x, near_y);
    }
    // From the side of its point, as its width is only a guess.
    const double side = wishes[i].x < place.left ? 0 : wishes[i].x > place.right ? 1 : 0.5;
    svg += text_at(std::lerp(place.left + 1, place.right - 1, side), place.bottom - 2.5, labels[i],
                   side == 0   ? "start"
                   : side == 1 ? "end"
                               : "middle");
  }
  return svg;
}

// Unless it has a name, a span shows only if it reaches the next half pixel, which bounds their number.
std::string bar(const Timeline::Span& span, const Axis& x, double top) {
  const double left = std::round(2 * x.pixel(span.start)) / 2;
  const double width = std::round(2 * x.pixel(span.end)) / 2 - left;
  if (!(width > 0) && span.name.empty()) return "";
  const std::string svg = box(left, top, width > 4 ? width - 0.7 : width, kLane - 4, kColors.at(span.kind), span.name);
  const bool fits = !span.label.empty() && width > 6.2 * static_cast<double>(span.label.size()) + 1;
  return (span.pale ? R"(<g opacity="0.45">)" + svg + "</g>" : svg) +
         (fits ? text_at(left + width / 2, top + 13, span.label, "middle", span.pale ? "" : R"(fill="#fff")") : "");
}

// Light to dark, evenly enough in lightness to be read in grey.
std::string shade(double fraction) {
  constexpr std::array<std::array<double, 3>, 5> kStops{
      {{253, 246, 196}, {150, 214, 170}, {52, 160, 180}, {38, 86, 158}, {16, 24, 76}}};
  const double place = std::clamp(fraction, 0.0, 1.0) * 4;
  const size_t stop = std::min<size_t>(3, static_cast<size_t>(place));
  std::string color = "#";
  for (size_t part = 0; part < 3; ++part) {
    const double value = std::lerp(kStops.at(stop).at(part), kStops.at(stop + 1).at(part), place - stop);
    color += fmt::format("{:02x}", std::lround(value));
  }
  return color;
}

struct Picture {
  std::string svg;
  double height = 0;
};

Picture picture_of(const LineChart& chart) {
  const double right = chart.width - 20;
  const double bottom = kTop + chart.plot_height;
  Axis x{kLeft, right, chart.log_x};
  Axis y{bottom, kTop, chart.log_y};
  for (const Series& series : chart.series) {
    for (const Point& point : series.points) {
      if (!x.shows(point.x) || !y.shows(point.y)) continue;
      x.cover(point.x);
      y.cover(point.y);
      for (const double end : {point.y - point.error, point.y + point.error}) {
        if (!y.log && y.shows(end)) y.cover(end);
      }
    }
  }
  x.pad(0.02);
  y.pad(0.05);
  std::string body = axis_labels(right, bottom, chart.x_label, chart.y_label);
  for (const double tick : x.ticks()) {
    body +=
        box(x.pixel(tick), kTop, 0.6, chart.plot_height, "#ddd") + text_at(x.pixel(tick), bottom + 15, tick_text(tick));
  }
  for (const double tick : y.ticks()) {
    body += box(kLeft, y.pixel(tick), right - kLeft, 0.6, "#ddd") +
            text_at(kLeft - 5, y.pixel(tick) + 4, tick_text(tick), "end");
  }
  body += point_labels(chart, x, y);
  double left = right;
  double line = bottom + 36;
  for (size_t index = 0; index < chart.series.size(); ++index) {
    const Series& series = chart.series[index];
    const size_t color = series.color < 0 ? index : series.color;
    body += curve(series, color, x, y);
    if (series.name.empty()) continue;
    const double room = 38 + 6.2 * static_cast<double>(series.name.size());
    if (left + room > right) {
      left = kLeft;
      line += 15;
    }
    body += series.line ? fmt::format(R"(<path d="M{:.0f} {}h20" {}/>)", left, line - 4, stroke_of(series, color))
                        : fmt::format(R"(<circle cx="{:.0f}" cy="{}" r="2.6" fill="{}"/>)", left + 17, line - 4,
                                      color_of(color));
    body += text_at(left + 25, line, series.name, "start");
    left += room;
  }
  return {document(chart.title, chart.width, line + 8, body), line + 8};
}

}  // namespace

std::string escaped(std::string_view text) {
  std::string safe;
  for (const char32_t code : code_points(text)) {
    const bool is_forbidden = code == 0xfffe || code == 0xffff || (code < ' ' && code != '\n' && code != '\t');
    if (is_forbidden || std::u32string_view(U"<>&\"'").find(code) != std::u32string_view::npos) {
      safe += is_forbidden ? "&#xfffd;" : fmt::format("&#{};", static_cast<int>(code));
    } else {
      append_character(code, safe);
    }
  }
  return safe;
}

const char* color_of(size_t series) { return kColors.at(series % kColors.size()); }

const char* dashes_of(size_t series) {
  constexpr std::array kDashes{"none", "6 3", "2 2", "8 3 2 3"};
  return kDashes.at(series / kColors.size() % kDashes.size());
}

std::vector<Point> pareto_stairs(std::vector<Point> points, Best best) {
  const double sign = best == Best::Lowest ? 1 : -1;
  std::ranges::sort(points, {}, [&](const Point& point) { return std::pair(point.x, sign * point.y); });
  std::vector<Point> stairs{{points.front().x, points.front().y}};
  for (const Point& point : points) {
    if (sign * point.y < sign * stairs.back().y)
      stairs.insert(stairs.end(), {{point.x, stairs.back().y}, {point.x, point.y}});
  }
  stairs.push_back({points.back().x, stairs.back().y});
  return stairs;
}

std::string svg_of(const LineChart& chart) { return picture_of(chart).svg; }

std::string sheet_of(std::string_view title, const std::vector<LineChart>& charts) {
  std::string body;
  double top = 0;
  double bottom = kTop;
  for (size_t index = 0; index < charts.size(); ++index) {
    const Picture picture = picture_of(charts[index]);
    if (index % 2 == 0) top = bottom;
    body += fmt::format(R"svg(<g transform="translate({} {})">{}</g>)svg", index % 2 == 0 ? 0 : charts[0].width, top,
                        picture.svg);
    bottom = std::max(bottom, top + picture.height);
  }
  return document(title, 2 * charts[0].width, bottom, body);
}

std::string svg_of(const HeatMap& map) {
  constexpr int64_t kMostCells = 144;  // On a side. Beyond, a cell shows the mean of several values.
  constexpr double kMapRight = kRight - 64;
  const auto rows = std::ssize(map.rows);
  int64_t cols = 0;
  Axis value{kBottom, kTop};
  for (const std::vector<double>& row : map.rows) {
    cols = std::max(cols, std::ssize(row));
    for (const double one : row) {
      if (value.shows(one)) value.cover(one);
    }
  }
  // Differences in the fifth digit must not fill the scale.
  if (value.low <= value.high) value.low = std::min(value.low, value.high - std::abs(value.high) / 100);
  value.pad(0);
  const Axis x{kLeft, kMapRight, false, -0.5, std::max<double>(cols, 1) - 0.5};
  const Axis y{kTop, kBottom, false, -0.5, std::max<double>(rows, 1) - 0.5};
  const int64_t across = std::min(cols, kMostCells);
  const int64_t down = std::min(rows, kMostCells);
  std::string body =
      box(kLeft, kTop, kMapRight - kLeft, kPlotHeight, "#f4f4f4") + R"(<g shape-rendering="crispEdges">)";
  for (int64_t cell = 0; cell < across * down; ++cell) {
    const Box part{shard(rows, down, cell / across), shard(cols, across, cell % across)};
    double sum = 0;
    double count = 0;
    for (int64_t i = 0; i < part.size(); ++i) {
      const std::vector<double>& row = map.rows[part.rows.begin + i / part.cols.size()];
      const int64_t col = part.cols.begin + i % part.cols.size();
      if (col >= std::ssize(row) || !value.shows(row[col])) continue;
      sum += row[col];
      ++count;
    }
    if (count == 0) continue;
    const double mean = sum / count;
    const double left = x.pixel(part.cols.begin - 0.5);
    const double top = y.pixel(part.rows.begin - 0.5);
    body += box(left, top, x.pixel(part.cols.end - 0.5) - left, y.pixel(part.rows.end - 0.5) - top,
                shade((mean - value.low) / (value.high - value.low)),
                rows * cols > 2500 ? "" : fmt::format("{}, {}: {:.4g}", part.rows.begin, part.cols.begin, mean));
  }
  for (int step = 0; step < 46; ++step)
    body += box(kMapRight + 12, kBottom - 5 * (step + 1), 12, 5, shade(step / 45.0));
  body += "</g>" + axis_labels(kMapRight, kBottom, map.x_label, map.y_label);
  for (const double tick : x.ticks()) body += text_at(x.pixel(tick), kBottom + 15, tick_text(tick));
  for (const double tick : y.ticks()) body += text_at(kLeft - 5, y.pixel(tick) + 4, tick_text(tick), "end");
  for (const double tick : value.ticks())
    body += text_at(kMapRight + 28, value.pixel(tick) + 4, tick_text(tick), "start");
  return document(map.title, kWidth, kBottom + 44, body);
}

std::string svg_of(const Timeline& timeline) {
  Axis x{kLeft, timeline.width - 20};
  x.cover(0);
  for (const auto& [name, spans] : timeline.lanes) {
    for (const Timeline::Span& span : spans) x.cover(x.shows(span.end) ? span.end : 0);
  }
  x.pad(0);
  std::string body;
  double top = kTop;
  for (const auto& [name, spans] : timeline.lanes) {
    body += text_at(kLeft - 5, top + 13, name, "end") + box(x.from, top, x.to - x.from, kLane - 4, "#f4f4f4");
    for (const Timeline::Span& span : spans) body += bar(span, x, top);
    top += kLane;
  }
  for (const double tick : x.ticks()) body += text_at(x.pixel(tick), top + 10, tick_text(tick) + " s");
  for (size_t kind = 0; kind < timeline.kinds.size(); ++kind) {
    const double left = kLeft + 130 * static_cast<double>(kind);
    body += box(left, top + 20, 12, 12, kColors.at(kind)) + text_at(left + 17, top + 30, timeline.kinds[kind], "start");
  }
  return document(timeline.title, timeline.width, top + 40, body);
}

}  // namespace cinch::tools
