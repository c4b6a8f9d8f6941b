#include "io/tokenizer/hf_files.h"

#include <algorithm>

#include "core/error.h"
#include "io/file/atomic_output.h"
#include "io/file/json.h"

namespace cinch::io {
namespace {

constexpr int64_t kLargestHfFile = 64 << 20;
constexpr const char* kTemplateFolder = "additional_chat_templates";

void read_into(HfFiles& files, const fs::path& folder, const fs::path& name) {
  if (!is_present(folder / name)) return;
  const MappedFile file(folder / name);
  if (file.size() > kLargestHfFile) throw InputError("{} is larger than the limit of 64 MiB", (folder / name).string());
  files[name.string()] = file.bytes();
}

// The whole numbers that a key of a JSON file holds, alone or in a list.
std::vector<int32_t> numbers_at(const HfFiles& files, const std::string& name, const char* key) {
  if (!files.contains(name)) return {};
  nlohmann::json value;
  try {
    value = parse_json<nlohmann::json>(files.at(name)).value(key, nlohmann::json());
  } catch (const Json::exception&) {
    throw InputError("{} is not a JSON object; copy it again", name);
  }
  std::vector<int32_t> numbers;
  for (const nlohmann::json& item : value) {
    if (item.is_number_unsigned() && item <= INT32_MAX) numbers.push_back(item.get<int32_t>());
  }
  return numbers;
}

}  // namespace

HfFiles read_tokenizer_files(const fs::path& folder) {
  HfFiles files;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
                           "chat_template.jinja", "chat_template.json", "vocab.json", "merges.txt", "vocab.txt",
                           "tokenizer.model", "spiece.model", "tekken.json"}) {
    read_into(files, folder, name);
  }
  for (const fs::path& path : list_folder(folder / kTemplateFolder)) {
    if (path.extension() == ".jinja") read_into(files, folder, kTemplateFolder / path.filename());
  }
  for (const fs::path& path : list_folder(folder)) {
    const bool is_code = path.filename().string().starts_with("tokenization_") && path.extension() == ".py";
    if (is_code) read_into(files, folder, path.filename());
  }
  return files;
}

HfFiles read_config_files(const fs::path& folder) {
  HfFiles files;
  read_into(files, folder, "config.json");
  // So common a name may be another program's.
  std::erase_if(files, [](const auto& file) { return file.second.find("\"model_type\"") == std::string::npos; });
  read_into(files, folder, "generation_config.json");
  return files;
}

HfFiles read_hf_files(const fs::path& folder) {
  HfFiles files = read_tokenizer_files(folder);
  files.merge(read_config_files(folder));
  return files;
}

void write_hf_files(const HfFiles& files, const fs::path& folder) {
  for (const auto& [name, content] : files) {
    const fs::path path = folder / name;
    std::error_code error;
    fs::create_directories(path.parent_path(), error);
    if (error) throw RunError("cannot create {}: {}", path.parent_path().string(), error.message());
    write_atomically(path, content);
  }
}

std::vector<int32_t> end_ids(const HfFiles& files) {
  std::vector<int32_t> ids;
  for (const char* name : {"config.json", "generation_config.json"}) {
    for (const int32_t id : numbers_at(files, name, "eos_token_id")) {
      if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
    }
  }
  return ids;
}

int64_t stated_context(const HfFiles& files) {
  const std::vector<int32_t> stated = numbers_at(files, "config.json", "max_position_embeddings");
  return stated.empty() ? 0 : stated.front();
}

}  // namespace cinch::io
