#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tools/analyze/results_folder.h"

// The text of a criticality.json, for people. Text of another layout is an exception.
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

CriticalityView criticality_view(std::string_view json);
std::string text_of(const CriticalityView& view);

std::vector<Picture> criticality_pictures(std::string_view json);
// Every name that they can have.
std::vector<std::string> criticality_picture_names();

}  // namespace cinch::tools
