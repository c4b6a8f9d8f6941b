#include "core/settings.h"

#include "core/error.h"
#include "core/yaml.h"
#include "io/data/data_settings.h"
#include "tests/fuzz/fuzz.h"

namespace cinch::fuzz {
namespace {

// The data's own keys, and one of each other kind.
ResolvedSettings resolve(const SettingsNode& tree) {
  Keys keys = io::DataSettings::keys();
  keys.insert(keys.end(), {"a.kind", "a.count", "a.rate", "a.flag", "a.keep", "b.c.counts", "b.c.rates", "words", "out",
                           "design", "design.kind", "design.depth"});
  Settings settings(io::DataSettings::without_lists(tree), keys);
  const io::DataSettings data = io::DataSettings::read(settings, tree, 1000);
  if (settings.choice("a.kind", {"one", "two"}) == "one") settings.integer("a.count", {.min = -5}, 1);
  settings.real("a.rate", kPositive, 1);
  settings.flag("a.flag", false);
  settings.integer_or("all", "a.keep", {});
  if (settings.has("b.c.counts")) settings.integers("b.c.counts", {});
  settings.reals("b.c.rates", kBelowOne, {{0.5}});
  if (settings.is_list("words")) settings.choices("words", {"yes", "no"});
  if (!settings.is_list("words")) settings.choice("words", {"yes", "no"});
  if (settings.kind("design", {"plain", "deep"}, {"deep"}) == "deep") settings.integer("design.depth", {}, 1);
  settings.output_path("out", "runs/default");
  settings.check_all_read();
  ResolvedSettings resolved = settings.resolved();
  data.record_lists(resolved);
  return resolved;
}

}  // namespace

// A file of settings, and then overrides. What they resolve to must read back the same, or a run could not resume.
void settings(std::string_view input) {
  SettingsNode tree = parse_settings(std::string(take_part(input)), "fuzz.yaml");
  Keys overrides;
  while (!input.empty()) overrides.emplace_back(take_part(input));
  apply_overrides(tree, overrides);
  const std::string yaml = resolve(tree).yaml();
  try {
    ensure(resolve(parse_settings(yaml, "config.yaml")).yaml() == yaml, "resolved settings read back the same");
  } catch (const InputError& error) {
    throw RunError("resolved settings are refused: {}\n{}", error.what(), yaml);
  }
}

}  // namespace cinch::fuzz
