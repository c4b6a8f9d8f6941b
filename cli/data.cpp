#include <CLI/CLI.hpp>

#include "io/data/token_formats.h"
#include "tools/prepare/command.h"

namespace cinch::launch {
namespace {

constexpr const char* kTokenizers = "A tokenizer.json, its folder, a tiktoken file, or bytes";
constexpr int64_t kLastPosition = int64_t{1} << 62;

void declare_prepare(CLI::App& command, DataArguments& arguments) {
  command.add_option("FILES", arguments.files, "Text or JSON Lines, plain, gzip or zstd; or patterns, in quotes")
      ->required()
      ->type_name("");
  command.add_option("-o,--output", arguments.output, "Write PREFIX.bin and PREFIX.idx")
      ->required()
      ->type_name("PREFIX");
  command.add_option("-t,--tokenizer", arguments.tokenizer, kTokenizers)->required()->type_name("PATH");
  command.add_option("--split", arguments.split, "Hold out this part of the documents, such as 0.001, as PREFIX-valid");
  command.add_option("--bos", arguments.bos, "The id that starts each document, or none (default: the tokenizer's)")
      ->type_name("ID");
  command.add_option("--eos", arguments.eos, "The id that follows each document, or none (default: the tokenizer's)")
      ->type_name("ID");
  command.add_option("--field", arguments.field, "The records' text (default: text, or after a prompt, completion)")
      ->type_name("NAME");
  command.add_option("--prompt-field", arguments.prompt_field, "Put this field first, and mask it in PREFIX.mask")
      ->type_name("NAME");
  command.add_option("--documents", arguments.documents, "What is one document of plain text (default: file)")
      ->check(CLI::IsMember({"file", "line", "paragraph"}));
  command.add_option("--format", arguments.format, "By default, files named .jsonl, .ndjson or .json are JSON Lines")
      ->check(CLI::IsMember({"text", "jsonl"}));
  command.add_option("--dtype", arguments.dtype, "By default, the smaller that holds every id")
      ->check(CLI::IsMember({"uint16", "int32"}));
  command.add_option("--threads", arguments.threads, "By default, one for each CPU")->check(CLI::Range(1, 1024));
  command.add_flag("--replace-invalid", arguments.replace_invalid, "Take what is not valid Unicode as U+FFFD");
  command.add_flag("--overwrite", arguments.overwrite, "Replace the files of that prefix, once the new ones are whole");
  command.add_flag("--json", arguments.json, "Print one JSON value");
}

void declare_survey(CLI::App& command, DataArguments& arguments) {
  command.add_option("FILES", arguments.files, "Token files, prefixes, folders or patterns, as in data.train")
      ->required()
      ->type_name("");
  command.add_option("-t,--tokenizer", arguments.tokenizer, kTokenizers)->type_name("PATH");
  command.add_option("--eos", arguments.eos, "The id that ends a document, or none (default: the tokenizer's)")
      ->type_name("ID");
  command.add_option("--dtype", arguments.dtype, "The type of the ids in files that have no header")
      ->check(CLI::IsMember(io::raw_types()));
  command.add_option("--from", arguments.from, "The first token to show (default: 0)")
      ->check(CLI::Range(int64_t{0}, kLastPosition).description(""));
  command.add_option("--count", arguments.count, "How many to show (default: 32, or with --decode, all)")
      ->check(CLI::Range(int64_t{0}, kLastPosition).description(""));
  command.add_flag("--no-scan", arguments.no_scan, "Count only what the headers tell");
  CLI::Option* json = command.add_flag("--json", arguments.json, "Print one JSON value");
  command.add_flag("--decode", arguments.decode, "Print only the text")->excludes(json);
}

}  // namespace

void declare_data(CLI::App& app, DataArguments& arguments) {
  CLI::App* data = app.add_subcommand("data", "Tokenize a corpus (prepare), or look into token files (inspect)");
  data->require_subcommand(1);
  declare_prepare(*data->add_subcommand("prepare", "Tokenize text and JSON Lines into Megatron's .bin and .idx"),
                  arguments);
  declare_survey(*data->add_subcommand("inspect", "Count the tokens and documents of token files, and decode them"),
                 arguments);
}

int data_command(const CLI::App& app, const DataArguments& arguments) {
  return app.get_subcommand("data")->got_subcommand("prepare") ? prepare_command(arguments) : survey_command(arguments);
}

}  // namespace cinch::launch
