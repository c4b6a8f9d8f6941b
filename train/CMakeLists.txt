cinch_library(train
  SOURCES export.cpp job.cpp loop.cpp mistakes.cpp progress.cpp resources.cpp resume.cpp settings.cpp trainer.cpp
  USES cinch_io cinch_optim cinch_parallel)
