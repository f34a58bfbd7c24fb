rankwise_library(core
  SOURCES child_process.cpp dtype.cpp files.cpp json.cpp log.cpp json_parser.cpp output_directory.cpp
          output_file.cpp shared_library.cpp signals.cpp terminal.cpp
  PRIVATE hwy::hwy ${CMAKE_DL_LIBS})
target_link_libraries(rankwise_core PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads)
