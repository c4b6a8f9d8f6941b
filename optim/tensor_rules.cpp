#include "optim/tensor_rules.h"

#include <fmt/core.h>
#include <fnmatch.h>

#include <algorithm>

#include "core/text.h"

namespace cinch::optim {
namespace {

using ByPattern = std::map<std::string, double>;

bool matches(const std::string& pattern, const std::string& tensor) {
  return fnmatch(pattern.c_str(), tensor.c_str(), 0) == 0;
}

bool thaws(const std::string& pattern) { return pattern.starts_with('!'); }
std::string without_mark(const std::string& pattern) { return pattern.substr(thaws(pattern) ? 1 : 0); }

// Null if none matches.
const ByPattern::value_type* longest_match(const ByPattern& values, const std::string& tensor) {
  const ByPattern::value_type* longest = nullptr;
  for (const auto& entry : values) {
    if (matches(entry.first, tensor) && (longest == nullptr || entry.first.size() > longest->first.size()))
      longest = &entry;
  }
  return longest;
}

void check_matches(const Settings& settings, const std::string& key, const std::string& pattern,
                   std::span<const TensorShape> tensors) {
  if (std::ranges::any_of(tensors, [&](const TensorShape& tensor) { return matches(pattern, tensor.name); })) return;
  settings.refuse(key, fmt::format("'{}' matches no tensor; a pattern must cover a whole name such as {}, with * for "
                                   "any text",
                                   printable(pattern), tensors[tensors.size() / 2].name));
}

void check_values(const Settings& settings, const std::string& key, const ByPattern& values,
                  std::span<const TensorShape> tensors) {
  for (const auto& [pattern, value] : values) {
    check_matches(settings, key, pattern, tensors);
    for (const TensorShape& tensor : tensors) {
      if (!matches(pattern, tensor.name)) continue;
      const auto& [longest, its_value] = *longest_match(values, tensor.name);
      if (longest.size() > pattern.size() || its_value == value) continue;
      settings.refuse(key, fmt::format("'{}' and '{}' both match {}, and neither is longer; change one",
                                       printable(longest), printable(pattern), tensor.name));
    }
  }
}

}  // namespace

TensorRules TensorRules::read(Settings& settings) {
  return {settings.named_reals("optimizer.lr_mults", kNonNegative),
          settings.named_reals("optimizer.weight_decays", kNonNegative), settings.words("optimizer.freeze")};
}

void TensorRules::check(const Settings& settings, std::span<const TensorShape> tensors) const {
  check_values(settings, "optimizer.lr_mults", lr_mults, tensors);
  check_values(settings, "optimizer.weight_decays", weight_decays, tensors);
  for (const std::string& pattern : freeze) check_matches(settings, "optimizer.freeze", without_mark(pattern), tensors);
  const auto frozen = std::ranges::count_if(tensors, [&](const TensorShape& tensor) { return freezes(tensor.name); });
  if (!freeze.empty() && frozen == 0)
    settings.refuse("optimizer.freeze",
                    R"(freezes nothing; put a pattern before its exceptions, as in ["*", "!*norm*"])");
  if (frozen == std::ssize(tensors))
    settings.refuse("optimizer.freeze", "leaves nothing to train; end it with an exception, such as \"!*norm*\"");
}

bool TensorRules::freezes(const std::string& tensor) const {
  const auto last = std::find_if(freeze.rbegin(), freeze.rend(),
                                 [&](const std::string& pattern) { return matches(without_mark(pattern), tensor); });
  return last != freeze.rend() && !thaws(*last);
}

double TensorRules::lr_mult(const std::string& tensor) const {
  const auto* found = longest_match(lr_mults, tensor);
  return found != nullptr ? found->second : 1;
}

std::optional<double> TensorRules::weight_decay(const std::string& tensor) const {
  const auto* found = longest_match(weight_decays, tensor);
  return found != nullptr ? std::optional(found->second) : std::nullopt;
}

}  // namespace cinch::optim
