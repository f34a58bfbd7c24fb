# Selects nvcc, cuBLAS and NCCL: the installed toolkit if it is compatible, and otherwise NVIDIA's wheels under .deps/cuda.

# Validator for find_program: nvcc must compile C++23 with the project's host compiler.
function(rankwise_validate_nvcc result nvcc)
  file(WRITE ${PROJECT_BINARY_DIR}/probe.cu "static_assert(__cplusplus >= 202302L);\n")
  execute_process(COMMAND ${nvcc} -ccbin ${CMAKE_CXX_COMPILER} -std=c++23 --cuda probe.cu
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE exit_code OUTPUT_QUIET ERROR_QUIET)
  if(NOT exit_code EQUAL 0)
    message(STATUS "Ignoring ${nvcc}, which does not compile C++23 with ${CMAKE_CXX_COMPILER}")
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Installs the wheels of cuda-requirements.txt whose names match `pattern` in `directory`, unless installed.
function(rankwise_install_wheels pattern directory)
  file(READ ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/cuda-requirements.txt requirements)
  string(REGEX MATCHALL "nvidia-(${pattern})[^\n]*(\n  [^\n]*)+" requirements "${requirements}")
  list(JOIN requirements "\n" requirements)
  string(SHA256 digest "${requirements}")
  if(EXISTS ${directory}/${digest}.installed)
    return()
  endif()
  message(STATUS "Installing NVIDIA's wheels in ${directory}")
  file(REMOVE_RECURSE ${directory})
  file(WRITE ${directory}/requirements.txt "${requirements}\n")
  execute_process(
    COMMAND ${PROJECT_SOURCE_DIR}/scripts/pip.sh install --quiet --no-cache-dir --no-deps --require-hashes
            --target ${directory} --requirement ${directory}/requirements.txt
    RESULT_VARIABLE exit_code)
  if(NOT exit_code EQUAL 0)
    message(FATAL_ERROR "pip could not install ${directory}/requirements.txt. Check the network, set CUDACXX and "
                        "NCCL_ROOT to a toolkit that accepts GCC 16, or pass -DRANKWISE_CUDA=OFF.")
  endif()
  file(TOUCH ${directory}/${digest}.installed)
endfunction()

set(toolkit_wheels ${deps}/cuda/nvidia/cu13)
set(nccl_wheel ${deps}/nccl/nvidia/nccl)

find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin
  VALIDATOR rankwise_validate_nvcc)
if(NOT CMAKE_CUDA_COMPILER OR CMAKE_CUDA_COMPILER STREQUAL ${toolkit_wheels}/bin/nvcc)
  rankwise_install_wheels("cuda|cublas|nvvm" ${deps}/cuda)
  # The wheels lack the links that nvcc and FindCUDAToolkit look for.
  file(CREATE_LINK lib ${toolkit_wheels}/lib64 SYMBOLIC)
  file(CREATE_LINK libcudart.so.13 ${toolkit_wheels}/lib/libcudart.so SYMBOLIC)
  set(CMAKE_CUDA_COMPILER ${toolkit_wheels}/bin/nvcc CACHE FILEPATH "The nvcc program" FORCE)
else()
  cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH toolkit_bin)
  set(system_nccl_hints ${toolkit_bin}/..)
endif()

# With the wheels' toolkit, NCCL is a wheel too unless NCCL_ROOT names one: the system's may be for another CUDA.
if(system_nccl_hints OR DEFINED ENV{NCCL_ROOT})
  find_library(NCCL_LIBRARY libnccl.so.2 HINTS ENV NCCL_ROOT ${system_nccl_hints} PATH_SUFFIXES lib lib64)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_ROOT ${system_nccl_hints} PATH_SUFFIXES include)
endif()
if(NOT NCCL_LIBRARY OR NOT NCCL_INCLUDE_DIR)
  rankwise_install_wheels(nccl ${deps}/nccl)
  set(NCCL_LIBRARY ${nccl_wheel}/lib/libnccl.so.2)
  set(NCCL_INCLUDE_DIR ${nccl_wheel}/include)
endif()
