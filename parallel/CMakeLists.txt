cinch_library(parallel USES cinch_distributed cinch_model cinch_optim PRIVATE nlohmann_json::nlohmann_json)
