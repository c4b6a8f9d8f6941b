#include "train/log/startup.h"

#include <algorithm>
#include <set>

#include "core/text.h"
#include "device/cpu/isa.h"
#include "parallel/view/view.h"

namespace cinch::train {
namespace {

using FileRange = io::TokenStream::FileRange;

std::string epochs(double count) { return fmt::format("{:.{}f} epochs", count, count < 0.1 ? 4 : 2); }

// A branch does not count its trunk's.
int64_t own_sequences(const Job& job) {
  const LoopSettings& loop = job.run().loop;
  return loop.ramp.sequences_in(loop.steps) - loop.ramp.sequences_in(job.data().first_step());
}

double own_epochs(const Job& job, size_t stream) {
  const io::Dataset& data = job.data().dataset();
  return static_cast<double>(own_sequences(job)) * (data.is_mixed() ? data.share_of(stream) : 1) /
         static_cast<double>(data.sequences(stream));
}

std::string epochs_text(const Job& job, size_t stream) {
  const double earlier = job.start().is_branch ? job.data().dataset().earlier_epochs(stream) : 0;
  return epochs(own_epochs(job, stream)) + (earlier > 0 ? " after the trunk's " + epochs(earlier) : "");
}

std::string left_out_line(const char* key, const std::vector<io::fs::path>& files, const char* reason) {
  if (files.empty()) return "";
  return fmt::format("\n         {} leaves out {}{}, as {}", key, files.front().string(),
                     files.size() > 1 ? " and " + counted(std::ssize(files) - 1, "more file") : "", reason);
}

std::string describe(const io::DataSource& source, const io::TokenStream& stream) {
  const std::vector<FileRange>& pieces = stream.file_ranges();
  const bool is_text = !pieces.empty() && pieces.front().file->layout().is_text;
  return fmt::format("{}: {}{}{}", pieces.size() == 1 ? pieces.front().file->path().string() : source.name(),
                     counted(stream.size(), is_text ? "byte token" : "token"),
                     pieces.size() > 1 ? " in " + counted(std::ssize(pieces), "file") : "",
                     stream.has_masks() ? " with masks" : "");
}

std::string data_lines(const Job& job) {
  const io::Dataset& data = job.data().dataset();
  const io::DataSettings& settings = job.run().data;
  const std::span<const io::TokenStream> sources = data.sources();
  std::string text =
      fmt::format("data     {}, {} held out",
                  sources.size() == 1 ? describe(settings.train.front(), sources.front())
                                      : counted(std::ssize(sources), "source") + ": " + counted(data.tokens(), "token"),
                  counted(data.valid().count(), settings.valid_documents ? "document" : "sequence"));
  for (size_t i = 0; i < sources.size() && sources.size() > 1; ++i) {
    text += fmt::format("\n         {:6.2f}%  {}  {}", 100 * data.share_of(i),
                        epochs_text(job, data.is_mixed() ? i : 0), describe(settings.train[i], sources[i]));
  }
  for (size_t i = 0; i < data.packings().size(); ++i) {
    if (!data.packings()[i].is_used()) continue;
    text += fmt::format("\n         {}{}", data.is_mixed() ? settings.train[i].name() + ": " : "",
                        data.packings()[i].summary());
  }
  text += left_out_line("data.train", io::left_out_of(data.files().train), "held-out data");
  text += left_out_line("data.valid", io::left_out_of(data.files().valid), "training data");
  if (!job.data().tokenizer().tokenizer.is_bytes()) {
    text += fmt::format("\n         tokenizer {}: {}", job.data().tokenizer().path.string(),
                        counted(job.data().tokenizer().tokenizer.size(), "id"));
  }
  if (settings.documents) {
    text += job.run().resolved.find("data.boundaries") == "eos"
                ? fmt::format("\n         attention stops after each id {}", *settings.eos)
                : "\n         attention stops after each document";
  }
  return text;
}

// Once for each list and type.
void note_inferred_types(const char* key, std::span<const io::TokenStream> streams, std::vector<std::string>& lines) {
  std::set<int> widths;
  for (const io::TokenStream& stream : streams) {
    for (const auto& [file, tokens] : stream.file_ranges()) {
      if (!file->layout().is_inferred || !widths.insert(file->layout().width).second) continue;
      lines.push_back(fmt::format(
          "note: {}: {} has no header, and is read as {}, the only type that suits its ids and model.vocab; data.dtype "
          "names one",
          key, file->path().string(), file->layout().type_name()));
    }
  }
}

void check_files(const RunSettings& run, const std::vector<FileRange>& pieces, std::vector<std::string>& warnings) {
  const auto any_file = [&](const auto& holds) {
    return std::ranges::any_of(pieces, [&](const FileRange& piece) { return holds(*piece.file); });
  };
  if (run.model.vocab > 1 << 16 && any_file([](const io::TokenFile& file) { return file.layout().width == 2; })) {
    warnings.emplace_back("data.train holds 16-bit ids, but model.vocab is over 65,536; larger ids may have wrapped");
  }
  if (run.model.vocab > 512 && any_file([](const io::TokenFile& file) { return file.layout().is_text; })) {
    warnings.push_back(
        fmt::format("text is read as bytes, so all but 256 of model.vocab = {} are wasted", run.model.vocab));
  }
}

// Either both keys name the file, or the run began before folders and patterns left such files out.
void check_apart(const std::vector<FileRange>& train, const std::vector<FileRange>& valid,
                 std::vector<std::string>& warnings) {
  if (train.size() == 1 || valid.empty()) return;
  std::set<io::FileIdentity> held_out;
  for (const FileRange& piece : valid) held_out.insert(io::identity_of(piece.file->path()));
  const auto shared = std::ranges::find_if(
      train, [&](const FileRange& piece) { return held_out.contains(io::identity_of(piece.file->path())); });
  if (shared == train.end()) return;
  warnings.push_back(fmt::format("{} is in data.valid, but also in data.train", shared->file->path().string()));
}

// There is a packing for each source, or one for all.
void check_lengths(const char* key, const io::DataSources& sources, std::span<const io::RecordPacking> packings,
                   std::vector<std::string>& warnings) {
  for (size_t i = 0; i < packings.size(); ++i) {
    const std::string left_out = packings[i].too_long();
    if (left_out.empty()) continue;
    warnings.push_back(
        fmt::format("{}{} {}", key, packings.size() > 1 ? " (" + sources[i].name() + ")" : "", left_out));
  }
}

// Of a run that is valid, but probably not what was meant.
std::vector<std::string> check_configuration(const RunSettings& run, const io::Dataset& data) {
  std::vector<std::string> warnings;
  const io::TokenStream train = io::joined(data.sources());
  check_files(run, train.file_ranges(), warnings);
  const io::TokenStream valid = run.data.valid.empty() ? io::TokenStream() : io::joined(data.valid().parts());
  check_apart(train.file_ranges(), valid.file_ranges(), warnings);
  const bool is_split = run.data.valid.empty();
  check_lengths("data.train", run.data.train, data.packings(), warnings);
  check_lengths(is_split ? "data.split" : "data.valid", is_split ? run.data.train : run.data.valid,
                data.valid().selection().packings, warnings);
  if (run.data.pad && run.data.pad == run.data.eos) {
    warnings.emplace_back("data.pad is also the id that ends a document, so the model will not learn to end one");
  }
  if (run.loop.ramp.steps >= run.loop.steps) {
    warnings.push_back(fmt::format("the run ends within the {} of train.ramp, before the batch is whole",
                                   counted(run.loop.ramp.steps, "step")));
  }
  if (run.data.split > 0.5) {
    warnings.push_back(fmt::format("data.split = {} is the share that is held out, not trained on", run.data.split));
  }
  if (run.schedule.warmup > run.loop.steps - run.schedule.start) {
    warnings.push_back(
        fmt::format("the run ends within its {} warm-up steps, before the learning rate peaks", run.schedule.warmup));
  }
  return warnings;
}

}  // namespace

std::vector<std::string> startup_log(const Job& job) {
  const LoopSettings& settings = job.run().loop;
  const io::Dataset& data = job.data().dataset();
  const int64_t first_step = job.data().first_step();
  const device::DeviceInfo info = job.device().backend->info();
  const model::Execution& execution = job.plan().execution;
  std::vector<std::string> lines{
      parallel::plan_text(job.plan(), job.rank_bytes()), data_lines(job),
      fmt::format("run      {}{}, {}{}; in {}", counted(settings.steps - first_step, "step"),
                  first_step > 0 ? " after the trunk's " + with_commas(first_step) : "",
                  counted(own_sequences(job) * job.run().batch.sequence, "token"),
                  data.is_mixed() ? "" : ", " + epochs_text(job, 0), settings.output.string()),
      fmt::format("device   {}{}: {}, {}{}\n", device_name(settings.device), job.device().reason, info.name,
                  device::precision_name(execution.dtype),
                  execution.on_gpu ? "" : fmt::format(", {} per rank", counted(job.device().threads.count, "thread")))};
  for (const std::string& slow : info.slow_paths) lines.push_back("note: " + slow);
  if (!execution.on_gpu && device::cpu::has_bf16() != (execution.dtype == device::DType::BF16)) {
    lines.emplace_back(device::cpu::has_bf16()
                           ? "note: this CPU has bf16 instructions, so train.precision=bf16 would be faster"
                           : "note: this CPU has no bf16 instructions, so train.precision=fp32 would be faster");
  }
  note_inferred_types("data.train", data.sources(), lines);
  if (!job.run().data.valid.empty()) note_inferred_types("data.valid", data.valid().parts(), lines);
  if (!job.device().threads.advice.empty() && !execution.on_gpu)
    lines.push_back("warning: " + job.device().threads.advice);
  for (const std::string& warning : check_configuration(job.run(), data)) lines.push_back("warning: " + warning);
  const Range steps{job.start().position.step + 1, settings.last_step() + 1};
  if (settings.trace_step > 0 && !steps.contains(settings.trace_step)) {
    lines.push_back(fmt::format("warning: log.trace = {} is not among this job's steps, {} to {}", settings.trace_step,
                                steps.begin, steps.end - 1));
  }
  return lines;
}

}  // namespace cinch::train
