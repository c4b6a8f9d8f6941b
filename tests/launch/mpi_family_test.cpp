#include "launch/mpi_family.h"

#include <gtest/gtest.h>

namespace cinch::launch {
namespace {

TEST(MpiFamily, EachLibraryGetsItsPluginOfSlurm) {
  EXPECT_EQ(slurm_plugin(mpi_family("Open MPI v4.1.4")), "pmix");
  EXPECT_EQ(slurm_plugin(mpi_family("MPICH Version: 4.0.2")), "pmi2");
  EXPECT_EQ(slurm_plugin(mpi_family("MPI VERSION    : CRAY MPICH version 8.1.28.2 (ANL base 3.4a2)")), "cray_shasta");
  EXPECT_EQ(slurm_plugin(mpi_family("Intel(R) MPI Library 2021.19 for Linux* OS")), "pmi2");
  EXPECT_EQ(mpi_family("Intel(R) MPI Library 2021.19 for Linux* OS"), MpiFamily::Intel);
}

}  // namespace
}  // namespace cinch::launch
