cinch_library(distributed
  SOURCES gpu_module.cpp launcher.cpp world.cpp mpi/communicator.cpp mpi/world.cpp
  USES cinch_device
  PRIVATE MPI::MPI_CXX ${CMAKE_DL_LIBS})
