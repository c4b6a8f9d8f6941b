cinch_library(distributed
  SOURCES launcher.cpp world.cpp mpi/communicator.cpp mpi/world.cpp
  USES cinch_device
  PRIVATE MPI::MPI_CXX)
