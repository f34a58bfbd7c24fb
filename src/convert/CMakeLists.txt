rankwise_library(convert
  SOURCES calibration.cpp conversion_plan.cpp converted_weights.cpp dense_matrix.cpp low_rank.cpp qkv_component.cpp
          quantized_checkpoint.cpp
  USES engine)
