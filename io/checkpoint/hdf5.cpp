#include "io/checkpoint/hdf5.h"

#include <fcntl.h>
#include <hdf5.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <limits>
#include <utility>

#include "core/error.h"
#include "core/text.h"
#include "io/file/transient_error.h"

namespace cinch::io {
namespace {

constexpr int64_t kWritebackBytes = 8 << 20;

class Handle {
 public:
  explicit Handle(hid_t id) : id_(id) {}
  Handle(Handle&&) = delete;
  ~Handle() { H5Idec_ref(id_); }
  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

void prepare_library() {
  // The library's exit handler crashes on a file that failed to close, as on a full disk.
  H5dont_atexit();
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
}

// The innermost entry of the library's error stack.
std::string last_entry() {
  std::string cause = "unknown HDF5 error";
  const auto innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  return cause;
}

// Zero unless the entry is about a system call.
int errno_in(const std::string& entry) {
  constexpr std::string_view kMarker = "errno = ";
  const size_t at = entry.rfind(kMarker);
  return at == std::string::npos ? 0 : static_cast<int>(std::strtol(&entry[at + kMarker.size()], nullptr, 10));
}

// Negative on failure, as the library's own results are.
int descriptor_of(hid_t file) {
  void* handle = nullptr;
  return H5Fget_vfd_handle(file, H5P_DEFAULT, &handle) < 0 ? -1 : *static_cast<int*>(handle);
}

hid_t make_space(const std::vector<int64_t>& dims) {
  const std::vector<hsize_t> sizes(dims.begin(), dims.end());
  return H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr);
}

}  // namespace

std::string hdf5_library() {
  prepare_library();
  unsigned major = 0;
  unsigned minor = 0;
  unsigned release = 0;
  H5get_libversion(&major, &minor, &release);
  return fmt::format("HDF5 {}.{}.{}", major, minor, release);
}

int64_t Hdf5File::check(int64_t result, std::string_view dataset) const {
  if (result >= 0) return result;
  const std::string entry = last_entry();
  const int cause = errno_in(entry);
  const std::string message =
      fmt::format("cannot {} {}{}{}: {}", mode_ == Mode::Read ? "read" : "write", dataset,
                  dataset.empty() ? "" : " in ", path_.string(), cause != 0 ? std::strerror(cause) : printable(entry));
  if (mode_ == Mode::Read && is_transient(cause)) throw TransientIoError(cause, message);
  throw RunError("{}", message);
}

Hdf5File::Hdf5File(fs::path path, Mode mode) : path_(std::move(path)), mode_(mode) {
  prepare_library();
  const Handle access(check(H5Pcreate(H5P_FILE_ACCESS)));
  // The plain driver, whatever the environment asks for, since start_writeback() takes its descriptor.
  check(H5Pset_fapl_sec2(access));
  // Each file has one writer, and many cluster file systems cannot lock.
  check(H5Pset_file_locking(access, false, true));
  // From format 1.8 on, the library checksums its own metadata.
  check(H5Pset_libver_bounds(access, H5F_LIBVER_V18, H5F_LIBVER_V110));
  file_ = check(mode == Mode::Read ? H5Fopen(path_.c_str(), H5F_ACC_RDONLY, access)
                                   : H5Fcreate(path_.c_str(), H5F_ACC_TRUNC, H5P_DEFAULT, access));
}

Hdf5File::~Hdf5File() {
  if (file_ >= 0) H5Fclose(file_);
}

int64_t Hdf5File::create_dataset(const std::string& name, int64_t space, int64_t properties) {
  const Handle links(check(H5Pcreate(H5P_LINK_CREATE)));
  check(H5Pset_create_intermediate_group(links, 1));
  return check(H5Dcreate2(file_, name.c_str(), H5T_IEEE_F32LE, space, links, properties, H5P_DEFAULT));
}

// Left alone, the system lets gigabytes pile up, and the disk idles until finish(), where any error shows. This advice
// starts writing what is new and frees the pages that are done, so a shard does not push other files out of the cache.
void Hdf5File::start_writeback() {
  posix_fadvise(static_cast<int>(check(descriptor_of(file_))), 0, 0, POSIX_FADV_DONTNEED);
  bytes_since_writeback_ = 0;
}

void Hdf5File::write(const std::string& dataset, const std::vector<int64_t>& dims, std::span<const float> values) {
  const Handle space(check(make_space(dims)));
  const hid_t data = create_dataset(dataset, space, H5P_DEFAULT);
  // Small datasets reach the file only on closing, so that result counts too. After a failure the handle is left open.
  check(H5Dwrite(data, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  check(H5Dclose(data));
  bytes_since_writeback_ += static_cast<int64_t>(values.size_bytes());
  if (bytes_since_writeback_ >= kWritebackBytes) start_writeback();
}

void Hdf5File::write_virtual(const std::string& dataset, const std::vector<int64_t>& dims,
                             std::span<const StoredBox* const> pieces) {
  const Handle space(check(make_space(dims)));
  const Handle properties(check(H5Pcreate(H5P_DATASET_CREATE)));
  const float missing = std::numeric_limits<float>::quiet_NaN();
  check(H5Pset_fill_value(properties, H5T_NATIVE_FLOAT, &missing));
  const size_t first = 2 - dims.size();  // A vector has no rows.
  for (const StoredBox* piece : pieces) {
    const auto pair = [](int64_t row, int64_t col) { return std::array{hsize_t(row), hsize_t(col)}; };
    const std::array start = pair(piece->box.rows.begin, piece->box.cols.begin);
    const std::array count = pair(piece->box.rows.size(), piece->box.cols.size());
    const Handle from(check(piece->is_packed()
                                ? make_space({kPackValues})
                                : H5Screate_simple(static_cast<int>(dims.size()), &count.at(first), nullptr)));
    if (piece->is_packed()) {
      const auto [offset, size] = pair(piece->offset, piece->box.size());
      check(H5Sselect_hyperslab(from, H5S_SELECT_SET, &offset, nullptr, &size, nullptr));
    }
    check(H5Sselect_hyperslab(space, H5S_SELECT_SET, &start.at(first), nullptr, &count.at(first), nullptr));
    // HDF5 looks for a bare name beside the file, so the folder may be moved.
    check(H5Pset_virtual(properties, space, piece->file.c_str(), piece->dataset().c_str(), from));
  }
  check(H5Dclose(create_dataset(dataset, space, properties)));
}

void Hdf5File::write_attribute(const std::string& name, int64_t value) {
  const Handle space(check(H5Screate(H5S_SCALAR)));
  const Handle attribute(check(H5Acreate2(file_, name.c_str(), H5T_STD_I64LE, space, H5P_DEFAULT, H5P_DEFAULT)));
  check(H5Awrite(attribute, H5T_NATIVE_INT64, &value));
}

void Hdf5File::read(const std::string& dataset, std::span<float> values) const {
  const Handle data(check(H5Dopen2(file_, dataset.c_str(), H5P_DEFAULT), dataset));
  const Handle space(check(H5Dget_space(data), dataset));
  if (check(H5Sget_simple_extent_npoints(space), dataset) != std::ssize(values)) {
    throw RunError("{} in {} has the wrong size", dataset, path_.string());
  }
  check(H5Dread(data, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()), dataset);
}

// Closing only hands the data to the system. The file stays open until it is synced, or the system could forget a
// writeback that has failed.
void Hdf5File::finish() {
  const Descriptor kept(fcntl(static_cast<int>(check(descriptor_of(file_))), F_DUPFD_CLOEXEC, 0));
  if (kept >= 0) check(H5Fclose(std::exchange(file_, -1)));
  if (kept < 0 || !kept.sync()) throw RunError("cannot write {}: {}", path_.string(), std::strerror(errno));
}

}  // namespace cinch::io
