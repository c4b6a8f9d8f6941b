#include "io/file/decompressed_file.h"

#define ZLIB_CONST
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <algorithm>
#include <cerrno>

#include "core/error.h"

namespace cinch::io {

// The base class copies bytes that are not compressed.
class Codec {
 public:
  Codec() = default;
  Codec(Codec&&) = delete;
  virtual ~Codec() = default;

  // Takes from the front of `in`, and returns how much of `out` it filled. Errors do not name the file.
  virtual size_t convert(std::string_view& in, std::span<char> out) {
    const size_t count = in.copy(out.data(), out.size());
    in.remove_prefix(count);
    return count;
  }
  // Whether the file may end here.
  bool is_complete = true;
};

namespace {

constexpr size_t kReadBytes = 1 << 16;

// Both kinds of file may be several streams, end to end.
class Gzip : public Codec {
 public:
  Gzip() {
    if (inflateInit2(&stream_, 16 + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  ~Gzip() override { inflateEnd(&stream_); }

  size_t convert(std::string_view& in, std::span<char> out) override {
    // gzip allows zeros after a stream.
    if (is_complete) in.remove_prefix(std::min(in.find_first_not_of('\0'), in.size()));
    if (is_complete && in.empty()) return 0;
    stream_.next_in = reinterpret_cast<const Bytef*>(in.data());
    stream_.avail_in = in.size();
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = out.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) {
      throw InputError("is damaged (gzip: {}); copy it again", stream_.msg != nullptr ? stream_.msg : zError(status));
    }
    in.remove_prefix(in.size() - stream_.avail_in);
    is_complete = status == Z_STREAM_END;
    if (is_complete) inflateReset(&stream_);
    return out.size() - stream_.avail_out;
  }

 private:
  z_stream stream_{};
};

class Zstd : public Codec {
 public:
  Zstd() {
    if (!stream_) throw std::bad_alloc();
  }

  size_t convert(std::string_view& in, std::span<char> out) override {
    if (is_complete && in.empty()) return 0;
    ZSTD_inBuffer from{in.data(), in.size(), 0};
    ZSTD_outBuffer to{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(stream_.get(), &to, &from);
    if (ZSTD_getErrorCode(status) == ZSTD_error_frameParameter_windowTooLarge) {
      throw InputError(
          "needs a zstd window above the limit of 128 MiB; pipe `zstd -dc --long=31 FILE` into /dev/stdin instead");
    }
    if (ZSTD_isError(status) != 0) throw InputError("is damaged (zstd: {}); copy it again", ZSTD_getErrorName(status));
    in.remove_prefix(from.pos);
    is_complete = status == 0;
    return to.pos;
  }

 private:
  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> stream_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

bool is_gzip(std::string_view start) { return start.starts_with("\x1f\x8b"); }

std::unique_ptr<Codec> codec_for(std::string_view start) {
  if (!is_compressed(start)) return std::make_unique<Codec>();
  if (is_gzip(start)) return std::make_unique<Gzip>();
  return std::make_unique<Zstd>();
}

}  // namespace

// pzstd begins with a frame to skip.
bool is_compressed(std::string_view start) {
  return is_gzip(start) || start.starts_with("\x28\xb5\x2f\xfd") || start.starts_with("\x50\x2a\x4d\x18");
}

DecompressedFile::DecompressedFile(fs::path path, OnRead on_read, Range bytes)
    : path_(std::move(path)),
      on_read_(std::move(on_read)),
      file_(std::fopen(path_.c_str(), "rbe"), [](std::FILE* file) { return std::fclose(file); }),
      left_(bytes.size()),
      stored_(kReadBytes, '\0') {
  if (!file_ || (bytes.begin > 0 && fseeko(file_.get(), bytes.begin, SEEK_SET) != 0)) {
    throw InputError("cannot open {}: {}", path_.string(), std::strerror(errno));
  }
  refill();
  codec_ = codec_for(bytes.begin == 0 ? unread_ : "");
}

DecompressedFile::~DecompressedFile() = default;

void DecompressedFile::refill() {
  unread_ = {stored_.data(), std::fread(stored_.data(), 1, std::min(std::ssize(stored_), left_), file_.get())};
  left_ -= std::ssize(unread_);
  if (std::ferror(file_.get()) != 0) throw InputError("cannot read {}: {}", path_.string(), std::strerror(errno));
  if (on_read_) on_read_(std::ssize(unread_));
}

size_t DecompressedFile::read(std::span<char> bytes) {
  size_t filled = 0;
  while (filled < bytes.size()) {
    if (unread_.empty()) refill();
    const bool is_drained = unread_.empty();
    try {
      const size_t count = codec_->convert(unread_, bytes.subspan(filled));
      filled += count;
      if (count > 0 || !is_drained) continue;
      if (!codec_->is_complete) throw InputError("is cut short within its compressed data; copy it again");
      break;
    } catch (const InputError& error) {
      throw InputError("{} {}", path_.string(), error.what());
    }
  }
  return filled;
}

}  // namespace cinch::io
