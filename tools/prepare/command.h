#pragma once

#include <cstdint>
#include <string>
#include <vector>

// `cinch data`, as one process.
namespace cinch::tools {

// Of both its commands. What was not given is empty, or negative.
struct DataArguments {
  std::vector<std::string> files;
  std::string tokenizer;
  std::string eos;
  std::string dtype;
  bool json = false;

  std::string output;
  std::string bos;
  std::string format;
  std::string field;
  std::string prompt_field;
  std::string documents = "file";
  double split = 0;
  int threads = -1;
  bool replace_invalid = false;
  bool overwrite = false;

  int64_t from = 0;
  int64_t count = -1;
  bool decode = false;
  bool no_scan = false;
};

void prepare_command(const DataArguments& arguments);
void survey_command(const DataArguments& arguments);

}  // namespace cinch::tools
