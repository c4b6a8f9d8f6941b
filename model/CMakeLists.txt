cinch_library(model USES cinch_device)
