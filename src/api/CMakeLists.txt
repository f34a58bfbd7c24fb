# librankwise.so: the classes of include/rankwise/, with the libraries that they use linked in and hidden.
add_library(rankwise_api SHARED gqa_attention.cpp job.cpp language_model.cpp)
add_library(rankwise::rankwise ALIAS rankwise_api)
target_include_directories(rankwise_api PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(rankwise_api PUBLIC cxx_std_20)
target_link_libraries(rankwise_api PRIVATE rankwise_generation rankwise_hub)
target_link_options(rankwise_api PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(rankwise_api PROPERTIES
  OUTPUT_NAME rankwise
  EXPORT_NAME rankwise
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
