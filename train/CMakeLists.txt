cinch_library(train
  SOURCES device.cpp doctor.cpp initial_weights.cpp introduction.cpp job.cpp loop.cpp machine.cpp measure_links.cpp
          measure_speeds.cpp memory.cpp mistakes.cpp progress.cpp resources.cpp resume.cpp routers.cpp saver.cpp
          run_tokenizer.cpp run_tokens.cpp tokenizer_fit.cpp settings.cpp stop.cpp stored_model.cpp stragglers.cpp train.cpp trainer.cpp
          decoder.cpp inference.cpp run_data.cpp sampler.cpp timing_report.cpp
  USES cinch_io cinch_optim cinch_parallel
  PRIVATE nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
