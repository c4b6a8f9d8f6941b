#include "tools/prepare/command.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <csignal>
#include <map>

#include "core/error.h"
#include "core/output.h"
#include "core/parse_number.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "device/cpu/machine.h"
#include "io/data/data_files.h"
#include "io/file/atomic_output.h"
#include "io/file/glob.h"
#include "io/file/json.h"
#include "launch/job_quoting.h"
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

int64_t least_vocab(const io::TokenSpec& tokens) {
  return std::max(tokens.tokenizer.size(), int64_t{tokens.eos.value_or(0)} + 1);
}

std::vector<std::string> corpus_files(const std::vector<std::string>& names) {
  std::vector<std::string> files;
  for (const fs::path name : names) {
    if (io::is_folder(name)) {
      throw InputError("{} is a folder; name its files with a pattern, such as '{}'", name.string(),
                       (name / "**/*.jsonl").string());
    }
    const std::vector<fs::path> found = io::is_pattern(name) ? io::glob(name) : std::vector{name};
    if (found.empty()) throw InputError("no file matches {}", name.string());
    files.insert(files.end(), found.begin(), found.end());
  }
  // Now, and not after hours of work on the files before it.
  for (const std::string& file : files) {
    if (access(file.c_str(), R_OK) != 0) throw InputError("cannot open {}: {}", file, std::strerror(errno));
  }
  return files;
}

void refuse_repeats(const std::vector<std::string>& files) {
  std::map<io::FileIdentity, std::string> seen;
  for (const std::string& file : files) {
    const auto [earlier, is_new] = seen.emplace(io::identity_of(file), file);
    if (is_new) continue;
    throw InputError("{} and {} are one file, so --split would hold out documents that are trained on; name it once",
                     earlier->second, file);
  }
}

// Zero if one of them is a pipe.
int64_t size_of(const std::vector<std::string>& files) {
  int64_t total = 0;
  for (const std::string& file : files) {
    std::error_code unknown;
    total += static_cast<int64_t>(fs::file_size(file, unknown));
    if (unknown) return 0;
  }
  return total;
}

fs::path prefix_of(fs::path output) {
  if (output.extension() == ".bin" || output.extension() == ".idx") output.replace_extension();
  if (output.filename().empty() || output.filename() == "." || output.filename() == "..") {
    throw InputError("--output {} names a folder; add a name for the files, as in {}", output.string(),
                     (output / "corpus").string());
  }
  return output;
}

int usable_cpus() {
  const auto allowed = static_cast<int>(device::cpu::allowed_cpus().size());
  return std::max(1, std::min(allowed, device::cpu::cpu_quota().value_or(allowed)));
}

// Checks it, expands its patterns, and fills in the defaults that need no tokenizer.
void complete(PrepareRequest& request) {
  if (!(request.split >= 0 && request.split <= 0.5)) {
    throw InputError("--split {}: give the part to hold out, from 0 to 0.5, such as 0.001", request.split);
  }
  request.files = corpus_files(request.files);
  request.output = prefix_of(request.output);
  if (request.threads == 0) request.threads = usable_cpus();
  if (request.field.empty()) request.field = request.has_prompts() ? "completion" : "text";
  if (request.field == request.prompt_field) {
    throw InputError("--field and --prompt-field are both {}; name two fields", printable(request.field));
  }
  if (request.split > 0) refuse_repeats(request.files);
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

Prepared prepare_with_progress(const PrepareRequest& request, const io::TokenSpec& tokens) {
  int64_t read = 0;
  std::optional<ProgressBar> progress(std::in_place, stderr, "tokenized", size_of(request.files));
  const Prepared prepared = prepare(request, tokens, [&](int64_t bytes) {
    read += bytes;
    progress->add(bytes);
  });
  std::string log =
      fmt::format("tokenized {} in {}, on {}, in {}\n", as_bytes(read), counted(std::ssize(request.files), "file"),
                  counted(request.threads, "thread"), with_seconds(progress->seconds()));
  progress.reset();
  if (prepared.empty_records > 0) {
    log += fmt::format("left out {} with no text\n", counted(prepared.empty_records, "record"));
  }
  if (prepared.forced_cuts > 0) {
    log += fmt::format(
        "warning: text that runs on for 1 MiB without a break was cut, in {}; the ids there may differ from "
        "those of other tools\n",
        counted(prepared.forced_cuts, "place"));
  }
  std::fputs(log.c_str(), stderr);
  return prepared;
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
                       request.has_prompts() ? ", with " + counted(counts.targets, "target") : "");
  };
  std::string text = line(train_file(request), prepared.train);
  if (request.split > 0) text += line(valid_file(request), prepared.valid);
  // Pasted as an override, model.vocab would break a model whose vocabulary is padded.
  text += fmt::format("model.vocab must be at least {}\nTrain with:", least_vocab(tokens));
  for (const std::string& setting : settings_to_train(request, tokens)) text += " " + as_word(setting);
  return text + "\n";
}

std::string prepared_json(const PrepareRequest& request, const io::TokenSpec& tokens, const Prepared& prepared) {
  const auto pair = [](const std::string& file, const Counts& counts) {
    return io::Json{
        {"path", file}, {"tokens", counts.tokens}, {"documents", counts.documents}, {"targets", counts.targets}};
  };
  std::vector<std::string> settings = settings_to_train(request, tokens);
  settings.insert(settings.begin(), fmt::format("model.vocab={}", least_vocab(tokens)));
  const io::Json json{{"train", pair(train_file(request), prepared.train)},
                      {"valid", request.split > 0 ? pair(valid_file(request), prepared.valid) : io::Json()},
                      {"type", type_of(request)},
                      {"empty_records", prepared.empty_records},
                      {"forced_cuts", prepared.forced_cuts},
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
  complete(request);
  const io::TokenSpec tokens = tokens_of(request);
  if (!request.is_wide) request.is_wide = least_vocab(tokens) - 1 > UINT16_MAX;
  handle_signals();
  const Prepared prepared = prepare_with_progress(request, tokens);
  print((request.json ? prepared_json : prepared_text)(request, tokens, prepared), "to standard output");
}

}  // namespace cinch::tools::data
