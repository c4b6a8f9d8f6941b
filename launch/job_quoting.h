#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

// Text as bash and the schedulers read it. `flag` names the source of a value in a refusal, which is an InputError.
namespace cinch::launch {

enum class Scheduler { Slurm, Pbs, Lsf, Mpirun };
inline constexpr std::array kSchedulerNames{"slurm", "pbs", "lsf", "mpirun"};
inline std::string name_of(Scheduler scheduler) { return kSchedulerNames.at(static_cast<size_t>(scheduler)); }

// One word of bash, on one line, that expands to exactly `text`.
std::string quote_shell(std::string_view text);

// Splits at blanks, honouring quotes and backslashes as a shell does, but expands nothing.
std::vector<std::string> split_words(std::string_view text, std::string_view flag);

// What starts a directive's line: "#SBATCH", "#PBS" or "#BSUB". Empty for mpirun.
std::string_view directive_prefix(Scheduler scheduler);

// One value in a directive, which the scheduler parses and no shell does.
std::string quote_directive(Scheduler scheduler, std::string_view text, std::string_view flag);

// The whole line for an option given as `--key=value`, `-k value` or `--key`.
std::string directive_line(Scheduler scheduler, std::string_view option);

}  // namespace cinch::launch
