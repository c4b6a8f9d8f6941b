cinch_library(parallel USES cinch_distributed cinch_model PRIVATE nlohmann_json::nlohmann_json)
