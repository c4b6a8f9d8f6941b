#include "tools/prepare/workspace.h"

#include <fcntl.h>

#include <algorithm>
#include <fstream>
#include <set>

#include "core/error.h"
#include "distributed/launcher.h"
#include "distributed/world.h"
#include "io/file/checksum.h"

namespace cinch::tools::data {
namespace {

namespace fs = std::filesystem;

// Raise it whenever the same command would write other ids, pieces or progress.
constexpr int kWorkspaceFormat = 1;

uint64_t checksum_of(std::string_view bytes, uint64_t seed = 0) {
  return io::checksum(std::as_bytes(std::span(bytes)), seed);
}

// All that changes the output, but the files.
uint64_t stamp_of(const PrepareRequest& request, const io::TokenSpec& tokens) {
  uint64_t stamp = checksum_of(
      fmt::format("{} {} {} {} {} {} {} {} {} {}\n{}\n{}", kWorkspaceFormat, sizeof(Progress), tokens.bos.value_or(-1),
                  tokens.eos.value_or(-1), request.format ? static_cast<int>(*request.format) : -1,
                  static_cast<int>(request.documents), request.split, *request.is_wide,
                  static_cast<int>(request.invalid), request.special_as_text, request.field, request.prompt_field));
  for (const auto& [name, content] : tokens.tokenizer.files()) stamp = checksum_of(content, checksum_of(name, stamp));
  return stamp;
}

// Both kinds of file consist of frames: a size, a checksum, and a packed value.
template <typename Value>
std::string as_frame(Value value) {
  const std::string bytes = distributed::pack(std::move(value));
  return distributed::pack(std::array<uint64_t, 2>{bytes.size(), checksum_of(bytes)}) + bytes;
}

// Nothing if it is damaged. No frame is larger than `most_bytes`.
std::optional<std::string> read_frame(std::istream& file, uint64_t most_bytes) {
  std::array<uint64_t, 2> header{};
  if (!file.read(reinterpret_cast<char*>(header.data()), sizeof header) || header[0] > most_bytes) return std::nullopt;
  std::string bytes(header[0], '\0');
  if (!file.read(bytes.data(), std::ssize(bytes)) || checksum_of(bytes) != header[1]) return std::nullopt;
  return bytes;
}

struct PieceFrame {
  TextBatch batch;
  std::vector<uint16_t> narrow_ids;  // In place of the batch's, if all fit.
  std::optional<int64_t> lines;      // Only in the last, which has no batch.

  auto fields() { return std::tie(batch, narrow_ids, lines); }
};

// Opening the folder first is what makes NFS forget that a file was absent.
bool has_appeared(const fs::path& path) {
  const io::Descriptor folder(fs::absolute(path).parent_path(), O_RDONLY | O_DIRECTORY);
  return io::is_reachable(path);
}

}  // namespace

void PieceWriter::write(TextBatch batch) {
  PieceFrame frame{std::move(batch)};
  std::vector<int32_t>& ids = frame.batch.ids;
  if (std::ranges::all_of(ids, [](int32_t id) { return id <= UINT16_MAX; })) {
    frame.narrow_ids.assign(ids.begin(), ids.end());
    ids.clear();
  }
  file_.write(as_frame(std::move(frame)));
}

void PieceWriter::commit(int64_t lines, const fs::path& piece) {
  file_.write(as_frame(PieceFrame{.lines = lines}));
  file_.sync();
  io::rename_durably(draft_, piece);
}

int64_t read_piece(const fs::path& piece, const Deliver& deliver) {
  std::ifstream file(piece, std::ios::binary);
  const int64_t size = size_of({piece});
  while (const std::optional<std::string> bytes = read_frame(file, size)) {
    auto frame = distributed::unpack<PieceFrame>(*bytes);
    if (frame.lines) return *frame.lines;
    frame.batch.ids.insert(frame.batch.ids.end(), frame.narrow_ids.begin(), frame.narrow_ids.end());
    deliver(std::move(frame.batch));
  }
  throw RunError("{} is damaged or unreadable; delete it, and give the command again", piece.string());
}

Workspace::Workspace(const PrepareRequest& request, const io::TokenSpec& tokens)
    : request_(request),
      chunks_(cut_into_chunks(request)),
      stamps_{chunks_.size() > 1 ? stamp_of(request, tokens) : 0},
      folder_(io::AtomicFile::partial_of(request.output)) {
  for (const Chunk& chunk : chunks_) stamps_.push_back(checksum_of(distributed::pack(chunk.stamp), stamps_.back()));
  const std::string launch = distributed::launch_info().launched ? distributed::launch_name() : "";
  claims_ = folder_ / ("claims-" + io::hexadecimal(checksum_of(launch, stamps_.back())));
}

std::optional<Workspace::Marks> Workspace::saved_marks() const {
  std::ifstream file(folder_ / "progress", std::ios::binary);
  const std::optional<std::string> bytes = read_frame(file, sizeof(Marks));
  if (!bytes || bytes->size() != sizeof(Marks)) return std::nullopt;
  return distributed::unpack<Marks>(*bytes);
}

bool Workspace::matches(const Mark& mark) const {
  return Range{0, std::ssize(stamps_)}.contains(mark.progress.chunks) && stamps_[mark.progress.chunks] == mark.stamp;
}

Progress Workspace::recall() const {
  const std::optional<Marks> marks = saved_marks();
  if (!marks || marks->front().progress.chunks == 0) return {};
  for (const Mark& mark : *marks) {
    if (!matches(mark)) continue;
    const auto is_whole = [](const PartialFile& file) { return size_of({file.path}) >= file.bytes; };
    const std::vector<PartialFile> files = Output::partial_files(request_, mark.progress.written);
    return std::ranges::all_of(files, is_whole) ? mark.progress : Progress{};
  }
  if (request_.overwrite) return {};
  throw InputError(
      "{} holds unfinished work on other files or with other flags; give that command again to carry on, or pass "
      "--overwrite to start anew",
      folder_.string());
}

void Workspace::open(const Progress& start) {
  if (chunks_.size() == 1) return remove();
  const std::optional<Marks> old = saved_marks();
  const bool keeps_second = old && matches(old->back()) && old->back().progress.chunks <= start.chunks;
  marks_.back() = keeps_second ? old->back() : Mark{{}, stamps_.front()};
  note(start);
  io::create_folder(folder_);
  std::set<fs::path> useful{folder_ / "progress"};
  for (int64_t chunk = start.chunks; chunk < std::ssize(chunks_); ++chunk) useful.insert(piece_of(chunk));
  for (const fs::path& entry : io::list_folder(folder_)) {
    if (!useful.contains(entry)) io::remove_folder(entry);
  }
  saved_ = start.chunks;
  if (old) io::write_atomically(folder_ / "progress", as_frame(marks_));
  io::create_folder(claims_);
}

void Workspace::note(const Progress& progress) {
  marks_.front() = {progress, stamps_[progress.chunks]};
  if (progress.chunks == std::ssize(chunks_) || chunks_[progress.chunks].part.begin == 0)
    marks_.back() = marks_.front();
}

void Workspace::save() {
  const Progress& progress = marks_.front().progress;
  for (const PartialFile& file : Output::partial_files(request_, progress.written)) io::sync_path(file.path);
  io::write_atomically(folder_ / "progress", as_frame(marks_));
  std::error_code absent;
  for (; saved_ < progress.chunks; ++saved_) fs::remove(piece_of(saved_), absent);
}

void Workspace::close() const {
  std::error_code ignored;
  fs::remove_all(claims_, ignored);
  if (saved_ == 0) fs::remove(folder_ / "progress", ignored);
  fs::remove(folder_, ignored);
}

void Workspace::remove() const {
  std::error_code ignored;
  // A helper may add a file meanwhile, but none once the claims are gone.
  for (int attempt = 0; attempt < 3; ++attempt) fs::remove_all(folder_, ignored);
}

bool Workspace::is_open() const { return has_appeared(folder_) && has_appeared(claims_); }

int64_t Workspace::saved_chunks() const {
  const std::optional<Marks> marks = saved_marks();
  return marks && matches(marks->front()) ? marks->front().progress.chunks : 0;
}

bool Workspace::claim(int64_t chunk) const { return io::Descriptor(claim_of(chunk), O_WRONLY | O_CREAT | O_EXCL) >= 0; }

std::optional<int64_t> Workspace::claim_next(int64_t& next) const {
  while (next < std::ssize(chunks_) && io::is_reachable(claims_)) {
    // Chunks are claimed in order, so each of many readers need not try them all.
    for (int64_t leap = 1; io::is_reachable(claim_of(next + leap)); leap *= 2) next += leap;
    const int64_t chunk = next++;
    if (claim(chunk) && !has_piece(chunk)) return chunk;
  }
  return std::nullopt;
}

fs::path Workspace::piece_of(int64_t chunk) const {
  const uint64_t stamp = checksum_of(fmt::format("{} {}", chunk, chunks_[chunk].stamp), stamps_.front());
  return folder_ / (io::hexadecimal(stamp) + ".piece");
}

bool Workspace::has_piece(int64_t chunk) const { return has_appeared(piece_of(chunk)); }

void Workspace::give_up(int64_t chunk) const {
  std::error_code ignored;
  fs::remove(draft_of(chunk), ignored);
  const io::Descriptor mark(claim_of(chunk) += ".failed", O_WRONLY | O_CREAT);
}

bool Workspace::is_under_way(int64_t chunk) const {
  return has_appeared(claim_of(chunk)) && !has_appeared(claim_of(chunk) += ".failed");
}

}  // namespace cinch::tools::data
