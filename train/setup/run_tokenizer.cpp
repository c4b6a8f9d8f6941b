#include "train/setup/run_tokenizer.h"

#include "core/error.h"
#include "core/text.h"
#include "io/checkpoint/checkpoint.h"
#include "io/data/data_files.h"
#include "io/file/atomic_output.h"
#include "io/run/run_directory.h"

namespace cinch::train {
namespace {

namespace fs = io::fs;

// Token files stay valid as long as each id means the same.
bool has_the_ids_of(const io::Tokenizer& a, const io::Tokenizer& b) {
  if (a.size() < b.size() || a.eos() != b.eos()) return false;
  for (int32_t id = 0; id < b.size(); ++id) {
    if (a.decode({&id, 1}) != b.decode({&id, 1})) return false;
  }
  return true;
}

fs::path locate(const RunSettings& run, bool resumes) {
  if (io::is_reachable(run.data.tokenizer)) return run.data.tokenizer;
  std::optional<fs::path> keeper;
  if (resumes) keeper = run.loop.output;
  if (!resumes && !run.loop.resume_from.empty()) keeper = io::run_of(io::find_checkpoint(run.loop.resume_from));
  return keeper && io::is_folder(*keeper / kTokenizerFolder) ? *keeper / kTokenizerFolder : run.data.tokenizer;
}

RunTokenizer open_checked(const RunSettings& run, bool resumes) {
  const fs::path path = locate(run, resumes);
  io::Tokenizer tokenizer(path);
  if (const fs::path copy = run.loop.output / kTokenizerFolder; path != copy && io::is_present(copy)) {
    const io::Tokenizer kept(copy);
    // A run goes on without tokens that it was not trained with.
    if (!has_the_ids_of(tokenizer, kept) || (!resumes && tokenizer.size() > kept.size())) {
      throw InputError("{} differs from the tokenizer in {}; name that one, or choose another `output`", path.string(),
                       copy.string());
    }
    if (resumes) tokenizer = kept;
  }
  if (tokenizer.size() > run.model.vocab) {
    throw InputError("{} has {}, which do not fit model.vocab = {}; set model.vocab={}", path.string(),
                     counted(tokenizer.size(), "id"), run.model.vocab, tokenizer.size());
  }
  if (run.data.bos >= tokenizer.size()) {
    throw InputError("{} has no token for data.bos = {}; name one of its ids, or none", path.string(), *run.data.bos);
  }
  return {tokenizer, path};
}

}  // namespace

RunTokenizer open_tokenizer(const RunSettings& run, bool resumes) {
  if (run.data.tokenizer.empty()) return {};
  return io::naming("data.tokenizer", [&] { return open_checked(run, resumes); });
}

std::optional<int32_t> end_of_document(const io::DataSettings& data, const io::Tokenizer& tokenizer) {
  return data.eos ? data.eos : tokenizer.eos();
}

void keep_tokenizer(const io::Tokenizer& tokenizer, const fs::path& run) {
  if (tokenizer.is_bytes() || io::is_present(run / kTokenizerFolder)) return;
  io::AtomicFolder folder(run / kTokenizerFolder, io::AtomicFolder::Place::InRun);
  tokenizer.save(folder.partial());
  folder.commit();
}

}  // namespace cinch::train
