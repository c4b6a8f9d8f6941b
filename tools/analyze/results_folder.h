#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/analyze/command.h"

namespace cinch::tools {

struct Picture {
  std::string name;  // Of its file, without the extension.
  std::string svg;
};

// Where an analysis puts its JSON file and its pictures: what -o names, or else a folder within the model's run.
class ResultsFolder {
 public:
  // Changes nothing. Refuses a folder within a checkpoint, and one that holds a file of these names, unless --force is
  // given and the JSON file shows that they are an earlier analysis's. `step` is nothing for an imported model.
  ResultsFolder(const AnalyzeRequest& request, std::optional<int64_t> step, std::string json_name,
                const std::vector<std::string>& picture_names);

  const std::filesystem::path& path() const { return path_; }
  // Refuses a folder that cannot be written to.
  void create() const;
  // The first call removes earlier results. Later ones replace the JSON file, and add the pictures that are new.
  void write(const std::string& json, const std::vector<Picture>& pictures);

 private:
  std::filesystem::path path_;
  std::vector<std::string> names_;  // The JSON file's comes first. It is the first to be written, and the last to go.
  bool has_written_ = false;
};

}  // namespace cinch::tools
