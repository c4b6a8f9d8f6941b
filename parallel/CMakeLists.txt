cinch_library(parallel
  SOURCES plan/describe.cpp plan/layout.cpp plan/memory_map.cpp plan/ownership.cpp plan/partition.cpp plan/plan.cpp
          plan/program.cpp plan/routes.cpp plan/schedule.cpp plan/stage_ops.cpp runtime/executor.cpp
  USES cinch_distributed cinch_model
  PRIVATE nlohmann_json::nlohmann_json)
