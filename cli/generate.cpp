#include "tools/generate/generate.h"
#include "cli/command.h"

namespace cinch::cli {

Command declare_generate(CLI::App& app) {
  constexpr int64_t kMostTokens = 1 << 24;
  const auto request = std::make_shared<tools::GenerateRequest>();
  CLI::App& command = *app.add_subcommand("generate", "Continue a prompt with a trained model");
  add_positional(command, "RUN", request->run, kStoredModelHelp)->required();
  add_positional(command, "OVERRIDES", request->overrides,
                 "device=, threads=, train.precision=, data.sequence= or data.bos=");
  // Not bound to the optional, which an empty value would leave unset.
  CLI::Option* prompt = command.add_option_function<std::string>(
      "-p,--prompt", [request](const std::string& text) { request->prompt = text; },
      "The text to continue (default: standard input, unless that is a terminal)");
  CLI::Option* prompt_file =
      command.add_option("--prompt-file", request->prompt_file, "A file that holds it; - is standard input")
          ->type_name("FILE")
          ->excludes(prompt);
  command.add_option("--prompts", request->prompts, "JSON Lines, each with a prompt; prints a line of --json for each")
      ->type_name("FILE")
      ->excludes(prompt, prompt_file);
  CLI::Option* chat =
      command.add_flag("--chat", request->chat, "Answer the prompt as a user's message, by the model's chat template");
  command
      .add_option_function<std::string>(
          "--system", [request](const std::string& text) { request->system = text; },
          "A system message to go before it")
      ->needs(chat);
  command.add_option("-n,--tokens", request->tokens, "The most tokens to write (default: 256)")
      ->check(CLI::Range(int64_t{1}, kMostTokens));
  inference::Sampling& sampling = request->sampling;
  CLI::Option* greedy = command.add_flag("--greedy", request->greedy, "Always take the likeliest token");
  command.add_option("--temperature", sampling.temperature, "Divides the logits; 0 is greedy (default: 1)")
      ->excludes(greedy);
  command.add_option("--top-k", sampling.top_k, "Draw from so many of the likeliest tokens (default: 0, for all)")
      ->check(CLI::Range(int64_t{0}, int64_t{INT32_MAX}))
      ->excludes(greedy);
  command
      .add_option("--top-p", sampling.top_p, "Draw from the fewest tokens that are this likely together (default: 1)")
      ->excludes(greedy);
  command.add_option("--seed", sampling.seed, "The same seed gives the same text (default: 0)")
      ->check(CLI::Range(int64_t{0}, int64_t{INT64_MAX}));
  command.add_option("--tokenizer", request->tokenizer, "A tokenizer's file or folder, or bytes (default: the run's)")
      ->type_name("PATH");
  command.add_flag("--json", request->json, "Print one JSON value, with the ids");
  return as_one_task(command, request, tools::generate_command);
}

}  // namespace cinch::cli
