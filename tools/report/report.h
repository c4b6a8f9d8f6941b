#pragma once

#include <string>
#include <vector>

// `cinch report`
namespace cinch::tools {

struct ReportRequest {
  std::vector<std::string> inputs;
  std::string page = "report.html";
  std::string title = "cinch report";
};

// Writes one HTML page that needs no other file, of runs (with their analyses), sweeps and analyses in any mix.
void report_command(const ReportRequest& request);

}  // namespace cinch::tools
