#include "tools/analyze/depth/folder.h"

#include "io/file/files.h"
#include "tools/analyze/depth/pictures.h"

namespace cinch::tools::depth {
namespace {

constexpr const char* kJsonName = "analysis.json";

std::vector<std::string> file_names() {
  std::vector<std::string> names{kJsonName};
  for (const std::string& name : analysis_picture_names()) names.push_back(name + ".svg");
  return names;
}

}  // namespace

FindingsFolder::FindingsFolder(const AnalyzeRequest& request, std::optional<int64_t> step)
    : ResultsFolder(request.output.empty() ? usual_results_folder(request.run, step) : expand_home(request.output),
                    file_names(), request.force) {}

void FindingsFolder::write(const Findings& findings) const {
  if (findings.all.size() == 1) remove_results();
  const std::string json = findings_json(findings);
  io::write_atomically(path() / kJsonName, json);
  for (const auto& [name, svg] : analysis_pictures(json)) {
    if (!io::is_present(path() / (name + ".svg"))) io::write_atomically(path() / (name + ".svg"), svg);
  }
}

}  // namespace cinch::tools::depth
