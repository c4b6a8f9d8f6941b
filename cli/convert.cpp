#include "cli/command.h"
#include "tools/convert/export.h"
#include "tools/convert/import.h"

namespace cinch::cli {

using tools::convert::ExportRequest;
using tools::convert::ImportRequest;

Command declare_import(CLI::App& app) {
  const auto request = std::make_shared<ImportRequest>();
  CLI::App& command = *app.add_subcommand("import", "Convert a Hugging Face model's folder, or an lm-engine YAML file");
  add_positional(command, "SOURCE", request->source, "The folder or the file")->required();
  add_positional(command, "OUTPUT", request->output,
                 "A new folder for a model; a new .yaml file for lm-engine's settings (default: standard output)");
  add_ranks(command, "--gpus", request->gpus, "How many GPUs the lm-engine file was written for");
  return as_one_task(command, request, tools::convert::import_command, &ImportRequest::output);
}

Command declare_export(CLI::App& app) {
  const auto request = std::make_shared<ExportRequest>();
  CLI::App& command = *app.add_subcommand("export", "Write a folder for `transformers`, or the weights alone");
  add_positional(command, "RUN", request->run, kStoredModelHelp)->required();
  add_positional(command, "FOLDER_OR_FILE", request->output, "A new folder, or a .safetensors file")->required();
  command.add_option("--tokenizer", request->tokenizer, "A tokenizer's file or folder, or bytes (default: the run's)")
      ->type_name("PATH");
  command.add_option("--context", request->context, "The context length to state (default: the model's own)")
      ->check(CLI::Range(1, 1 << 24));
  command.add_option("--shard-size", request->shard_bytes, "The most weights in one file of the folder (default: 5GB)")
      ->transform(CLI::AsSizeValue(true))
      ->check(CLI::Range(int64_t{1}, int64_t{1} << 50).description(""))
      ->type_name("SIZE");
  add_choice(command, "--dtype", request->dtype, "Of the weights (default: fp32)",
             {{"fp32", io::StoredAs::F32}, {"bf16", io::StoredAs::BF16}});
  return as_one_task(command, request, tools::convert::export_command, &ExportRequest::output);
}

}  // namespace cinch::cli
