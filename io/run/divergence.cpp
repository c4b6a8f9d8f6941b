#include "io/run/divergence.h"

#include "core/error.h"
#include "io/file/atomic_output.h"
#include "io/file/json.h"

namespace cinch::io {
namespace {

constexpr int kFormat = 1;
constexpr const char* kFormatKey = "cinch_divergence_format";

}  // namespace

void record_divergence(const fs::path& run, const std::string& cause) {
  write_atomically(run / kDivergenceName, Json{{kFormatKey, kFormat}, {"cause", cause}}.dump(2) + "\n");
}

std::optional<std::string> read_divergence(const fs::path& run) {
  const fs::path file = run / kDivergenceName;
  if (!is_present(file)) return std::nullopt;
  try {
    const auto json = parse_json<nlohmann::json>(MappedFile(file).bytes());
    if (integer_in(json.at(kFormatKey)) > kFormat) {
      throw InputError("{} was written by a newer cinch; use that one", file.string());
    }
    return json.at("cause").get<std::string>();
  } catch (const Json::exception&) {
    throw InputError("{} is damaged; remove it", file.string());
  }
}

}  // namespace cinch::io
