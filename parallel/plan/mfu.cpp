#include "parallel/plan/mfu.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <string_view>

namespace cinch::parallel {
namespace {

struct Peak {
  std::string_view mark;  // In the name, in lower case and without spaces. The first match counts.
  double tflops;          // By NVIDIA's data sheets, with sums in f32.
};

constexpr std::array kPeaks{Peak{"a100", 312},    Peak{"h100pcie", 756}, Peak{"h100nvl", 835}, Peak{"h100", 989},
                            Peak{"h200nvl", 835}, Peak{"h200", 989},     Peak{"gb200", 2500},  Peak{"b200", 2250},
                            Peak{"l40s", 362},    Peak{"rtx4090", 165}};

std::optional<double> peak_flops(std::string name) {
  std::erase(name, ' ');
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  // These have the marks of far larger GPUs.
  for (const char* part : {"mig", "laptop", "rtxa"}) {
    if (name.find(part) != std::string::npos) return std::nullopt;
  }
  const auto found =
      std::ranges::find_if(kPeaks, [&](const Peak& peak) { return name.find(peak.mark) != std::string::npos; });
  return found == kPeaks.end() ? std::nullopt : std::optional(found->tflops * 1e12);
}

}  // namespace

std::optional<double> mfu(double flops_per_second, std::span<const std::string> gpus) {
  double all = 0;
  for (const std::string& gpu : gpus) {
    const std::optional<double> peak = peak_flops(gpu);
    if (!peak) return std::nullopt;
    all += *peak;
  }
  return gpus.empty() ? std::nullopt : std::optional(flops_per_second / all);
}

}  // namespace cinch::parallel
