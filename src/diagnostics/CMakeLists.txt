rankwise_library(diagnostics COLD SOURCES all_reduce_check.cpp model_check.cpp USES engine)
