cinch_library(train
  SOURCES device.cpp doctor.cpp export.cpp job.cpp loop.cpp memory.cpp mistakes.cpp progress.cpp resources.cpp
          resume.cpp settings.cpp trainer.cpp
  USES cinch_io cinch_optim cinch_parallel)
