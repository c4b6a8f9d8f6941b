#include "tools/prepare/prepared_report.h"

#include <fmt/core.h>

#include "core/text.h"
#include "io/data/data_files.h"
#include "io/file/json.h"

namespace cinch::tools {
namespace {

using io::corpus::Counts;
using io::corpus::Preparation;

std::string train_file(const Preparation& job) { return job.prefix.string() + ".bin"; }
std::string valid_file(const Preparation& job) { return io::held_out_prefix(job.prefix).string() + ".bin"; }
const char* type_of(const Preparation& job) { return job.is_wide ? "int32" : "uint16"; }

}  // namespace

std::vector<std::string> settings_to_train(const Preparation& job, const std::string& tokenizer) {
  const io::TokenSpec& tokens = job.tokens;
  const int64_t vocab = std::max(tokens.tokenizer.size(), int64_t{tokens.eos.value_or(0)} + 1);
  std::vector<std::string> settings{fmt::format("model.vocab={}", vocab), "data.train=" + train_file(job)};
  if (job.split > 0) settings.insert(settings.end(), {"data.valid=" + valid_file(job), "data.split=null"});
  settings.push_back("data.tokenizer=" + tokenizer);
  if (tokens.bos || tokens.tokenizer.bos()) {
    settings.push_back("data.bos=" + (tokens.bos ? std::to_string(*tokens.bos) : "none"));
  }
  if (tokens.eos) settings.push_back(fmt::format("data.eos={}", *tokens.eos));
  return settings;
}

std::string prepared_text(const Preparation& job, const io::corpus::Prepared& prepared) {
  const auto line = [&](const std::string& file, const Counts& counts) {
    return fmt::format("{}: {} of {} in {}{}\n", file, counted(counts.tokens, "token"), type_of(job),
                       counted(counts.documents, "document"),
                       job.fields.prompt.empty() ? "" : ", with " + counted(counts.targets, "target"));
  };
  return line(train_file(job), prepared.train) + (job.split > 0 ? line(valid_file(job), prepared.valid) : "");
}

std::string prepared_json(const Preparation& job, const io::corpus::Prepared& prepared,
                          const std::vector<std::string>& settings) {
  const auto pair = [](const std::string& file, const Counts& counts) {
    return io::Json{
        {"path", file}, {"tokens", counts.tokens}, {"documents", counts.documents}, {"targets", counts.targets}};
  };
  const io::Json json{{"train", pair(train_file(job), prepared.train)},
                      {"valid", job.split > 0 ? pair(valid_file(job), prepared.valid) : io::Json()},
                      {"type", type_of(job)},
                      {"empty_records", prepared.empty_records},
                      {"forced_cuts", prepared.forced_cuts},
                      {"settings", settings}};
  return json.dump(-1, ' ', false, io::Json::error_handler_t::replace) + "\n";
}

}  // namespace cinch::tools
