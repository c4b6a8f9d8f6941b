#include "core/table.h"

#include <algorithm>

#include "core/utf8.h"

namespace cinch {

std::string as_table(const std::vector<std::vector<std::string>>& rows, Range numbers, const std::string& indent) {
  std::vector<int64_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], count_characters(row[i]));
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (int64_t i = 0; i < std::ssize(row); ++i) {
      const int64_t spare = widths[i] - count_characters(row[i]);
      text.append(i == 0 ? indent : "  ").append(numbers.contains(i) ? spare : 0, ' ').append(row[i]);
      if (!numbers.contains(i) && i + 1 < std::ssize(row)) text.append(spare, ' ');
    }
    text += '\n';
  }
  return text;
}

}  // namespace cinch
