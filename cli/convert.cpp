#include "cli/convert.h"

#include <CLI/CLI.hpp>

#include "core/output.h"
#include "parallel/plan/layout.h"

namespace cinch::launch {

void declare_import(CLI::App& app, tools::convert::ImportRequest& request) {
  CLI::App* command = app.add_subcommand("import", "Convert a Hugging Face model's folder, or an lm-engine YAML file");
  command->add_option("SOURCE", request.source, "The folder or the file")->required()->type_name("");
  command
      ->add_option("OUTPUT", request.output,
                   "A new folder for a model; a new .yaml file for lm-engine's settings (default: standard output)")
      ->type_name("");
  command->add_option("--gpus", request.gpus, "How many GPUs the lm-engine file was written for")
      ->check(CLI::Range(1, parallel::kMaxRanks));
}

void declare_export(CLI::App& app, tools::convert::ExportRequest& request) {
  CLI::App* command = app.add_subcommand("export", "Write a folder for `transformers`, or the weights alone");
  command->add_option("RUN", request.run, "A run's folder, one of its checkpoints, or an imported model")
      ->required()
      ->type_name("");
  command->add_option("FOLDER_OR_FILE", request.output, "A new folder, or a .safetensors file")
      ->required()
      ->type_name("");
  command->add_option("--tokenizer", request.tokenizer, "A tokenizer's file or folder, or bytes (default: the run's)")
      ->type_name("PATH");
  command->add_option("--context", request.context, "The context length to state (default: the model's own)")
      ->check(CLI::Range(1, 1 << 24));
  command->add_option("--dtype", request.dtype, "Of the weights (default: fp32)")
      ->check(CLI::IsMember({"fp32", "bf16"}));
}

int import_command(const tools::convert::ImportRequest& request) {
  let_writes_fail();
  tools::convert::import_model(request, stdout, stderr);
  return 0;
}

int export_command(const tools::convert::ExportRequest& request) {
  let_writes_fail();
  tools::convert::export_model(request, stderr);
  return 0;
}

}  // namespace cinch::launch
