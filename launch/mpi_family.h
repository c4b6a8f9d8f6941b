#pragma once

#include <string>

namespace cinch::launch {

// The makers of MPI whose launchers and settings differ. `Mpich` stands for its other derivatives too.
enum class MpiFamily { OpenMpi, Mpich, Intel, Cray };

// From the first line of MPI_Get_library_version.
MpiFamily mpi_family(const std::string& library);
// Of the library that this process has loaded.
MpiFamily mpi_family();

// The value of `srun --mpi`.
std::string slurm_plugin(MpiFamily family);

}  // namespace cinch::launch
