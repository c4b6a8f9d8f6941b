#include "train/setup/run_data.h"

#include <algorithm>

#include "core/error.h"
#include "train/setup/resume.h"

namespace cinch::train {
namespace {

using Progresses = std::vector<io::StreamProgress>;

// Without the weights.
std::string content_of(const std::string& checksum) { return checksum.substr(0, checksum.find('-')); }

// For a checkpoint without a record of its data: from the files of its settings, or the branch's if those are the same.
io::DataRecord recounted(const RunSettings& saved, const RunSettings& run, const std::string& checksum,
                         const io::Manifest& manifest) {
  io::DataSettings settings = saved.data;
  if (content_of(checksum) == content_of(manifest.data_checksum)) {
    settings.train = run.data.train;
    settings.dtype = run.data.dtype;
    for (size_t i = 0; i < settings.train.size(); ++i) {
      settings.train[i].weight = i < saved.data.train.size() ? saved.data.train[i].weight : 0;
    }
  }
  settings.valid.clear();
  settings.valid_documents = false;
  keep_data_rules(settings, manifest);
  try {
    io::Dataset data(settings, saved.model.vocab, saved.loop.seed);
    if (data.scan() != manifest.data_checksum) return {};
    data.carry_on({}, 0);
    return {.streams = data.progress_at(manifest.position.sequences), .files = data.trained_files()};
  } catch (const InputError&) {
    return {};
  }
}

// Unshuffled data has the same order at any length.
void change_length(Progresses& streams, int64_t before, int64_t after) {
  const auto convert = [&](int64_t& sequences) {
    sequences = sequences / after * before + ceil_div(sequences % after * before, after);
  };
  for (io::StreamProgress& stream : streams) {
    convert(stream.read);
    if (!stream.joined) continue;
    convert(stream.joined->read);
    convert(stream.joined->sequences);
  }
}

}  // namespace

void keep_data_rules(io::DataSettings& settings, const io::Manifest& manifest) {
  settings.is_unscreened = !manifest.data || manifest.data->is_unscreened;
  settings.cuts_records = settings.cuts_records || !manifest.data || manifest.data->cuts_records;
}

bool resume_order(io::Dataset& data, const io::Manifest& manifest) {
  const std::vector<bool> known = data.carry_on(manifest.data.value_or(io::DataRecord{}), manifest.position.sequences);
  return !manifest.data || std::ranges::count(known, false) == 0;
}

void resume_data(const RunSettings& run, io::Dataset& data, const std::string& checksum,
                 const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  const bool has_same_sources = resume_order(data, manifest);
  if (checksum == manifest.data_checksum && has_same_sources) return;
  const RunSettings saved = saved_settings(checkpoint);
  const bool has_other_weights = has_same_sources && content_of(checksum) == content_of(manifest.data_checksum);
  throw InputError(
      "cannot resume {} from step {}: data.train{} {}:\n  was {}\n  now {}\n{}; to resume, restore the data.",
      run.loop.output.string(), manifest.position.step,
      run.data.valid.empty() && saved.data.valid.empty() ? "" : ", less any files of data.valid,",
      has_other_weights ? "has other weights than the run was trained with"
                        : "does not hold the tokens and masks that the run was trained on",
      saved.resolved.find("data.train").value_or(""), run.resolved.find("data.train").value_or(""), kWayToANewRun);
}

void check_same_training(const io::Dataset& data, const io::Manifest& manifest) {
  if (content_of(data.scan()) == content_of(manifest.data_checksum)) return;
  throw InputError("data.train does not hold the tokens and masks that the run was trained on");
}

void check_same_held_out(std::span<const io::TokenStream> parts, const io::Manifest& manifest) {
  if (!manifest.data || manifest.data->valid_checksum.empty()) return;
  if (io::scan_streams(parts) == manifest.data->valid_checksum) return;
  throw InputError("the held-out data does not hold the tokens and masks that the run was validated on");
}

io::Manifest manifest_for(const RunSettings& run, const io::CheckpointReader& checkpoint) {
  io::Manifest manifest = checkpoint.manifest();
  if (manifest.data && run.resolved.find("data.valid") != saved_settings(checkpoint).resolved.find("data.valid")) {
    manifest.data->valid_checksum.clear();
  }
  return manifest;
}

Trunk trunk_of(const RunSettings& run, const io::Dataset& data, const std::string& checksum,
               const io::CheckpointReader& checkpoint) {
  const io::Manifest& manifest = checkpoint.manifest();
  const RunSettings saved = saved_settings(checkpoint);
  Trunk trunk{manifest.data ? *manifest.data : recounted(saved, run, checksum, manifest)};
  if (const std::optional<io::fs::path> file = data.held_out_among(trunk.record.files)) {
    throw InputError("{} holds out tokens of {} that {} was trained on; {}",
                     run.data.split > 0 ? fmt::format("data.split = {}", run.data.split) : "data.valid", file->string(),
                     checkpoint.folder().string(),
                     run.data.split > 0
                         ? "it is rounded to whole sequences, so lower it, or name other data with data.valid"
                         : "name only other files there");
  }
  const bool has_same_length = run.data.sequence == saved.data.sequence;
  const bool has_same_order = run.data.shuffle == saved.data.shuffle &&
                              (!run.data.shuffle || (run.loop.seed == saved.loop.seed && has_same_length));
  if (!has_same_order) trunk.record.streams.clear();
  change_length(trunk.record.streams, saved.data.sequence, run.data.sequence);
  const bool has_same_packing = trunk.record.cuts_records == run.data.cuts_records ||
                                std::ranges::none_of(data.sources(), &io::TokenStream::has_records);
  trunk.has_same_data =
      has_same_length && has_same_packing && checksum == manifest.data_checksum && !trunk.record.streams.empty();
  return trunk;
}

}  // namespace cinch::train
