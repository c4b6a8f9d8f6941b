#include "tools/prepare/corpus.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>

#include "core/error.h"
#include "io/data/token_formats.h"
#include "io/file/checksum.h"
#include "io/file/glob.h"

namespace cinch::tools::data {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLeastChunks = 64;
constexpr int64_t kSmallestChunk = 1 << 20;
constexpr int64_t kLargestChunk = 64 << 20;

// Whether a word of the name is one that data sets give to their held-out splits.
bool is_named_held_out(const fs::path& path) {
  constexpr std::array<std::string_view, 5> kSplits{"test", "val", "valid", "validation", "dev"};
  std::string word;
  for (const unsigned char letter : path.string() + ".") {
    if (std::isalpha(letter) != 0) {
      word += static_cast<char>(std::tolower(letter));
      continue;
    }
    if (std::ranges::find(kSplits, word) != kSplits.end()) return true;
    word.clear();
  }
  return false;
}

// Data sets keep their description in .json and .txt files beside the shards, so those count only if nothing else does.
std::vector<fs::path> shards_in(const fs::path& folder, const PrepareRequest& request) {
  std::vector<fs::path> parquet, lines, json, text;
  for (const fs::path& path : io::glob(folder / "**/*")) {
    // As Spark's _temporary and _delta_log.
    if (("/" + path.lexically_relative(folder).string()).find("/_") != std::string::npos) continue;
    if (io::is_named_parquet(path)) parquet.push_back(path);
    if (io::is_named_json_lines(path)) (path.extension() == ".json" ? json : lines).push_back(path);
    if (io::is_named_text(path)) text.push_back(path);
  }
  if (request.format == Format::Text) return text;
  if (request.format == Format::Parquet) return parquet;
  if (request.format == Format::JsonLines) return lines.empty() ? json : lines;
  if (!parquet.empty() && !lines.empty()) {
    throw InputError("{} holds both {} and {}; choose one kind with --format parquet or --format jsonl",
                     folder.string(), parquet.front().string(), lines.front().string());
  }
  return !parquet.empty() ? parquet : !lines.empty() ? lines : json.size() > text.size() ? json : text;
}

std::vector<fs::path> folder_files(const fs::path& folder, const PrepareRequest& request) {
  std::vector<fs::path> shards = shards_in(folder, request);
  if (shards.empty()) {
    throw InputError("{} is a folder with no {}; name its files with a pattern, such as '{}'", folder.string(),
                     request.format ? "file named for that --format" : ".parquet, .jsonl or .txt file",
                     (folder / "**/*").string());
  }
  const auto is_held_out = [&](const fs::path& path) { return is_named_held_out(path.lexically_relative(folder)); };
  const auto held_out = std::ranges::find_if(shards, is_held_out);
  if (held_out != shards.end() && !std::ranges::all_of(shards, is_held_out)) {
    throw InputError("{} looks held out from the rest of {}; name the files to prepare with a pattern, such as '{}'",
                     held_out->string(), folder.string(), (folder / "**/train*").string());
  }
  return shards;
}

bool can_be_cut(const PrepareRequest& request, const fs::path& path) {
  const Format format = format_of(request, path);
  return format == Format::Parquet || (format == Format::JsonLines && !io::is_compressed(io::MappedFile(path).bytes()));
}

void add_file(const std::string& file, int64_t size, int64_t bytes, Chunk& chunk) {
  std::error_code unknown;
  const std::string facts =
      fmt::format("{} {} {} {} {}", fs::absolute(file).lexically_normal().string(), size,
                  fs::last_write_time(file, unknown).time_since_epoch().count(), chunk.part.begin, chunk.part.end);
  chunk.stamp = io::checksum(std::as_bytes(std::span(facts)), chunk.stamp);
  chunk.files.push_back(file);
  chunk.bytes += bytes;
}

}  // namespace

Format format_of(const PrepareRequest& request, const fs::path& path) {
  if (request.format) return *request.format;
  return io::is_named_parquet(path)      ? Format::Parquet
         : io::is_named_json_lines(path) ? Format::JsonLines
                                         : Format::Text;
}

std::vector<std::string> corpus_files(const PrepareRequest& request) {
  std::vector<std::string> files;
  for (const fs::path name : request.files) {
    const std::vector<fs::path> found = io::is_folder(name)    ? folder_files(name, request)
                                        : io::is_pattern(name) ? io::glob(name)
                                                               : std::vector{name};
    if (found.empty()) throw InputError("no file matches {}", name.string());
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

int64_t size_of(const std::vector<std::string>& files) {
  int64_t total = 0;
  for (const std::string& file : files) {
    std::error_code unknown;
    total += static_cast<int64_t>(fs::file_size(file, unknown));
    if (unknown) return 0;
  }
  return total;
}

std::vector<Chunk> cut_into_chunks(const PrepareRequest& request) {
  const int64_t total = size_of(request.files);
  if (total == 0) return {Chunk{request.files}};
  // A power of two, so that mending one file leaves the chunks of those before it as they were.
  const auto enough =
      static_cast<int64_t>(std::bit_floor<uint64_t>(std::clamp(total / kLeastChunks, kSmallestChunk, kLargestChunk)));
  std::vector<Chunk> chunks;
  for (const std::string& file : request.files) {
    const int64_t size = size_of({file});
    if (size >= 2 * enough && can_be_cut(request, file)) {
      for (int64_t at = 0; at < size; at += enough) {
        Chunk& chunk = chunks.emplace_back(Chunk{.part = {at, std::min(at + enough, size)}});
        add_file(file, size, chunk.part.size(), chunk);
      }
      continue;
    }
    if (chunks.empty() || chunks.back().part != io::kWholeFile || chunks.back().bytes >= enough) chunks.emplace_back();
    add_file(file, size, size, chunks.back());
  }
  return chunks;
}

}  // namespace cinch::tools::data
