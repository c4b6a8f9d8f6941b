#include "launch/checkpoints.h"

#include <CLI/CLI.hpp>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "analysis/inspect.h"
#include "analysis/reshard.h"
#include "core/error.h"
#include "core/text.h"
#include "io/checkpoint.h"
#include "parallel/plan/layout.h"

namespace cinch::launch {
namespace {

void add_run(CLI::App& command, std::string& run) {
  command.add_option("RUN", run, "A run's folder, or one of its checkpoints")->required()->type_name("");
}

// As when NEW_RUN is forgotten, and the first override takes its place.
bool looks_like_override(const std::string& word) {
  return word.find('=') != std::string::npos && word.find('=') < word.find('/');
}

}  // namespace

void declare_reshard(CLI::App& app, ReshardArguments& arguments) {
  CLI::App* command =
      app.add_subcommand("reshard", "Rewrite a checkpoint for another layout, as a new run; it needs no data or GPU");
  add_run(*command, arguments.run);
  command->add_option("NEW_RUN", arguments.new_run, "The folder to write")->required()->type_name("");
  command->add_option("OVERRIDES", arguments.overrides, "key=value, such as parallel.tensor=2; not the recipe")
      ->type_name("");
  command->add_option("--ranks,--gpus", arguments.ranks, "The ranks that will resume it (default: 1, for one shard)")
      ->check(CLI::Range(1, parallel::kMaxRanks));
}

void declare_inspect(CLI::App& app, InspectArguments& arguments) {
  CLI::App* command = app.add_subcommand("inspect", "List a checkpoint's step, layout and tensors, and verify it");
  add_run(*command, arguments.run);
  command->add_flag("--json", arguments.json, "Print one JSON value");
  command->add_flag("--no-verify", arguments.no_verify, "Read only the manifest");
}

int reshard_command(const ReshardArguments& arguments) {
  if (looks_like_override(arguments.new_run)) {
    throw InputError("NEW_RUN comes before the overrides; for a folder of that name, write ./{}",
                     printable(arguments.new_run));
  }
  // A closed log, or a limit on file sizes, should fail a write rather than kill the process.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  analysis::reshard({arguments.run, arguments.new_run, arguments.ranks, arguments.overrides}, stderr);
  return 0;
}

int inspect_command(const InspectArguments& arguments) {
  const analysis::Inspection found = analysis::inspect(arguments.run, !arguments.no_verify, stderr);
  const std::string text = arguments.json ? analysis::inspection_json(found) : analysis::inspection_text(found);
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw RunError("cannot write the listing: {}", std::strerror(errno));
  }
  if (found.damage.empty()) return 0;
  const std::string more = found.damage.size() > 1 ? fmt::format(", and {} more", found.damage.size() - 1) : "";
  throw InputError("cannot load the checkpoint {}: {}{}. {}", found.checkpoint.string(), found.damage.front(), more,
                   io::way_out_of_damage(found.checkpoint));
}

}  // namespace cinch::launch
