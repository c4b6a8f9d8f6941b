#include "cli/command.h"
#include "io/data/token_formats.h"
#include "tools/prepare/command.h"

namespace cinch::cli {
namespace {

using tools::data::Division;
using tools::data::Format;

constexpr const char* kTokenizers = "A tokenizer.json, its folder, a tiktoken file, or bytes";
constexpr int64_t kLastPosition = int64_t{1} << 62;

}  // namespace

Command declare_data_prepare(CLI::App& data) {
  const auto request = std::make_shared<tools::data::PrepareRequest>();
  CLI::App& command =
      *data.add_subcommand("prepare", "Tokenize text, JSON Lines and Parquet into Megatron's .bin and .idx");
  add_positional(command, "FILES", request->files,
                 "Text or JSON Lines, plain, gzip or zstd; Parquet; folders; or patterns, in quotes")
      ->required();
  command.add_option("-o,--output", request->output, "Write PREFIX.bin and PREFIX.idx")
      ->required()
      ->type_name("PREFIX");
  command.add_option("-t,--tokenizer", request->tokenizer, kTokenizers)->required()->type_name("PATH");
  command.add_option("--split", request->split, "Hold out this part of the documents, such as 0.001, as PREFIX-valid");
  command.add_option("--bos", request->bos, "The id that starts each document, or none (default: the tokenizer's)")
      ->type_name("ID");
  command.add_option("--eos", request->eos, "The id that follows each document, or none (default: the tokenizer's)")
      ->type_name("ID");
  command
      .add_option("--field", request->field,
                  "The records' text, such as meta.body (default: text, or after a prompt, completion)")
      ->type_name("NAME");
  command.add_option("--prompt-field", request->prompt_field, "Put this field first, and mask it in PREFIX.mask")
      ->type_name("NAME");
  add_choice(command, "--documents", request->documents, "What is one document of plain text (default: file)",
             {{"file", Division::File}, {"line", Division::Line}, {"paragraph", Division::Paragraph}});
  add_choice(command, "--format", request->format, "By default, each file's name tells",
             {{"text", Format::Text}, {"jsonl", Format::JsonLines}, {"parquet", Format::Parquet}});
  add_choice(command, "--dtype", request->is_wide, "By default, the smaller that holds every id",
             {{"uint16", false}, {"int32", true}});
  command.add_option("--threads", request->threads, "By default, one for each CPU")->check(CLI::Range(1, 1024));
  command.add_flag_callback(
      "--replace-invalid", [request] { request->invalid = InvalidUtf8::Replace; },
      "Take what is not valid Unicode as U+FFFD");
  command.add_flag("--special-as-text", request->special_as_text,
                   "Tokenize the spellings of special tokens as plain text");
  command.add_flag("--overwrite", request->overwrite, "Replace the files of that prefix, once the new ones are whole");
  add_json(command, request->json);
  return {command, [request] {
            run_with_help(
                request->output, [&] { tools::data::prepare_command(*request); },
                [&](const HasEnded& has_ended) { tools::data::help_prepare_command(*request, has_ended); });
            return 0;
          }};
}

Command declare_data_inspect(CLI::App& data) {
  const auto request = std::make_shared<tools::data::InspectRequest>();
  CLI::App& command = *data.add_subcommand("inspect", "Count the tokens and documents of token files, and decode them");
  add_positional(command, "FILES", request->files, "Token files, prefixes, folders or patterns, as in data.train")
      ->required();
  command.add_option("-t,--tokenizer", request->tokenizer, kTokenizers)->type_name("PATH");
  command.add_option("--eos", request->eos, "The id that ends a document, or none (default: the tokenizer's)")
      ->type_name("ID");
  command.add_option("--dtype", request->dtype, "The type of the ids in files that have no header")
      ->check(CLI::IsMember(io::raw_types()));
  command.add_option("--from", request->from, "The first token to show (default: 0)")
      ->check(CLI::Range(int64_t{0}, kLastPosition).description(""));
  command.add_option("--count", request->count, "How many to show (default: 32, or with --decode, all)")
      ->check(CLI::Range(int64_t{0}, kLastPosition).description(""));
  command.add_flag("--no-scan", request->no_scan, "Count only what the headers tell");
  CLI::Option* json = add_json(command, request->json);
  command.add_flag("--decode", request->decode, "Print only the text")->excludes(json);
  return as_one_task(command, request, tools::data::inspect_command);
}

}  // namespace cinch::cli
