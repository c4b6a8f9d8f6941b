#pragma once

#include <span>

#include "io/checkpoint/checkpoint.h"
#include "io/checkpoint/safetensors.h"
#include "io/data/dataset.h"
#include "io/tokenizer/tokenizer.h"
#include "train/setup/settings.h"

// What a run takes over from the model that it starts from, and learns from its data, so that its checkpoints say what
// their tokens mean.
namespace cinch::train {

// In an imported model, and in each run that descends from one: the files that an export starts from.
inline constexpr const char* kHfFolder = "hf_files";

// Those of the checkpoint's run. Without a checkpoint or a run, those that lie with the initial weights, in an imported
// model or a Hugging Face folder. Empty for a model that began in cinch.
io::HfFiles find_hf_files(const io::fs::path& checkpoint, const io::fs::path& init_from);

// Makes the run's copy of them, whole or not at all.
void keep_hf_files(const io::HfFiles& files, const io::fs::path& run);

// Whether the documents of any of the streams start with this id, as far as their beginnings show.
bool starts_documents(std::span<const io::TokenStream> streams, int32_t id, std::optional<int32_t> eos);

// For a file of weights alone: what a run that starts from them takes over.
io::Metadata token_metadata(const io::DataSettings& data);

// Resolves data.bos, data.context and data.boundaries, where they were not given. `parent` is the checkpoint that the
// run `resumes` or branches from, or null.
void record_tokens(RunSettings& run, const io::Tokenizer& tokenizer, const io::Dataset& data,
                   const io::CheckpointReader* parent, bool resumes);

}  // namespace cinch::train
