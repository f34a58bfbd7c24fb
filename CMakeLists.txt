cmake_minimum_required(VERSION 4.4)
project(rankwise VERSION 0.3.0 DESCRIPTION "Tensor-parallel LLM inference at any tensor-parallel size" LANGUAGES CXX)

option(RANKWISE_TESTS "Build the tests and examples" ON)

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)

# rankwise_library(NAME [COLD] SOURCES ... [USES name ...] [PRIVATE library ...]) adds the target of one directory.
# COLD code is outside every hot path, and is optimized less so that it compiles faster.
function(rankwise_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "COLD" "" "SOURCES;USES;PRIVATE")
  add_library(rankwise_${name} STATIC ${arg_SOURCES})
  list(TRANSFORM arg_USES PREPEND rankwise_)
  target_include_directories(rankwise_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(rankwise_${name} PUBLIC ${arg_USES} PRIVATE ${arg_PRIVATE})
  target_compile_options(rankwise_${name} PUBLIC
    $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)
  if(arg_COLD)
    target_compile_options(rankwise_${name} PRIVATE ${cold_options})
  endif()
endfunction()

# A directory includes only the directories that precede it here.
foreach(directory core kernels parallel loader layers models text chat hub engine generation api
                  convert server diagnostics perf cli)
  add_subdirectory(src/${directory})
endforeach()

include(cmake/install.cmake)

if(RANKWISE_TESTS)
  enable_testing()
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
  add_subdirectory(tests)
  add_subdirectory(fuzz)
endif()
