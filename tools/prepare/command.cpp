#include "tools/prepare/command.h"

#include <algorithm>
#include <cctype>
#include <csignal>
#include <cstring>
#include <thread>

#include "core/error.h"
#include "core/output.h"
#include "core/parse_number.h"
#include "core/text.h"
#include "device/cpu/machine.h"
#include "distributed/launcher.h"
#include "io/data/data_files.h"
#include "io/file/atomic_output.h"
#include "io/file/json.h"
#include "launch/job_quoting.h"
#include "tools/chat/chat_template.h"
#include "tools/prepare/chats.h"
#include "tools/prepare/corpus.h"
#include "tools/prepare/prepare.h"

namespace cinch::tools::data {
namespace {

namespace fs = std::filesystem;

// `own` is the tokenizer's.
std::optional<int32_t> id_of(const char* flag, const std::string& word, std::optional<int32_t> own, int64_t largest) {
  if (word.empty()) return own;
  if (word == "none") return std::nullopt;
  const int32_t id = parse_number<int32_t>(word).value_or(-1);
  if (id < 0 || id > largest)
    throw InputError("{} {}: give an id from 0 to {}, or none", flag, printable(word), largest);
  return id;
}

io::TokenSpec tokens_of(const PrepareRequest& request) {
  const io::Tokenizer tokenizer = tokenizer_named(request.tokenizer);
  io::TokenSpec tokens{tokenizer, id_of("--bos", request.bos, tokenizer.bos(), tokenizer.size() - 1),
                       eos_of(request.eos, tokenizer)};
  if (!tokens.eos && request.eos.empty() && !tokenizer.is_bytes()) {
    throw InputError("{} names no token that ends a document; pass --eos ID, or --eos none", request.tokenizer);
  }
  return tokens;
}

// Neither token is added to a chat. The end token is the one that a tuned model must stop at.
io::TokenSpec open_chat_template(PrepareRequest& request) {
  const char* flag = !request.bos.empty()      ? "--bos"
                     : !request.eos.empty()    ? "--eos"
                     : request.special_as_text ? "--special-as-text"
                                               : nullptr;
  if (flag != nullptr)
    throw InputError("{} is not for chats, whose template writes their special tokens; leave it out", flag);
  const io::Tokenizer tokenizer = tokenizer_named(request.tokenizer);
  request.chats = std::make_shared<chat::ChatTemplate>(tokenizer, request.tokenizer, chat::ChatTemplate::Use::Training);
  return {tokenizer, tokenizer.bos(), request.chats->end_of_turn() ? request.chats->end_of_turn() : tokenizer.eos()};
}

int64_t least_vocab(const io::TokenSpec& tokens) {
  return std::max(tokens.tokenizer.size(), int64_t{tokens.eos.value_or(0)} + 1);
}

fs::path prefix_of(fs::path output) {
  if (output.extension() == ".bin" || output.extension() == ".idx") output.replace_extension();
  if (output.filename().empty() || output.filename() == "." || output.filename() == "..") {
    throw InputError("--output {} names a folder; add a name for the files, as in {}", output.string(),
                     (output / "corpus").string());
  }
  return output;
}

// Tasks on one machine divide it, even if each may run anywhere.
int usable_cpus() {
  const auto allowed = static_cast<int>(device::cpu::allowed_cpus().size());
  const int all = std::max(allowed, static_cast<int>(std::thread::hardware_concurrency()));
  const int share = std::min(all, device::cpu::cpu_quota().value_or(all)) / distributed::tasks_on_machine();
  return std::clamp(share, 1, std::max(1, allowed));
}

// Checks it, expands its folders and patterns, and fills in its defaults.
io::TokenSpec complete(PrepareRequest& request) {
  if (!(request.split >= 0 && request.split <= 0.5)) {
    throw InputError("--split {}: give the part to hold out, from 0 to 0.5, such as 0.001", request.split);
  }
  request.files = corpus_files(request);
  request.output = prefix_of(request.output);
  if (request.threads == 0) request.threads = usable_cpus();
  const bool are_chats = holds_chats(request);
  if (request.field.empty()) request.field = are_chats ? "messages" : request.has_prompts() ? "completion" : "text";
  if (request.field == request.prompt_field) {
    throw InputError("--field and --prompt-field are both {}; name two fields", printable(request.field));
  }
  io::TokenSpec tokens = are_chats ? open_chat_template(request) : tokens_of(request);
  if (!request.is_wide) request.is_wide = least_vocab(tokens) - 1 > UINT16_MAX;
  return tokens;
}

void leave_no_partial_files(int number) {
  io::remove_partial_files();
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void handle_signals() {
  let_writes_fail();
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup, a hang-up stays ignored.
    if (std::signal(number, leave_no_partial_files) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

void report_tally(const Tally& tally, const PrepareRequest& request) {
  std::string log;
  if (tally.empty_records > 0) {
    log += fmt::format("left out {} with no {}\n", counted(tally.empty_records, "record"),
                       request.chats ? "turn of the assistant" : "text");
  }
  if (tally.forced_cuts > 0) {
    log += fmt::format(
        "warning: text that runs on for 1 MiB without a break was cut, in {}; the ids there may differ from "
        "those of other tools\n",
        counted(tally.forced_cuts, "place"));
  }
  std::fputs(log.c_str(), stderr);
}

std::string train_file(const PrepareRequest& request) { return request.output + ".bin"; }
std::string valid_file(const PrepareRequest& request) { return io::held_out_prefix(request.output).string() + ".bin"; }
const char* type_of(const PrepareRequest& request) { return *request.is_wide ? "int32" : "uint16"; }

// The overrides that train on the output, but for model.vocab.
std::vector<std::string> settings_to_train(const PrepareRequest& request, const io::TokenSpec& tokens) {
  std::vector<std::string> settings{"data.train=" + train_file(request)};
  if (request.split > 0) settings.insert(settings.end(), {"data.valid=" + valid_file(request), "data.split=null"});
  settings.push_back("data.tokenizer=" + request.tokenizer);
  if (tokens.bos || tokens.tokenizer.bos()) {
    settings.push_back("data.bos=" + (tokens.bos ? std::to_string(*tokens.bos) : "none"));
  }
  if (tokens.eos) settings.push_back(fmt::format("data.eos={}", *tokens.eos));
  if (request.has_mask()) settings.emplace_back("data.documents=true");
  return settings;
}

std::string as_word(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::strchr("=./_-", letter) != nullptr;
  };
  return std::ranges::all_of(text, is_plain) ? text : launch::quote_shell(text);
}

std::string prepared_text(const PrepareRequest& request, const io::TokenSpec& tokens, const Prepared& prepared) {
  const auto line = [&](const std::string& file, const Counts& counts) {
    return fmt::format("{}: {} of {} in {}{}\n", file, counted(counts.tokens, "token"), type_of(request),
                       counted(counts.documents, "document"),
                       request.has_mask() ? ", with " + counted(counts.targets, "target") : "");
  };
  std::string text = line(train_file(request), prepared.train);
  if (request.split > 0) text += line(valid_file(request), prepared.valid);
  if (request.has_mask()) {
    text += fmt::format("data.sequence must be at least {}, or training leaves out the longest records\n",
                        with_commas(std::max(prepared.train.longest, prepared.valid.longest) - 1));
  }
  // Pasted as an override, model.vocab would break a model whose vocabulary is padded.
  text += fmt::format("model.vocab must be at least {}\nTrain with:", least_vocab(tokens));
  for (const std::string& setting : settings_to_train(request, tokens)) text += " " + as_word(setting);
  return text + "\n";
}

std::string prepared_json(const PrepareRequest& request, const io::TokenSpec& tokens, const Prepared& prepared) {
  const auto pair = [](const std::string& file, const Counts& counts) {
    return io::Json{{"path", file},
                    {"tokens", counts.tokens},
                    {"documents", counts.documents},
                    {"targets", counts.targets},
                    {"longest", counts.longest}};
  };
  std::vector<std::string> settings = settings_to_train(request, tokens);
  settings.insert(settings.begin(), fmt::format("model.vocab={}", least_vocab(tokens)));
  const io::Json json{{"train", pair(train_file(request), prepared.train)},
                      {"valid", request.split > 0 ? pair(valid_file(request), prepared.valid) : io::Json()},
                      {"type", type_of(request)},
                      {"empty_records", prepared.tally.empty_records},
                      {"forced_cuts", prepared.tally.forced_cuts},
                      {"settings", settings}};
  return json.dump(-1, ' ', false, io::Json::error_handler_t::replace) + "\n";
}

}  // namespace

io::Tokenizer tokenizer_named(const std::string& name) {
  return name == "bytes" ? io::Tokenizer() : io::Tokenizer(name);
}

// The id just past the tokenizer's is allowed too, for one that has none to spare.
std::optional<int32_t> eos_of(const std::string& word, const std::optional<io::Tokenizer>& tokenizer) {
  return id_of("--eos", word, tokenizer ? tokenizer->eos() : std::nullopt, tokenizer ? tokenizer->size() : INT32_MAX);
}

void prepare_command(PrepareRequest request) {
  const io::TokenSpec tokens = complete(request);
  handle_signals();
  const Prepared prepared = prepare(request, tokens);
  report_tally(prepared.tally, request);
  print((request.json ? prepared_json : prepared_text)(request, tokens, prepared), "to standard output");
}

void help_prepare_command(PrepareRequest request, const std::function<bool()>& has_ended) {
  try {
    const io::TokenSpec tokens = complete(request);
    let_writes_fail();
    help_prepare(request, tokens, has_ended);
  } catch (const InputError&) {
    // The task that runs the command says what is wrong with it, or else does without this one.
  }
}

}  // namespace cinch::tools::data
