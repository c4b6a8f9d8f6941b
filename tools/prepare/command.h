#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace CLI {
class App;
}

// `cinch data`, as one process.
namespace cinch::launch {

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

void declare_data(CLI::App& app, DataArguments& arguments);

// These return the exit status, or throw.
int data_command(const CLI::App& app, const DataArguments& arguments);
int prepare_command(const DataArguments& arguments);
int survey_command(const DataArguments& arguments);

}  // namespace cinch::launch
