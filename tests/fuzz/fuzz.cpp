// libFuzzer's entry. CINCH_FUZZ_TARGET names the target, and CINCH_FUZZ_SECONDS the CPU time after which it ends.
#include "tests/fuzz/fuzz.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <ctime>
#include <map>

#include "core/error.h"
#include "io/file/files.h"

namespace cinch::fuzz {
namespace {

namespace fs = std::filesystem;

std::string variable(const char* name, const char* fallback) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : fallback;
}

void run(std::string_view input) {
  static const std::map<std::string, void (*)(std::string_view)> kTargets{
      {"settings", settings}, {"manifest", manifest},   {"safetensors", safetensors},
      {"tokens", tokens},     {"tokenizer", tokenizer}, {"corpus", corpus},
      {"task", task}};
  static const auto target = kTargets.at(variable("CINCH_FUZZ_TARGET", ""));
  static const double seconds = std::stod(variable("CINCH_FUZZ_SECONDS", "inf"));
  // libFuzzer's own limit is on wall time. On this signal it prints its figures, and exits 0.
  if (static_cast<double>(std::clock()) / CLOCKS_PER_SEC > seconds) std::raise(SIGUSR1);
  try {
    target(input);
  } catch (const InputError& refusal) {
    ensure(*refusal.what() != '\0', "a refusal has a message");
  }
  for (const fs::path& entry : fs::directory_iterator(scratch())) fs::remove_all(entry);
}

}  // namespace

std::string_view take_part(std::string_view& input) {
  constexpr std::string_view kBreak = "\n=8<=\n";
  const std::string_view part = input.substr(0, input.find(kBreak));
  input.remove_prefix(std::min(part.size() + kBreak.size(), input.size()));
  return part;
}

int take_choice(std::string_view& input, int count) {
  if (input.empty()) return 0;
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte % count;
}

const fs::path& scratch() {
  static const fs::path folder = [] {
    std::string name = fs::temp_directory_path() / "cinch-fuzz-XXXXXX";
    ensure(mkdtemp(name.data()) != nullptr, "there is a folder for temporary files");
    return name;
  }();
  return folder;
}

fs::path write_file(std::string_view name, std::string_view bytes) {
  io::OutputFile(scratch() / name).write(bytes);
  return scratch() / name;
}

}  // namespace cinch::fuzz

extern "C" {

int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  cinch::fuzz::run({data, size});
  return 0;
}

// io/file/files.cpp is compiled to call these. A file then lies on the heap, where a read past its end is seen.
void* fuzz_mmap(void* /*address*/, size_t size, int /*protection*/, int /*flags*/, int descriptor, off_t offset) {
  void* bytes = std::malloc(size);
  cinch::ensure(pread(descriptor, bytes, size, offset) == static_cast<ssize_t>(size), "a file is read whole");
  return bytes;
}

int fuzz_munmap(void* bytes, size_t /*size*/) {
  std::free(bytes);
  return 0;
}

int fuzz_madvise(void* /*bytes*/, size_t /*size*/, int /*advice*/) { return 0; }
}
