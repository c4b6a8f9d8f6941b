cinch_library(core
  SOURCES parameter.cpp random.cpp settings.cpp settings_tree.cpp table.cpp text.cpp yaml.cpp
  USES fmt::fmt
  PRIVATE found::yaml OpenMP::OpenMP_CXX)
