cinch_library(model
  SOURCES branches.cpp expand.cpp expert_loads.cpp experts.cpp linear.cpp model.cpp residual.cpp scaling.cpp settings.cpp unit.cpp vocabulary.cpp
          widths.cpp
  USES cinch_device)
