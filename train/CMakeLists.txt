cinch_library(train USES cinch_io cinch_optim cinch_parallel PRIVATE Boost::headers nlohmann_json::nlohmann_json)
