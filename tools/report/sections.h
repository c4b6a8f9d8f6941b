#pragma once

#include <cmath>

#include "core/error.h"
#include "core/text.h"
#include "io/file/files.h"
#include "io/file/json.h"

// The parts of a report, as HTML. Text from files goes through escaped() exactly once.
namespace cinch::tools {

// The files of page/, and the chart library, which is empty if the build found none.
extern const std::string_view kStyle, kCurvesHtml, kCurvesScript, kDygraphs;

std::string runs_section(const std::vector<io::fs::path>& folders);
std::string sweep_section(const io::Json& results);
// Parts of that.
std::string costs_section(const io::Json& results);
bool is_baseline(const io::Json& configuration);

using Cells = std::vector<std::string>;

std::string element(std::string_view tag, std::string_view text);
// The first row holds the headings. `kind` is a class of the style sheet.
std::string table(const std::vector<Cells>& rows, std::string_view kind = "plain");
// Likewise, of cells that are HTML already.
std::string html_table(const std::vector<Cells>& rows, std::string_view kind);
std::string folded(std::string_view caption, std::string_view html, bool is_open);
std::string figures(const std::vector<std::string>& svgs);

// Whether the key is there, and not null.
inline bool has(const io::Json& object, const char* key) { return object.contains(key) && !object.at(key).is_null(); }
// NaN for null, or a key that is absent.
inline double number_of(const io::Json& value) { return value.is_null() ? NAN : value.get<double>(); }
inline double number_in(const io::Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() ? NAN : number_of(*found);
}
// These give a dash for NaN.
std::string loss_cell(double loss);
std::string count_cell(double count);
std::string bytes_cell(double bytes);
std::string duration_cell(double seconds);

// What `read` makes of a file's text. An exception of the JSON library becomes an InputError that names the file.
template <typename Read>
auto reading(const io::fs::path& file, Read read) {
  try {
    return read(io::MappedFile(file).bytes());
  } catch (const io::Json::exception& error) {
    throw InputError("{} is not as cinch wrote it ({}); restore it, or leave its folder out", file.string(),
                     printable(error.what()));
  }
}

}  // namespace cinch::tools
