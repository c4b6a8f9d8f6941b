#pragma once

#include <functional>
#include <iterator>
#include <type_traits>
#include <vector>

namespace cinch {

// What `project`, a function or a pointer to a member, gives for each of the items.
template <typename Items, typename Project>
auto transformed(const Items& items, Project project) {
  std::vector<std::decay_t<std::invoke_result_t<Project, decltype(*std::begin(items))>>> results;
  results.reserve(std::size(items));
  for (const auto& item : items) results.push_back(std::invoke(project, item));
  return results;
}

}  // namespace cinch
