#pragma once

#include <optional>
#include <string>
#include <vector>

// What the commands do once their arguments are parsed.
namespace cinch::launch {

struct ConfigArguments {
  std::string config;  // A file, or a preset's name.
  std::vector<std::string> overrides;
};

// These run on every rank, report their own errors once per job, and return the exit status.
int train_command(const ConfigArguments& arguments);
int doctor_command(const std::string& device);

void plan_command(const ConfigArguments& arguments, std::optional<int> ranks, bool json);
void export_command(const std::string& run, const std::string& file);

// Prints the error, and returns the exit status that it calls for.
int report(const std::exception& error);

}  // namespace cinch::launch
