cinch_library(distributed EXCEPT ^nccl/
  USES cinch_device
  PRIVATE Boost::headers MPI::MPI_CXX Threads::Threads ${CMAKE_DL_LIBS})
