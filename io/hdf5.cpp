#include "io/hdf5.h"

#include <hdf5.h>

#include <cerrno>
#include <utility>

#include "core/error.h"
#include "core/text.h"

namespace cinch::io {
namespace {

class Handle {
 public:
  explicit Handle(hid_t id) : id_(id) {}
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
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

// The innermost entry of the library's error stack, reduced to the system's message where it quotes one.
std::string last_cause() {
  std::string cause = "unknown HDF5 error";
  const auto innermost = [](unsigned depth, const H5E_error2_t* error, void* text) -> herr_t {
    if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(text) = error->desc;
    return 0;
  };
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, innermost, &cause);
  const std::string_view marker = "error message = '";
  const size_t at = cause.find(marker);
  if (at == std::string::npos) return printable(cause);
  return cause.substr(at + marker.size(), cause.find('\'', at + marker.size()) - at - marker.size());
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

int64_t Hdf5File::check(int64_t result) const {
  if (result < 0) {
    throw RunError("cannot {} {}: {}", mode_ == Mode::Read ? "read" : "write", path_.string(), last_cause());
  }
  return result;
}

Hdf5File::Hdf5File(fs::path path, Mode mode) : path_(std::move(path)), mode_(mode) {
  prepare_library();
  const Handle access(check(H5Pcreate(H5P_FILE_ACCESS)));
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

void Hdf5File::write(const std::string& dataset, const std::vector<int64_t>& dims, std::span<const float> values) {
  const std::vector<hsize_t> sizes(dims.begin(), dims.end());
  const Handle space(check(H5Screate_simple(static_cast<int>(sizes.size()), sizes.data(), nullptr)));
  const Handle links(check(H5Pcreate(H5P_LINK_CREATE)));
  check(H5Pset_create_intermediate_group(links, 1));
  const hid_t data = check(H5Dcreate2(file_, dataset.c_str(), H5T_IEEE_F32LE, space, links, H5P_DEFAULT, H5P_DEFAULT));
  // Small datasets reach the file only on closing, so that result counts too. After a failure the handle is left open.
  check(H5Dwrite(data, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
  check(H5Dclose(data));
}

void Hdf5File::read(const std::string& dataset, std::span<float> values) const {
  const Handle data(check(H5Dopen2(file_, dataset.c_str(), H5P_DEFAULT)));
  const Handle space(check(H5Dget_space(data)));
  if (check(H5Sget_simple_extent_npoints(space)) != std::ssize(values)) {
    throw RunError("{} in {} has the wrong size", dataset, path_.string());
  }
  check(H5Dread(data, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values.data()));
}

void Hdf5File::finish() {
  check(H5Fclose(std::exchange(file_, -1)));
  sync_path(path_);
}

}  // namespace cinch::io
