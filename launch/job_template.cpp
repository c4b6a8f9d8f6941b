#include "launch/job_template.h"

#include <sstream>

#include "core/error.h"
#include "core/text.h"
#include "core/text_file.h"
#include "core/transformed.h"
#include "io/file/files.h"

namespace cinch::launch {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxFileBytes = 1 << 20;
constexpr int kMaxIncludes = 4;
constexpr std::string_view kInclude = "{{include ";
constexpr std::string_view kIf = " if ";

const Placeholder& look_up(const std::string& name, const TemplateValues& values, const std::string& place) {
  if (const auto found = values.placeholders.find(name); found != values.placeholders.end()) return found->second;
  const auto names = transformed(values.placeholders, [](const auto& entry) { return entry.first; });
  throw InputError(
      "{}: there is no placeholder '{}'; there are {}, and on lines of their own, directives and include FILE", place,
      printable(name), join(names, ", "));
}

bool is_given(const Placeholder& placeholder) {
  const auto* text = std::get_if<std::string>(&placeholder.value);
  return text == nullptr || !text->empty();
}

// Empty text gives nothing in a directive, and '' in bash.
std::string spell(const Placeholder& placeholder, Scheduler scheduler, bool in_directive) {
  if (const auto* number = std::get_if<int64_t>(&placeholder.value)) return std::to_string(*number);
  const auto quote = [&](const std::string& text) {
    return !in_directive ? quote_shell(text) : text.empty() ? "" : quote_directive(scheduler, text, placeholder.flag);
  };
  if (const auto* text = std::get_if<std::string>(&placeholder.value)) return quote(*text);
  return join(transformed(std::get<Placeholder::Words>(placeholder.value), quote), placeholder.separator);
}

std::string fill_line(const std::string& line, const TemplateValues& values, const std::string& place) {
  const std::string_view prefix = directive_prefix(values.scheduler);
  const bool in_directive = !prefix.empty() && line.starts_with(prefix);
  std::string filled;
  bool dropped = false;
  size_t done = 0;
  for (size_t open = 0; (open = line.find("{{", done)) != std::string::npos;) {
    const size_t close = line.find("}}", open);
    if (close == std::string::npos) throw InputError("{}: a placeholder is not closed with }}}}", place);
    const std::string text =
        spell(look_up(line.substr(open + 2, close - open - 2), values, place), values.scheduler, in_directive);
    dropped |= in_directive && text.empty();
    filled += line.substr(done, open - done) + text;
    done = close + 2;
  }
  return dropped ? "" : filled + line.substr(done) + "\n";
}

std::string fill_file(const fs::path& file, const TemplateValues& values, int depth) {
  const std::string bytes = read_small_file(file, kMaxFileBytes, "too large for a template");
  std::istringstream lines(TextDecoder{file, InvalidUtf8::Keep}.decode(bytes));
  std::string script;
  int number = 0;
  for (std::string line; std::getline(lines, line);) {
    const std::string place = fmt::format("{}:{}", file.string(), ++number);
    if (line == "{{directives}}") {
      for (const std::string& option : values.directives) script += directive_line(values.scheduler, option);
    } else if (line.starts_with(kInclude) && line.ends_with("}}")) {
      if (depth == kMaxIncludes) throw InputError("{}: includes go over {} files deep", place, kMaxIncludes);
      std::string name = line.substr(kInclude.size(), line.size() - kInclude.size() - 2);
      if (const size_t condition = name.rfind(kIf); condition != std::string::npos) {
        if (!is_given(look_up(name.substr(condition + kIf.size()), values, place))) continue;
        name.resize(condition);
      }
      const fs::path beside = file.parent_path() / name;
      script += fill_file(io::is_present(beside) ? beside : values.library / name, values, depth + 1);
    } else {
      script += fill_line(line, values, place);
    }
  }
  return script;
}

}  // namespace

std::string fill_template(const fs::path& file, const TemplateValues& values) {
  std::string script = fill_file(file, values, 0);
  if (!script.starts_with("#!")) throw InputError("{}: a template starts with #!/bin/bash or the like", file.string());
  for (const std::string& option : values.directives) {
    if (script.find(directive_line(values.scheduler, option)) != std::string::npos) continue;
    throw InputError("--directive: {} has no line {{{{directives}}}} to put it in", file.string());
  }
  return script;
}

}  // namespace cinch::launch
