#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace cinch::tools {

// Where an analysis puts its files.
class ResultsFolder {
 public:
  // Changes nothing. Refuses a folder within a checkpoint, and one that holds a file of these names. `force`
  // allows those of an earlier analysis, which its JSON file shows: the first name, and the first to be written.
  ResultsFolder(std::filesystem::path path, std::vector<std::string> names, bool force);

  const std::filesystem::path& path() const { return path_; }
  // Refuses a folder that cannot be written to.
  void create() const;
  void remove_results() const;

 private:
  std::filesystem::path path_;
  std::vector<std::string> names_;
};

// Within a stored model's run. `step` is nothing for one that was imported.
std::filesystem::path usual_results_folder(const std::filesystem::path& model, std::optional<int64_t> step);

}  // namespace cinch::tools
