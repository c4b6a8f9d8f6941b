cinch_library(parallel
  SOURCES plan/choice.cpp plan/costs.cpp plan/cuts.cpp plan/fit.cpp plan/forecast.cpp plan/machine.cpp
          plan/machine_json.cpp plan/memory_map.cpp plan/muon.cpp plan/network.cpp plan/ownership.cpp
          plan/partition.cpp plan/plan.cpp plan/program.cpp plan/recorder.cpp plan/request.cpp plan/routes.cpp
          plan/saved.cpp plan/schedule.cpp plan/search.cpp plan/shapes.cpp plan/stage.cpp plan/stage_ops.cpp
          runtime/executor.cpp runtime/kv_cache.cpp
          view/facts.cpp view/json.cpp view/pictures.cpp view/text.cpp view/trace.cpp
  USES cinch_distributed cinch_model
  PRIVATE nlohmann_json::nlohmann_json)
