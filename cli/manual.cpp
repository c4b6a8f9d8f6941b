#include "cli/manual.h"

#include <algorithm>
#include <filesystem>

#include "core/transformed.h"
#include "train/setup/config_file.h"
#include "train/setup/settings.h"

namespace cinch::cli {
namespace {

namespace fs = std::filesystem;

// A line of text that roff takes for no request.
std::string roff(const std::string& text) {
  std::string line = "\\&";
  for (const char letter : text) {
    line += letter == '\\' ? "\\e" : letter == '-' ? "\\-" : std::string(1, letter == '\n' ? ' ' : letter);
  }
  return line + "\n";
}

std::vector<const CLI::Option*> options_of(const CLI::App& command) {
  return command.get_options([&](const CLI::Option* option) { return !option->get_group().empty(); });
}

void describe(const CLI::App& parent, const std::string& path, std::string& page) {
  for (const CLI::App* command : parent.get_subcommands({})) {
    const std::string name = path + " " + command->get_name();
    page += ".SS " + name + "\n" + roff(command->get_description());
    for (const CLI::Option* option : options_of(*command)) {
      if (option == command->get_help_ptr()) continue;
      const std::string value = option->nonpositional() && option->get_expected_max() > 0 ? " VALUE" : "";
      page += ".TP\n.B " + roff(option->get_name(true, true) + value) + roff(option->get_description());
    }
    describe(*command, name, page);
  }
}

// Presets, and the files and folders that would hide behind them.
Keys configs_like(const std::string& start) {
  Keys names;
  std::error_code unreadable;
  for (const fs::path& file : fs::directory_iterator(train::presets_folder(), unreadable)) {
    if (file.extension() == ".yaml" && file.stem().string().starts_with(start)) names.push_back(file.stem());
  }
  for (const fs::path& file : fs::directory_iterator(".", unreadable)) {
    if (file.filename().string().starts_with(start)) return {};
  }
  return names;
}

// CLI11 tells a flag's choices only in the name of its type, as TEXT:{a,b}.
Keys choices_of(const CLI::Option& option) {
  const std::string type = option.get_type_name();
  const size_t open = type.find('{');
  if (open == std::string::npos) return {};
  return CLI::detail::split(type.substr(open + 1, type.find('}') - open - 1), ',');
}

}  // namespace

std::string man_page(const CLI::App& app) {
  std::string page = ".TH CINCH 1 \"\" \"" + app.version() + "\"\n.SH NAME\ncinch \\- " + app.get_description() +
                     "\n.SH SYNOPSIS\n.B cinch\n.I COMMAND\n[arguments]\n.SH COMMANDS\n";
  describe(app, "cinch", page);
  return page + ".SH EXIT STATUS\n" +
         roff(
             "0 on success, 2 for a mistake in the input, 1 for a failure while running, and 75 for a run that saved "
             "and stopped unfinished.") +
         ".SH SEE ALSO\n" + roff("The manual in share/doc/cinch, where docs/reference/settings.md lists every key.");
}

Keys completions(const CLI::App& app, std::span<const std::string> words) {
  if (words.empty()) return {};
  const CLI::App* command = &app;
  for (; words.size() > 1; words = words.subspan(1)) {
    const auto named = command->get_subcommands([&](const CLI::App* one) { return one->get_name() == words[0]; });
    if (named.empty()) break;
    command = named.front();
  }
  const std::string& start = words.back();
  Keys found = transformed(command->get_subcommands({}), &CLI::App::get_name);
  if (start.starts_with('-')) {
    for (const CLI::Option* option : options_of(*command)) {
      for (const std::string& name : option->get_lnames()) found.push_back("--" + name);
    }
  } else if (words.size() == 1) {
    if (command->get_option_no_throw("CONFIG") != nullptr) found = configs_like(start);
  } else if (const std::string& before = words[words.size() - 2]; before.starts_with('-')) {
    if (const CLI::Option* option = command->get_option_no_throw(before)) found = choices_of(*option);
  } else if (command->get_option_no_throw("OVERRIDES") != nullptr) {
    for (const std::string& key : train::RunSettings::keys()) found.push_back(key + "=");
  }
  std::erase_if(found, [&](const std::string& word) { return !word.starts_with(start); });
  std::ranges::sort(found);
  return found;
}

}  // namespace cinch::cli
