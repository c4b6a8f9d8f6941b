#include "tests/support/files.h"

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "core/error.h"

namespace cinch::test {

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "cinch-test-XXXXXX";
  ensure(mkdtemp(name.data()) != nullptr, "a temporary folder can be made");
  path_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

fs::path Scratch::write(const std::string& name, const std::string& bytes) const {
  fs::create_directories((path_ / name).parent_path());
  std::ofstream(path_ / name, std::ios::binary) << bytes;
  return path_ / name;
}

std::string read_file(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

std::string npy_header(const std::string& type, const std::string& shape) {
  const std::string fields = fmt::format("{{'descr': '{}', 'fortran_order': False, 'shape': ({}), }}\n", type, shape);
  return std::string("\x93NUMPY\x01\x00", 8) + bytes_of(std::vector{static_cast<uint16_t>(fields.size())}) + fields;
}

testing::AssertionResult refuses(const std::function<void()>& action, const std::vector<std::string>& parts) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (error.exit_status() != kExitBadInput) return testing::AssertionFailure() << "not bad input: " << message;
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) {
        return testing::AssertionFailure() << "no '" << part << "' in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was refused";
}

}  // namespace cinch::test
