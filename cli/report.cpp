#include "cli/report.h"

#include <CLI/CLI.hpp>

#include "io/file/replace.h"
#include "tools/report/report.h"

namespace cinch::launch {

void declare_report(CLI::App& app, ReportArguments& arguments) {
  CLI::App* command = app.add_subcommand("report", "Draw runs, sweeps and analyses on one HTML page");
  command->add_option("FOLDERS", arguments.inputs, "Of runs, sweeps or analyses")->required()->type_name("");
  command->add_option("-o,--output", arguments.page, "The page to write (default: report.html)")->type_name("FILE");
  command->add_option("--title", arguments.title, "Its heading");
}

int report_command(const ReportArguments& arguments) {
  const io::fs::path page = arguments.page;
  io::check_replaceable("-o", page, tools::kReportMark);
  io::write_atomically(page, tools::report_page({arguments.inputs.begin(), arguments.inputs.end()}, arguments.title));
  std::fprintf(stderr, "wrote %s\n", page.c_str());
  return 0;
}

}  // namespace cinch::launch
