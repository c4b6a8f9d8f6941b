cinch_library(inference USES cinch_train PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
