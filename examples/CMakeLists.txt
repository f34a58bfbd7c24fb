# These build with the project, and on their own against an installed rankwise:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 4.4)
project(rankwise_examples LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(rankwise 0.3 REQUIRED)
endif()

foreach(example generate gqa_layer)
  add_executable(${example} ${example}.cpp)
  target_compile_features(${example} PRIVATE cxx_std_23)
  target_link_libraries(${example} PRIVATE rankwise::rankwise)
endforeach()
