cinch_library(core USES fmt::fmt PRIVATE found::yaml OpenMP::OpenMP_CXX)
