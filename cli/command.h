#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "cli/ranks.h"
#include "launch/job.h"
#include "parallel/plan/layout.h"
#include "tools/plan/plan.h"

// A command is declared by one function: its flags, bound to its request; where it runs; and what it calls.
namespace cinch::cli {

struct Command {
  const CLI::App& flags;
  std::function<int()> run;  // Once they are parsed. Returns the exit status, or throws.
};

// `run(request)` in one process, also under a launcher. `output` is the request's field that names what it writes.
template <typename Request, typename Run, typename Path = std::string>
Command as_one_task(const CLI::App& flags, std::shared_ptr<Request> request, Run run, Path Request::*output = nullptr) {
  return {flags, [=] {
            if (is_own_work(output != nullptr ? (*request).*output : Path())) run(*request);
            return 0;
          }};
}

// `run(request, world)` on every rank.
template <typename Request, typename Run>
Command on_all_ranks(const CLI::App& flags, std::shared_ptr<Request> request, Run run) {
  return {flags, [=] { return run_on_all_ranks([&](distributed::World& world) { run(*request, world); }); }};
}

Command declare_train(CLI::App& app);
Command declare_plan(CLI::App& app);
Command declare_job(CLI::App& app);
Command declare_doctor(CLI::App& app);
Command declare_import(CLI::App& app);
Command declare_export(CLI::App& app);
Command declare_report(CLI::App& app);
Command declare_data_prepare(CLI::App& data);
Command declare_data_inspect(CLI::App& data);
Command declare_eval(CLI::App& app);
Command declare_analyze(CLI::App& app);
Command declare_reshard(CLI::App& app);
Command declare_grow(CLI::App& app);
Command declare_average(CLI::App& app);
Command declare_inspect(CLI::App& app);
Command declare_generate(CLI::App& app);
Command declare_sweep(CLI::App& app);
Command declare_shape(CLI::App& app);

// What several commands take.

inline constexpr const char* kStoredModelHelp = "A run's folder, one of its checkpoints, or an imported model";

template <typename Value>
CLI::Option* add_positional(CLI::App& command, const char* name, Value& value, const char* help) {
  return command.add_option(name, value, help)->type_name("");
}

template <typename Count>
CLI::Option* add_ranks(CLI::App& command, const char* flag, Count& count, const char* help) {
  return command.add_option(flag, count, help)->check(CLI::Range(1, parallel::kMaxRanks));
}

template <typename Value>
void add_choice(CLI::App& command, const char* flag, Value& value, const char* help,
                const std::vector<std::pair<std::string, Value>>& choices) {
  const auto set = [&value, by_name = std::map(choices.begin(), choices.end())](const std::string& name) {
    value = by_name.at(name);
  };
  command.add_option_function<std::string>(flag, set, help)->check(CLI::IsMember(choices));
}

inline CLI::Option* add_json(CLI::App& command, bool& json) {
  return command.add_flag("--json", json, "Print one JSON value");
}

void add_config(CLI::App& command, train::ConfigSource& config);
CLI::Option* add_gpu(CLI::App& command, std::string& gpu, const char* help);
// Returns the flag --gpu.
CLI::Option* add_cluster(CLI::App& command, tools::PlannedJob& job);
void add_job_flags(CLI::App& command, launch::JobRequest& job);

}  // namespace cinch::cli
