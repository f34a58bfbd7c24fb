rankwise_library(kernels SOURCES backend.cpp operations.cpp ops/gemm.cpp transfer.cpp weight.cpp USES core)
add_subdirectory(cpu)
add_subdirectory(cuda)
