#include "tools/report/report.h"
#include "cli/command.h"

namespace cinch::cli {

Command declare_report(CLI::App& app) {
  const auto request = std::make_shared<tools::ReportRequest>();
  CLI::App& command = *app.add_subcommand("report", "Draw runs, sweeps and analyses on one HTML page");
  add_positional(command, "FOLDERS", request->inputs, "Of runs, sweeps or analyses")->required();
  command.add_option("-o,--output", request->page, "The page to write (default: report.html)")->type_name("FILE");
  command.add_option("--title", request->title, "Its heading");
  return as_one_task(command, request, tools::report_command, &tools::ReportRequest::page);
}

}  // namespace cinch::cli
