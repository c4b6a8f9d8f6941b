cinch_library(distributed EXCEPT ^nccl/
  USES cinch_device
  PRIVATE Boost::headers MPI::MPI_CXX Threads::Threads ${CMAKE_DL_LIBS})
# g++ takes the members of a unity unit for headers.
target_compile_options(cinch_distributed PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
