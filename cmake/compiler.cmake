# The required compiler, and the settings of every target. Only the fuzz targets are built with Clang.
if(CMAKE_CXX_COMPILER_VERSION VERSION_LESS 16)
  message(FATAL_ERROR "rankwise needs GCC 16, but ${CMAKE_CXX_COMPILER} is version ${CMAKE_CXX_COMPILER_VERSION}. "
                      "Delete ${PROJECT_BINARY_DIR}, and set CXX to a newer g++.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(cold_options $<$<CONFIG:Release>:-O1>)
set(CMAKE_CXX_STANDARD 23)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The static libraries are also linked into the shared library, which exports only what include/ declares.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# Most of a source file's compile time goes to library headers and their template instances. A unity build compiles
# them once for each batch.
option(CMAKE_UNITY_BUILD "Compile each directory's sources in batches" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

find_program(RANKWISE_CCACHE ccache DOC "The ccache program, or OFF")
if(RANKWISE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${RANKWISE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${RANKWISE_CCACHE})
endif()
