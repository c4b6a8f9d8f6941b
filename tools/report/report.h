#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cinch::tools {

// One HTML page that needs no other file, of runs (with their analyses), sweeps and analyses in any mix.
std::string report_page(const std::vector<std::filesystem::path>& inputs, const std::string& title);

// How every such page starts.
inline constexpr const char* kReportMark = "<!doctype html>\n<!-- cinch report, format 1 -->\n";

}  // namespace cinch::tools
