#include "launch/job_quoting.h"

#include <algorithm>
#include <cctype>

#include "core/error.h"
#include "core/text.h"

namespace cinch::launch {
namespace {

bool is_control(unsigned char c) { return c < ' ' || c == 0x7f; }
bool is_among(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }

}  // namespace

std::string quote_shell(std::string_view text) {
  // Plain quotes could hold most of these, but shellcheck would take them for slips.
  const auto is_plain = [](unsigned char c) { return !is_control(c) && c < 0x80 && !is_among(c, "'\\$`~"); };
  if (std::ranges::all_of(text, is_plain)) return fmt::format("'{}'", text);
  std::string word = "$'";
  for (const char c : text) {
    if (is_among(c, "'\\")) word += '\\';
    word += is_control(c) ? fmt::format("\\x{:02x}", static_cast<int>(c)) : std::string(1, c);
  }
  return word + "'";
}

std::vector<std::string> split_words(std::string_view text, std::string_view flag) {
  std::vector<std::string> words;
  bool between = true;
  char quote = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (quote == 0 && is_among(c, " \t\n")) {
      between = true;
      continue;
    }
    if (between) words.emplace_back();
    between = false;
    if (c == '\\' && i + 1 < text.size() && (quote == 0 || (quote == '"' && is_among(text[i + 1], "\"\\$`")))) {
      words.back() += text[++i];
    } else if (quote == 0 ? is_among(c, "'\"") : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  if (quote != 0) throw InputError("{} {}: a quote is not closed", flag, printable(text));
  return words;
}

std::string_view directive_prefix(Scheduler scheduler) {
  return std::array{"#SBATCH", "#PBS", "#BSUB", ""}.at(static_cast<size_t>(scheduler));
}

std::string quote_directive(Scheduler scheduler, std::string_view text, std::string_view flag) {
  // Only Slurm has a dependable escape, and the others may hand a value on to a shell.
  const std::string_view forbidden = scheduler == Scheduler::Slurm ? "" : "\"'\\$`";
  std::string word = "\"";
  for (const char c : text) {
    if (is_control(c) || is_among(c, forbidden)) {
      throw InputError("{} {}: a {} line cannot hold {}", flag, printable(text), directive_prefix(scheduler),
                       is_control(c) ? "a newline or other control character" : fmt::format("the character {}", c));
    }
    if (is_among(c, "\"\\")) word += '\\';
    word += c;
  }
  return word + '"';
}

std::string directive_line(Scheduler scheduler, std::string_view option) {
  const bool is_long = option.starts_with("--");
  const std::string_view key = option.substr(0, option.find_first_of(is_long ? "= " : " "));
  const auto fits_key = [](unsigned char c) { return std::isalnum(c) != 0 || is_among(c, "-_"); };
  if (!key.starts_with('-') || key.ends_with('-') || !std::ranges::all_of(key, fits_key)) {
    throw InputError("--directive {}: give one option without {}, as --key=value, '-k value' or --key",
                     printable(option), directive_prefix(scheduler));
  }
  const std::string line = fmt::format("{} {}", directive_prefix(scheduler), key);
  std::string_view value = option.substr(std::min(key.size() + 1, option.size()));
  value.remove_prefix(std::min(value.find_first_not_of(' '), value.size()));
  if (value.empty()) return line + "\n";
  // As copied from a site's guide.
  if (is_among(value[0], "'\"") && value.find(value[0], 1) == value.size() - 1) {
    value = value.substr(1, value.size() - 2);
  }
  return fmt::format("{}{}{}\n", line, is_long ? '=' : ' ', quote_directive(scheduler, value, "--directive"));
}

}  // namespace cinch::launch
