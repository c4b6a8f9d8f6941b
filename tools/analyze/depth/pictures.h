#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "tools/analyze/results_folder.h"

namespace cinch::tools {

// Of all the analyses in the text of an analysis.json. Text of another layout is an exception.
std::vector<Picture> analysis_pictures(std::string_view json);
// Every name that it can give.
std::vector<std::string> analysis_picture_names();

}  // namespace cinch::tools
