cinch_library(analysis
  SOURCES analysis_pictures.cpp charts.cpp criticality_pictures.cpp criticality_view.cpp inspect.cpp inspect_report.cpp
          meter.cpp new_run.cpp prepared_report.cpp reshard.cpp reshard_settings.cpp results_folder.cpp rewrite.cpp
          shape.cpp sweep.cpp sweep_report.cpp sweep_results.cpp token_survey.cpp
          eval/evaluate.cpp eval/logits.cpp eval/packing.cpp eval/rows.cpp eval/scores.cpp eval/task_exam.cpp
          eval/token_exam.cpp eval/token_sources.cpp
          report/report.cpp report/runs.cpp report/sections.cpp report/sweeps.cpp
  USES cinch_train
  PRIVATE nlohmann_json::nlohmann_json)

cinch_library(depth
  SOURCES depth/agenda.cpp depth/analyses.cpp depth/analyze.cpp depth/findings.cpp depth/folder.cpp depth/held.cpp
          depth/lens.cpp depth/runner.cpp depth/spectrum.cpp depth/states.cpp depth/surgery.cpp depth/usage.cpp
          depth/walk.cpp depth/windows.cpp
  USES cinch_analysis
  PRIVATE Eigen3::Eigen nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

cinch_library(criticality
  SOURCES criticality/analyze.cpp criticality/batches.cpp criticality/bench.cpp criticality/coordinates.cpp
          criticality/estimate.cpp criticality/findings.cpp criticality/measure.cpp criticality/plain.cpp
          criticality/predict.cpp criticality/stack.cpp criticality/tune.cpp criticality/warnings.cpp
  USES cinch_depth
  PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)

cinch_library(grow
  SOURCES grow/blueprint.cpp grow/channels.cpp grow/grow.cpp grow/layers.cpp grow/loss.cpp grow/operation.cpp
          grow/patchwork.cpp grow/result.cpp
  USES cinch_depth
  PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
