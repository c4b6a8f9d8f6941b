cinch_library(optim SOURCES optimizer.cpp schedule.cpp USES cinch_device)
