# rankwise_test(NAME [CUDA_ONLY] SOURCES ... USES name ... [PRIVATE library ...] [SEPARATE_TAGS tag ...]) adds the Catch2
# program NAME_test. The cases of each separate tag, and the [cuda] ones of a program that uses that backend, are the
# ctest test NAME-tag, so that ctest's summary lists them when they skip. The other cases are the test NAME.
# The [cuda] cases also run on the emulator, as the test NAME-emulated.
function(rankwise_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "CUDA_ONLY" "" "SOURCES;USES;PRIVATE;SEPARATE_TAGS")
  add_executable(${name}_test ${arg_SOURCES})
  list(TRANSFORM arg_USES PREPEND rankwise_)
  target_include_directories(${name}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_test PRIVATE ${arg_USES} ${arg_PRIVATE} rankwise_test_main)
  target_compile_options(${name}_test PRIVATE ${cold_options})
  set_target_properties(${name}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

  set(others "~[.]")
  foreach(tag ${arg_SEPARATE_TAGS})
    rankwise_add_cases(${name}-${tag} ${name}_test "[${tag}]")
    string(APPEND others "~[${tag}]")
  endforeach()
  if(rankwise_cuda IN_LIST arg_USES)
    rankwise_add_cases(${name}-cuda ${name}_test "[cuda]~[.]")
    string(APPEND others "~[cuda]")
    rankwise_add_emulated_test(${name})
  endif()
  if(NOT arg_CUDA_ONLY)
    rankwise_add_cases(${name} ${name}_test "${others}")
  endif()
endfunction()

# Links the object files of NAME_test again, with the emulated CUDA backend, as NAME_emulated_test.
function(rankwise_add_emulated_test name)
  set(program ${name}_emulated_test)
  add_executable(${program} $<TARGET_OBJECTS:${name}_test>)
  add_dependencies(${program} ${name}_test)
  get_target_property(libraries ${name}_test LINK_LIBRARIES)
  if(rankwise_support IN_LIST libraries)
    list(PREPEND libraries rankwise_communicators_emulated)
  endif()
  target_link_libraries(${program} PRIVATE rankwise_cuda_emulated rankwise_emulator ${libraries})
  set_target_properties(${program} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  rankwise_add_emulated_cases(${name})
endfunction()

function(rankwise_add_emulated_cases name)
  # These cases run hundreds of steps or thousands of tokens, on kernels that other cases cover.
  set(filter "a budget that covers" "a NaN left in a page" "a sequence in a batch" "a windowed model" "preemption and"
             "seeds sample tokens" "graph replay equals" "several ranks" "after a weight update" "samples of one prompt")
  list(TRANSFORM filter REPLACE ".+" "~\"\\0*\"")
  string(JOIN "" filter "[cuda]~[.]" ${filter})
  rankwise_add_cases(${name}-emulated ${name}_emulated_test "${filter}")
  # The sanitizers do not follow the emulator's fiber switches.
  if(CMAKE_CXX_FLAGS MATCHES -fsanitize)
    set_tests_properties(${name}-emulated PROPERTIES DISABLED ON)
  endif()
  set_tests_properties(${name}-emulated PROPERTIES ENVIRONMENT RANKWISE_ALL_REDUCE_ROUNDS=70)
endfunction()

# Tests find their data relative to the project's root. Catch2 exits with 4 when every case skips.
function(rankwise_add_cases test program filter)
  add_test(NAME ${test} COMMAND ${program} ${filter} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${test} PROPERTIES SKIP_RETURN_CODE 4)
endfunction()

foreach(directory support emulator core kernels parallel loader layers models text chat hub engine generation api
               convert server perf training cli)
  add_subdirectory(${directory})
endforeach()

# A build without CUDA has no all_reduce_test to link again, because its symbols exist only in the CUDA backend.
if(NOT TARGET all_reduce_test)
  add_executable(all_reduce_emulated_test parallel/direct_all_reduce_test.cpp)
  target_link_libraries(all_reduce_emulated_test PRIVATE
    rankwise_cuda_emulated rankwise_emulator rankwise_parallel rankwise_cpu rankwise_support rankwise_test_main)
  rankwise_add_emulated_cases(all_reduce)
endif()
