#pragma once

#include <filesystem>
#include <functional>

#include "distributed/world.h"

// Which of the processes that a launcher has started run a command, and which of them report its errors.
namespace cinch::cli {

// Prints the error, and returns the exit status that it calls for.
int report_error(const std::exception& error);

// Runs `work` on every rank, reports its errors once per job, and returns the exit status.
int run_on_all_ranks(const std::function<void(distributed::World&)>& work);

// For a command of one process: whether this task is to run it. Of those in a launch that were given the same command,
// only one is. `output` is what it writes, or empty if it only prints. Tasks need not all call this, nor equally often.
bool is_own_work(const std::filesystem::path& output);

// The same for a command that the other tasks can help with: one runs `work`, and they `help`.
using HasEnded = std::function<bool()>;
void run_with_help(const std::filesystem::path& output, const std::function<void()>& work,
                   const std::function<void(const HasEnded&)>& help);

}  // namespace cinch::cli
