#include "launch/mpi_family.h"

#include "distributed/mpi/world.h"

namespace cinch::launch {

MpiFamily mpi_family(const std::string& library) {
  if (library.starts_with("Open MPI")) return MpiFamily::OpenMpi;
  if (library.starts_with("Intel(R) MPI")) return MpiFamily::Intel;
  return library.find("CRAY MPICH") != std::string::npos ? MpiFamily::Cray : MpiFamily::Mpich;
}

MpiFamily mpi_family() { return mpi_family(distributed::mpi::library()); }

std::string slurm_plugin(MpiFamily family) {
  return family == MpiFamily::OpenMpi ? "pmix" : family == MpiFamily::Cray ? "cray_shasta" : "pmi2";
}

}  // namespace cinch::launch
