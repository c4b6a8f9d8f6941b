#include "tools/generate/generate.h"

#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "core/clock.h"
#include "core/output.h"
#include "core/text.h"
#include "inference/decoder.h"
#include "io/file/json.h"
#include "tools/generate/prompts.h"
#include "tools/generate/whole_text.h"

namespace cinch::tools {
namespace {

void check(const GenerateRequest& request) {
  const inference::Sampling& sampling = request.sampling;
  if (!std::isfinite(sampling.temperature) || sampling.temperature < 0) {
    throw InputError("--temperature is {}, and must be a finite number from 0 on", sampling.temperature);
  }
  if (std::isnan(sampling.top_p) || sampling.top_p <= 0 || sampling.top_p > 1) {
    throw InputError("--top-p is {}, and must be over 0 and at most 1", sampling.top_p);
  }
  for (const std::string& word : request.overrides) {
    const auto sets = [&](const char* key) { return word.starts_with(key); };
    if (sets("device=") || sets("threads=") || sets("train.precision=") || sets("train.stream_precision=") ||
        sets("data.sequence=") || sets("data.bos=")) {
      continue;
    }
    throw InputError(
        "'{}' is none of device=, threads=, train.precision=, data.sequence= and data.bos=; a prompt goes in quotes "
        "after --prompt",
        printable(word));
  }
}

// A vocabulary is often padded, and a tokenizer may have gaps.
std::vector<int32_t> allowed_ids(const io::TokenSpec& tokens, int64_t vocab) {
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < vocab; ++id) {
    if (tokens.stops_at(id) || !tokens.tokenizer.decode({&id, 1}).empty()) ids.push_back(id);
  }
  return ids;
}

// Each draw but the first took one pass.
std::optional<double> tokens_per_second(const inference::Completion& completion) {
  const int64_t passes = std::ssize(completion.ids) - (completion.ended ? 0 : 1);
  return passes > 0 ? std::optional(static_cast<double>(passes) / completion.seconds) : std::nullopt;
}

std::string speed_of(const inference::Completion& completion, int64_t prompt_tokens) {
  const std::optional<double> speed = tokens_per_second(completion);
  return fmt::format("Read {} in {}, and wrote {}{}{}.\n", counted(prompt_tokens, "token"),
                     with_seconds(completion.prompt_seconds), with_commas(std::ssize(completion.ids)),
                     speed ? fmt::format(" at {:.1f} tokens/s", *speed) : "",
                     completion.ended ? ", to the end of a document" : "");
}

// For sequences of so many tokens.
std::string size_of_cache(const inference::Decoder& decoder, int64_t tokens) {
  const int64_t bytes = decoder.batch() * decoder.cache_bytes(tokens);
  const int64_t twins = decoder.batch() * decoder.cache_bytes(tokens, true);
  if (bytes == 0) return "";
  return fmt::format("The cache for {} takes {}, {:.3g}% of a constant-width twin's {}.\n",
                     counted(decoder.batch() * tokens, "token"), as_bytes(bytes),
                     100 * static_cast<double>(bytes) / static_cast<double>(twins), as_bytes(twins));
}

void note_long_prompts(const inference::Decoder& decoder, const std::vector<inference::Decoder::Prompt>& prompts) {
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (decoder.capacity(prompts[i]) >= std::ssize(prompts[i])) continue;
    fmt::print(stderr, "{} has {}, of which the model sees the last {} (data.sequence).\n",
               prompts.size() == 1 ? "The prompt" : fmt::format("Prompt {}", i + 1),
               counted(std::ssize(prompts[i]), "token"), with_commas(decoder.capacity(prompts[i])));
  }
}

std::string as_json(const inference::Completion& completion, const std::string& prompt,
                    const std::vector<int32_t>& prompt_ids, const io::Tokenizer& tokenizer,
                    const inference::Decoder& decoder) {
  const int64_t cached = decoder.capacity(prompt_ids);
  const io::Json json{{"format", 1},
                      {"prompt", WholeText(false).add(prompt, true)},
                      {"prompt_ids", prompt_ids},
                      {"text", WholeText(false).add(tokenizer.decode_after(prompt_ids.back(), completion.ids), true)},
                      {"ids", completion.ids},
                      {"stop", completion.ended ? "eos" : "tokens"},
                      {"prompt_seconds", completion.prompt_seconds},
                      {"tokens_per_second", io::or_null(tokens_per_second(completion))},
                      {"cache_tokens", cached},
                      {"cache_bytes", decoder.cache_bytes(cached)},
                      {"twin_cache_bytes", decoder.cache_bytes(cached, true)}};
  // In ASCII, which is harmless on a terminal.
  return json.dump(-1, ' ', true) + "\n";
}

}  // namespace

void generate_command(const GenerateRequest& request) {
  check(request);
  const std::unique_ptr<distributed::World> world = distributed::solo_world();
  inference::Inference inference(request.run, request.overrides, *world);
  const io::Tokenizer tokenizer = inference.stored().tokenizer(request.tokenizer);
  io::TokenSpec tokens = inference.stored().tokens(tokenizer, inference.settings().data);
  const Prompts given = request.chat ? chat_prompts(request, tokens) : plain_prompts(request, tokens);
  const std::vector<std::string>& prompts = given.texts;
  const std::vector<std::vector<int32_t>>& ids = given.ids;
  if (given.end_of_turn) tokens.stops.push_back(*given.end_of_turn);
  inference::Decoding decoding{.tokens = request.tokens,
                               .context = tokens.context,
                               .sampling = request.sampling,
                               .allowed = allowed_ids(tokens, inference.settings().model.vocab),
                               .ends = tokens.stops,
                               .boundary = tokens.cuts_at_eos ? tokens.eos : std::nullopt};
  if (request.greedy) decoding.sampling.temperature = 0;
  inference::Decoder decoder(inference, ids, std::move(decoding));
  note_long_prompts(decoder, ids);

  const bool json = request.json || request.prompts;
  WholeText text(isatty(STDOUT_FILENO) == 1);
  if (!json && !request.chat) print(text.add(prompts.front()), "the text");
  const Clock::time_point start = Clock::now();
  int64_t written = 0;
  int32_t previous = ids.front().back();
  std::string summary;
  decoder.run(
      [&](int32_t id) {
        ++written;
        if (!json) print(text.add(tokenizer.decode_after(previous, {&id, 1})), "the text");
        previous = id;
      },
      [&](size_t i, const inference::Completion& completion) {
        print(json ? as_json(completion, prompts[i], ids[i], tokenizer, decoder) : text.add("\n", true), "the text");
        summary = speed_of(completion, std::min(std::ssize(ids[i]), decoder.capacity(ids[i])));
      });
  if (prompts.size() > 1) {
    const double seconds = seconds_since(start);
    summary = fmt::format("Wrote {} for {}, {} at once, in {}: {:.1f} tokens/s.\n", counted(written, "token"),
                          counted(std::ssize(prompts), "prompt"), decoder.batch(), with_seconds(seconds),
                          static_cast<double>(written) / seconds);
  }
  summary += size_of_cache(decoder, inference.plan().execution.cached_tokens);
  std::fputs(summary.c_str(), stderr);
}

}  // namespace cinch::tools
