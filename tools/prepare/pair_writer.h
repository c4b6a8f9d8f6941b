#pragma once

#include <optional>
#include <span>
#include <vector>

#include "io/file/atomic_output.h"

namespace cinch::tools::data {

struct Counts {
  int64_t documents = 0;
  int64_t tokens = 0;
  int64_t targets = 0;
  int64_t sequences = 0;
  int64_t longest = 0;  // The tokens of a document.
};

struct PartialFile {
  io::fs::path path;
  int64_t bytes;
};

// Writes Megatron's PREFIX.bin and PREFIX.idx, and perhaps PREFIX.mask, in memory that does not grow with them.
class PairWriter {
 public:
  struct Layout {
    bool is_wide;  // The ids are int32, and not uint16.
    bool has_mask;
  };

  // It carries on after what the partial files hold.
  PairWriter(const io::fs::path& prefix, Layout layout, const Counts& written);

  // Those that hold so much. The index is made from them at the end.
  static std::vector<PartialFile> partial_files(const io::fs::path& prefix, Layout layout, const Counts& written);
  // All that a prefix may have, the index first.
  static std::vector<io::fs::path> files_of(const io::fs::path& prefix);

  // An id that the type cannot hold is an InputError.
  void append(std::span<const int32_t> ids, bool is_target);
  void end_document();
  const Counts& counts() const { return counts_; }
  // Between two documents. Returns what the partial files now hold.
  Counts flush();
  void keep();

  // Puts everything on the disk, still under partial names.
  void finish();
  // Replaces whatever the prefix had. The index goes first and comes last, so a pair is never half new.
  void commit();

 private:
  void write_index();

  io::fs::path prefix_;
  bool is_wide_;
  io::AtomicFile data_;
  io::AtomicFile index_;
  io::AtomicFile lengths_;  // Each document's, as int64, since the index needs them three times over.
  std::optional<io::AtomicFile> mask_;
  std::string bytes_;
  Counts counts_;
  int64_t document_start_;
};

}  // namespace cinch::tools::data
