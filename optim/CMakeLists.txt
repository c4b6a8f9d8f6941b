cinch_library(optim USES cinch_device)
