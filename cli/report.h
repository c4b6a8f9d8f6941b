#pragma once

#include <string>
#include <vector>

namespace CLI {
class App;
}

namespace cinch::launch {

struct ReportArguments {
  std::vector<std::string> inputs;
  std::string page = "report.html";
  std::string title = "cinch report";
};

void declare_report(CLI::App& app, ReportArguments& arguments);
int report_command(const ReportArguments& arguments);

}  // namespace cinch::launch
