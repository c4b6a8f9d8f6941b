# What cinch needs to build, but for a compiler and MPI: scripts/install adds those where the site has none.
name: cinch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - cli11
  - cmake>=3.22
  - eigen=3.4
  - fmt>=9,<13
  - hdf5=*=nompi*
  - libboost-devel
  - libhwy
  - libutf8proc
  - ninja
  - nlohmann_json
  - onednn=*=omp*
  - patchelf
  - pcre2
  - simdjson
  - utfcpp
  - xxhash
  - yaml
  - zlib
  - zstd
