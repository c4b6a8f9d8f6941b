cinch_library(core USES fmt::fmt PRIVATE found::simdjson found::utf8proc found::utfcpp found::yaml OpenMP::OpenMP_CXX
  ${CMAKE_DL_LIBS})
