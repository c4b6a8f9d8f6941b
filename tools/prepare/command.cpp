#include "tools/prepare/command.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cerrno>
#include <charconv>
#include <csignal>
#include <map>

#include "core/error.h"
#include "core/output.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "device/cpu/machine.h"
#include "io/data/data_files.h"
#include "io/file/glob.h"
#include "launch/job_quoting.h"
#include "tools/prepare/prepared_report.h"
#include "tools/prepare/token_survey.h"

namespace cinch::tools {
namespace {

namespace fs = std::filesystem;
using io::corpus::Division;
using io::corpus::Preparation;

void show(std::string_view text) { print(text, "to standard output"); }

io::Tokenizer tokenizer_of(const DataArguments& arguments) {
  return arguments.tokenizer == "bytes" ? io::Tokenizer() : io::Tokenizer(arguments.tokenizer);
}

// `own` is the tokenizer's.
std::optional<int32_t> id_of(const char* flag, const std::string& word, std::optional<int32_t> own, int64_t largest) {
  if (word.empty()) return own;
  if (word == "none") return std::nullopt;
  int32_t id = -1;
  if (std::from_chars(word.data(), word.data() + word.size(), id).ptr != word.data() + word.size() || id < 0 ||
      id > largest) {
    throw InputError("{} {}: give an id from 0 to {}, or none", flag, printable(word), largest);
  }
  return id;
}

// The id just past the tokenizer's is allowed too, for one that has none to spare.
std::optional<int32_t> eos_of(const std::string& word, const std::optional<io::Tokenizer>& tokenizer) {
  return id_of("--eos", word, tokenizer ? tokenizer->eos() : std::nullopt, tokenizer ? tokenizer->size() : INT32_MAX);
}

io::TokenSpec tokens_of(const DataArguments& arguments) {
  const io::Tokenizer tokenizer = tokenizer_of(arguments);
  io::TokenSpec tokens{tokenizer, id_of("--bos", arguments.bos, tokenizer.bos(), tokenizer.size() - 1),
                       eos_of(arguments.eos, tokenizer)};
  if (!tokens.eos && arguments.eos.empty() && !tokenizer.is_bytes()) {
    throw InputError("{} names no token that ends a document; pass --eos ID, or --eos none", arguments.tokenizer);
  }
  return tokens;
}

std::vector<fs::path> corpus_files(const std::vector<std::string>& names) {
  std::vector<fs::path> files;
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
  for (const fs::path& file : files) {
    if (access(file.c_str(), R_OK) != 0) throw InputError("cannot open {}: {}", file.string(), std::strerror(errno));
  }
  return files;
}

void refuse_repeats(const std::vector<fs::path>& files) {
  std::map<io::FileIdentity, fs::path> seen;
  for (const fs::path& file : files) {
    const auto [earlier, is_new] = seen.emplace(io::identity_of(file), file);
    if (is_new) continue;
    throw InputError("{} and {} are one file, so --split would hold out documents that are trained on; name it once",
                     earlier->second.string(), file.string());
  }
}

// Zero if one of them is a pipe.
int64_t size_of(const std::vector<fs::path>& files) {
  int64_t total = 0;
  for (const fs::path& file : files) {
    std::error_code unknown;
    const auto bytes = static_cast<int64_t>(fs::file_size(file, unknown));
    if (unknown) return 0;
    total += bytes;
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

Preparation preparation_of(const DataArguments& arguments) {
  if (!(arguments.split >= 0 && arguments.split <= 0.5)) {
    throw InputError("--split {}: give the part to hold out, from 0 to 0.5, such as 0.001", arguments.split);
  }
  const char* usual_field = arguments.prompt_field.empty() ? "text" : "completion";
  Preparation job{.files = corpus_files(arguments.files),
                  .prefix = prefix_of(arguments.output),
                  .tokens = tokens_of(arguments),
                  .fields = {arguments.field.empty() ? usual_field : arguments.field, arguments.prompt_field},
                  .split = arguments.split,
                  .repairs = arguments.replace_invalid,
                  .overwrites = arguments.overwrite,
                  .threads = arguments.threads > 0 ? arguments.threads : usable_cpus()};
  if (job.fields.text == job.fields.prompt) {
    throw InputError("--field and --prompt-field are both {}; name two fields", printable(job.fields.text));
  }
  if (job.split > 0) refuse_repeats(job.files);
  if (!arguments.format.empty()) job.is_json_lines = arguments.format == "jsonl";
  if (arguments.documents != "file")
    job.division = arguments.documents == "line" ? Division::kLine : Division::kParagraph;
  const bool needs_width = std::max(job.tokens.tokenizer.size() - 1, int64_t{job.tokens.eos.value_or(0)}) > UINT16_MAX;
  job.is_wide = arguments.dtype.empty() ? needs_width : arguments.dtype == "int32";
  return job;
}

void leave_no_drafts(int number) {
  io::corpus::remove_drafts();
  std::signal(number, SIG_DFL);
  std::raise(number);
}

void handle_signals() {
  let_writes_fail();
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    // Under nohup, a hang-up stays ignored.
    if (std::signal(number, leave_no_drafts) == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

io::corpus::Prepared prepare_with_progress(const Preparation& job) {
  int64_t read = 0;
  double seconds = 0;
  io::corpus::Prepared prepared;
  {
    ProgressBar progress(stderr, "tokenized", size_of(job.files));
    prepared = io::corpus::prepare(job, [&](int64_t bytes) {
      read += bytes;
      progress.add(bytes);
    });
    seconds = progress.seconds();
  }
  std::string log =
      fmt::format("tokenized {} in {}, on {}, in {}\n", as_bytes(read), counted(std::ssize(job.files), "file"),
                  counted(job.threads, "thread"), with_seconds(seconds));
  if (prepared.empty_records > 0)
    log += fmt::format("left out {} with no text\n", counted(prepared.empty_records, "record"));
  if (prepared.forced_cuts > 0) {
    log += fmt::format(
        "warning: text that runs on for 1 MiB without a break was cut, in {}; the ids there may differ from "
        "those of other tools\n",
        counted(prepared.forced_cuts, "place"));
  }
  std::fputs(log.c_str(), stderr);
  return prepared;
}

std::string as_word(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::strchr("=./_-", letter) != nullptr;
  };
  return std::all_of(text.begin(), text.end(), is_plain) ? text : launch::quote_shell(text);
}

}  // namespace

void prepare_command(const DataArguments& arguments) {
  const Preparation job = preparation_of(arguments);
  handle_signals();
  const io::corpus::Prepared prepared = prepare_with_progress(job);
  std::vector<std::string> settings = settings_to_train(job, arguments.tokenizer);
  if (arguments.json) {
    show(prepared_json(job, prepared, settings));
    return;
  }
  // The first is model.vocab. Pasted, it would break a model whose vocabulary is padded.
  const std::string vocab = settings.front().substr(settings.front().find('=') + 1);
  settings.erase(settings.begin());
  for (std::string& setting : settings) setting = as_word(setting);
  show(fmt::format("{}model.vocab must be at least {}\nTrain with: {}\n", prepared_text(job, prepared), vocab,
                   join(settings, " ")));
}

void survey_command(const DataArguments& arguments) {
  SurveyRequest request{
      .raw = {.dtype = arguments.dtype, .option = "--dtype "}, .scans = !arguments.no_scan, .first = arguments.from};
  for (const std::string& name : arguments.files) {
    const std::vector<fs::path> found = io::find_token_files(name);
    request.files.insert(request.files.end(), found.begin(), found.end());
  }
  if (!arguments.tokenizer.empty()) {
    request.tokenizer = tokenizer_of(arguments);
    request.raw.vocab = request.tokenizer->size();
  }
  request.eos = eos_of(arguments.eos, request.tokenizer);
  if (arguments.count >= 0) request.count = arguments.count;
  if (arguments.decode) {
    decode_tokens(request, show);
  } else {
    show(survey_tokens(request, arguments.json, stderr));
  }
}

}  // namespace cinch::tools
