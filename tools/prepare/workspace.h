#pragma once

#include <array>
#include <optional>

#include "tools/prepare/corpus.h"
#include "tools/prepare/output.h"

namespace cinch::tools::data {

// How far the output has got: to the end of so many chunks.
struct Progress {
  int64_t chunks = 0;
  int64_t lines = 0;  // Of the last chunk's file, up to there.
  Prepared written;
};

// A chunk that is tokenized ahead of the output, as a file of its batches.
class PieceWriter {
 public:
  explicit PieceWriter(const io::fs::path& draft) : draft_(draft), file_(draft) {}

  void write(TextBatch batch);
  void commit(int64_t lines, const io::fs::path& piece);

 private:
  io::fs::path draft_;
  io::OutputFile file_;
};

// Returns the chunk's lines.
int64_t read_piece(const io::fs::path& piece, const Deliver& deliver);

// The folder PREFIX.cinch.partial, through which readers share the chunks, and a later attempt carries on. Tasks of a
// launch need not run the same commands, so they cannot start MPI together, and files are all that they have in common.
//   progress               what the partial files of the output are known to hold, on the disk
//   CHECKSUM.piece         a piece, named for its chunk and the settings
//   claims-CHECKSUM/N      says that a reader of this launch has taken chunk N; beside it, N.draft or N.failed
class Workspace {
 public:
  Workspace(const PrepareRequest& request, const io::TokenSpec& tokens);

  const std::vector<Chunk>& chunks() const { return chunks_; }
  const io::fs::path& folder() const { return folder_; }

  // For the task that writes the output.

  // As far as an earlier attempt got with these files and settings. Refuses to discard other work without --overwrite.
  Progress recall() const;
  // Lets helpers in. With only one chunk, it just clears the folder away.
  void open(const Progress& start);
  // Progress must come in order, and the partial files must hold it.
  void note(const Progress& progress);
  // Puts what was noted on the disk, and deletes the pieces that this makes needless.
  void save();
  // Turns helpers away, and removes the folder if it holds no work.
  void close() const;
  void remove() const;

  // For any reader.

  bool is_open() const;
  int64_t saved_chunks() const;
  // Whether the caller is the first of its launch to ask.
  bool claim(int64_t chunk) const;
  // Claims the first free chunk from `next` on that has no piece, and moves `next` past it.
  std::optional<int64_t> claim_next(int64_t& next) const;
  io::fs::path piece_of(int64_t chunk) const;
  io::fs::path draft_of(int64_t chunk) const { return claim_of(chunk) += ".draft"; }
  bool has_piece(int64_t chunk) const;
  void give_up(int64_t chunk) const;
  // Whether it is claimed, and not given up.
  bool is_under_way(int64_t chunk) const;

 private:
  // Progress, with a checksum of the settings and of the chunks that it covers.
  struct Mark {
    Progress progress;
    uint64_t stamp = 0;
  };
  // The second is the last between two files, which still holds once the next file has been mended.
  using Marks = std::array<Mark, 2>;

  io::fs::path claim_of(int64_t chunk) const { return claims_ / std::to_string(chunk); }
  std::optional<Marks> saved_marks() const;
  bool matches(const Mark& mark) const;

  const PrepareRequest& request_;
  std::vector<Chunk> chunks_;
  std::vector<uint64_t> stamps_;  // Of the settings and the first N chunks.
  io::fs::path folder_;
  io::fs::path claims_;
  Marks marks_;
  int64_t saved_ = 0;
};

}  // namespace cinch::tools::data
