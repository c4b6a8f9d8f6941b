#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

namespace cinch::test {

namespace fs = std::filesystem;

// A folder that is removed with the test.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  fs::path operator/(const std::string& name) const { return path_ / name; }
  fs::path write(const std::string& name, const std::string& bytes) const;

 private:
  fs::path path_;
};

std::string read_file(const fs::path& path);

template <typename Value>
std::string bytes_of(const std::vector<Value>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Value)};
}

// A version 1 .npy header, such as npy_header("<u2", "100,").
std::string npy_header(const std::string& type, const std::string& shape);

// Succeeds if `action` throws an error of exit status 2 whose message holds every one of `parts`.
testing::AssertionResult refuses(const std::function<void()>& action, const std::vector<std::string>& parts);

}  // namespace cinch::test
