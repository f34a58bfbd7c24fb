# Decides whether to build the CUDA backend, and for which GPUs.
set(RANKWISE_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF or AUTO")
set(RANKWISE_GPUS local CACHE STRING "GPUs to build for: local, all, or compute capabilities such as 80;90")

execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE gpu_list ERROR_QUIET)
string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]" local_capabilities "${gpu_list}")
list(TRANSFORM local_capabilities REPLACE "\\." "")
list(REMOVE_DUPLICATES local_capabilities)

# launch/quickstart.sh sets RANKWISE_QUICKSTART, and scripts/build.sh clears it.
if(RANKWISE_QUICKSTART AND RANKWISE_CUDA STREQUAL "AUTO" AND NOT local_capabilities)
  set(RANKWISE_CUDA OFF)
endif()
if(NOT RANKWISE_CUDA)
  message(STATUS "Building for the CPU only")
  return()
endif()

if(RANKWISE_GPUS STREQUAL "all")
  set(capabilities 80 86 89 90 100 120)
elseif(NOT RANKWISE_GPUS STREQUAL "local")
  set(capabilities ${RANKWISE_GPUS})
elseif(local_capabilities)
  set(capabilities ${local_capabilities})
else()
  set(capabilities 80 90)
endif()
message(STATUS "Building the CUDA backend for compute capabilities ${capabilities}")
# WGMMA exists only in the architecture-specific target 90a.
list(TRANSFORM capabilities REPLACE "^90$" "90a")
list(TRANSFORM capabilities APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
if(RANKWISE_GPUS STREQUAL "all")
  # The driver compiles this PTX for GPUs that are not listed.
  list(APPEND CMAKE_CUDA_ARCHITECTURES 100-virtual)
endif()

include(cmake/cuda_toolkit.cmake)
set(CMAKE_CUDA_HOST_COMPILER ${CMAKE_CXX_COMPILER})
set(CMAKE_CUDA_STANDARD 23)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
enable_language(CUDA)
# FindCUDAToolkit would otherwise prefer another toolkit's libraries in the system's directories.
list(PREPEND CMAKE_LIBRARY_PATH ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib64 ${CMAKE_CUDA_COMPILER_TOOLKIT_ROOT}/lib)
find_package(CUDAToolkit REQUIRED)

# These are loaded on first use. cmake/install.cmake gives the program and the library their own search paths.
set(cuda_shared_libraries ${NCCL_LIBRARY} ${CUDAToolkit_LIBRARY_DIR}/libcublas.so.${CUDAToolkit_VERSION_MAJOR}
                          ${CUDAToolkit_LIBRARY_DIR}/libcublasLt.so.${CUDAToolkit_VERSION_MAJOR})
cmake_path(GET NCCL_LIBRARY PARENT_PATH nccl_directory)
set(CMAKE_BUILD_RPATH ${CUDAToolkit_LIBRARY_DIR} ${nccl_directory})
