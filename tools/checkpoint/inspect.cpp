#include "tools/checkpoint/inspect.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/output.h"
#include "core/progress_bar.h"
#include "core/text.h"
#include "io/checkpoint/checkpoint.h"
#include "io/run/run_directory.h"
#include "model/model.h"
#include "train/setup/settings.h"

namespace cinch::tools {
namespace {

namespace fs = io::fs;
using io::StoredBox;

std::vector<fs::path> others_of(const fs::path& checkpoint) {
  const std::optional<fs::path> run = io::run_of(checkpoint);
  std::vector<fs::path> others = run ? io::list_checkpoints(*run) : std::vector<fs::path>();
  std::erase_if(others, [&](const fs::path& other) {
    std::error_code unknown;
    return fs::equivalent(other, checkpoint, unknown);
  });
  return others;
}

using Absent = std::set<std::pair<std::string, std::string>>;  // States and the tensors that do not keep them.

// Those that the optimizer needs count too, so that a state with no piece at all is missed.
Absent list_states(Inspection& found) {
  const io::Manifest& manifest = *found.manifest;
  found.states = {io::kWeightsState};
  const auto add = [&](const std::string& state) {
    if (std::ranges::find(found.states, state) == found.states.end()) found.states.push_back(state);
  };
  Absent absent;
  try {
    Settings settings(parse_settings(manifest.settings, io::kManifestName), train::RunSettings::keys());
    const auto optimizer =
        optim::OptimizerSettings::read(settings, {.muon = settings.is("model.scaling.kind", "sliding")});
    std::vector<Parameter> parameters;
    if (optimizer.kind == optim::OptimizerSettings::Kind::Muon || !optimizer.tensors.freeze.empty())
      parameters = model::list_parameters(model::build_units(model::ModelSettings::read(settings), {}));
    for (const std::string& state : optimizer.state_names()) {
      add(state);
      for (const Parameter& parameter : parameters) {
        if (!optimizer.keeps(state, parameter)) absent.emplace(state, parameter.shape.name);
      }
    }
  } catch (const InputError& error) {
    found.damage.push_back(fmt::format("this cinch cannot read its settings: {}", error.what()));
  }
  for (const StoredBox& piece : manifest.pieces) add(piece.state);
  return absent;
}

std::optional<std::string> fault_in_cover(const TensorShape& tensor, const std::vector<const StoredBox*>& pieces) {
  if (const std::optional<Box> common = io::find_overlap(pieces)) {
    return fmt::format("two pieces hold row {}, column {}", common->rows.begin, common->cols.begin);
  }
  int64_t missing = tensor.whole().size();
  for (const StoredBox* piece : pieces) missing -= piece->box.size();
  if (missing == 0) return std::nullopt;
  return fmt::format("no piece holds {} of its {}", with_commas(missing), counted(tensor.whole().size(), "value"));
}

void check_cover(Inspection& found, const Absent& absent) {
  io::PieceIndex pieces = io::index_pieces(*found.manifest);
  for (const std::string& state : found.states) {
    for (const TensorShape& tensor : found.manifest->tensors) {
      if (absent.contains({state, tensor.name})) continue;
      if (const std::optional<std::string> fault = fault_in_cover(tensor, pieces[{state, tensor.name}])) {
        found.damage.push_back(fmt::format("{} of {}: {}", state, tensor.name, *fault));
      }
    }
  }
}

// Damage is part of the result, not an error.
Inspection inspect(const fs::path& run, bool verify) {
  const io::Pin pin = io::pin_checkpoint(run);
  Inspection found{.checkpoint = pin.folder()};
  found.others = others_of(found.checkpoint);
  try {
    found.manifest = io::read_manifest(found.checkpoint);
  } catch (const InputError& error) {
    found.damage.emplace_back(error.what());
    return found;
  }
  check_cover(found, list_states(found));
  if (!verify) return found;
  ProgressBar progress(stderr, "verified", io::stored_bytes(*found.manifest));
  io::verify_pieces(
      found.checkpoint, found.manifest->pieces, [&](const std::string& cause) { found.damage.push_back(cause); },
      [&](const StoredBox& piece) { progress.add(piece.bytes()); });
  found.verified = true;
  return found;
}

}  // namespace

void inspect_command(const InspectRequest& request) {
  const Inspection found = inspect(request.run, !request.no_verify);
  print(request.json ? inspection_json(found) : inspection_text(found), "the listing");
  if (found.damage.empty()) return;
  const std::string more = found.damage.size() > 1 ? fmt::format(", and {} more", found.damage.size() - 1) : "";
  throw InputError("cannot load the checkpoint {}: {}{}. {}", found.checkpoint.string(), found.damage.front(), more,
                   io::way_out_of_damage(found.checkpoint));
}

}  // namespace cinch::tools
