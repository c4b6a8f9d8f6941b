#pragma once

#include <string>
#include <vector>

#include "io/file/json.h"
#include "tools/analyze/results_folder.h"

// An analysis.json or a criticality.json, for people. Each takes the file as it is parsed, with null for NaN, and
// throws if it has another layout.
namespace cinch::tools {

inline constexpr const char* kCriticalityFile = "criticality.json";
inline constexpr const char* kCriticalityFormat = "cinch-criticality";

// What a terminal and a report both show.
struct CriticalityView {
  struct Table {
    std::string caption;
    std::vector<std::vector<std::string>> rows;  // The first holds the headings.
  };

  std::string title;
  std::vector<std::string> summary;
  std::vector<Table> tables;
  std::vector<std::string> notes, warnings;
};

CriticalityView criticality_view(const io::Json& json);
std::string text_of(const CriticalityView& view);

std::vector<Picture> criticality_pictures(const io::Json& json);
std::vector<Picture> analysis_pictures(const io::Json& json);
// Every name that they can have.
std::vector<std::string> criticality_picture_names();
std::vector<std::string> analysis_picture_names();

}  // namespace cinch::tools
