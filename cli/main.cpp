#include <algorithm>

#include "cli/command.h"
#include "cli/manual.h"
#include "core/error.h"
#include "core/settings.h"
#include "core/text.h"
#include "core/transformed.h"
#include "device/cpu/machine.h"

namespace cinch::cli {
namespace {

// In the order of `cinch --help`.
std::vector<Command> declare_commands(CLI::App& app) {
  std::vector<Command> commands;
  for (const auto declare :
       {declare_train, declare_plan, declare_job, declare_doctor, declare_import, declare_export, declare_report}) {
    commands.push_back(declare(app));
  }
  CLI::App& data = *app.add_subcommand("data", "Tokenize a corpus (prepare), or look into token files (inspect)");
  data.require_subcommand(1);
  for (const auto declare : {declare_data_prepare, declare_data_inspect}) commands.push_back(declare(data));
  for (const auto declare : {declare_eval, declare_analyze, declare_reshard, declare_grow, declare_average,
                             declare_inspect, declare_generate, declare_sweep, declare_shape}) {
    commands.push_back(declare(app));
  }
  return commands;
}

std::string usage_problem(CLI::App& app, const CLI::ParseError& error, int argc, char** argv) {
  if (!app.get_subcommands().empty()) {
    const CLI::App* chosen = app.get_subcommands().front();
    std::string command = chosen->get_name();
    for (const CLI::App* inner : chosen->get_subcommands()) command += " " + inner->get_name();
    const bool stray_flag = command == "train" && error.get_name() == "ExtrasError";
    return fmt::format("{}; {}see `cinch {} --help`", error.what(),
                       stray_flag ? "settings go without dashes, as optimizer.lr=1e-3; " : "", command);
  }
  const Keys names = transformed(app.get_subcommands({}), &CLI::App::get_name);
  const std::string problem = argc < 2 ? "name a command" : fmt::format("there is no command '{}'", printable(argv[1]));
  return fmt::format("{}; the commands are {}. See `cinch --help`", problem, join(names, ", "));
}

int run(int argc, char** argv) {
  CLI::App app("Trains language models whose layers differ in width.", "cinch");
  app.set_version_flag("--version", "cinch " CINCH_VERSION);
  app.require_subcommand(1);
  const std::vector<Command> commands = declare_commands(app);
  // For the installed man page and shell completion.
  if (const Keys words(argv + 1, argv + argc); argc > 1 && (words[0] == "--man" || words[0] == "--complete")) {
    const std::string text =
        words[0] == "--man" ? man_page(app) : join(completions(app, {words.begin() + 1, words.end()}), "\n");
    std::fputs((text.empty() || text.ends_with('\n') ? text : text + "\n").c_str(), stdout);
    return 0;
  }
  // `cinch help COMMAND` is `cinch COMMAND --help`.
  std::string help = "--help";
  if (argc > 1 && std::string_view(argv[1]) == "help") *std::rotate(argv + 1, argv + 2, argv + argc) = help.data();
  try {
    app.parse(argc, argv);
  } catch (const InputError& error) {
    return is_own_work({}) ? report_error(error) : 0;
  } catch (const CLI::ParseError& error) {
    // The other ranks leave quietly: a failing one could make the launcher kill the first before it has spoken.
    if (!is_own_work({})) return 0;
    return error.get_exit_code() == 0 ? app.exit(error)
                                      : report_error(InputError("{}", usage_problem(app, error, argc, argv)));
  }
  return std::ranges::find_if(commands, [](const Command& command) { return command.flags.parsed(); })->run();
}

}  // namespace
}  // namespace cinch::cli

int main(int argc, char** argv) {
  try {
    cinch::device::cpu::restart_unbound(argv);
    return cinch::cli::run(argc, argv);
  } catch (const std::exception& error) {
    return cinch::cli::report_error(error);
  }
}
