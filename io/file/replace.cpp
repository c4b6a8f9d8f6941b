#include "io/file/replace.h"

#include "core/error.h"
#include "core/text.h"

namespace cinch::io {

bool has_mark(const fs::path& file, std::string_view mark) {
  return is_present(file) && MappedFile(file).bytes().substr(0, 4096).find(mark) != std::string_view::npos;
}

void check_replaceable(std::string_view flag, const fs::path& file, std::string_view mark) {
  if (file.empty() || is_folder(file) || !is_folder(fs::absolute(file).parent_path())) {
    throw InputError("{} {}: name a file in a folder that exists", flag, printable(file.string()));
  }
  if (!is_present(file) || has_mark(file, mark) || MappedFile(file).size() == 0) return;
  throw InputError("{} {}: that file holds something else; name another, or remove it", flag, printable(file.string()));
}

}  // namespace cinch::io
