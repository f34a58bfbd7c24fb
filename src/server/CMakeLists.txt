rankwise_library(server
  SOURCES access_control.cpp completion_serializer.cpp completion_writer.cpp connection_stream.cpp dispatcher.cpp
          http.cpp memory_budget.cpp metrics.cpp pending_request.cpp responses_request.cpp responses_writer.cpp
          server.cpp tokenizer_routes.cpp
  USES generation
  PRIVATE Threads::Threads)
target_include_directories(rankwise_server SYSTEM PRIVATE ${httplib_include})
# The second is the interval at which an idle connection checks whether the server is stopping.
target_compile_definitions(rankwise_server PRIVATE
  CPPHTTPLIB_LISTEN_BACKLOG=SOMAXCONN CPPHTTPLIB_KEEPALIVE_TIMEOUT_CHECK_INTERVAL_USECOND=250000)
# cpp-httplib is slow to optimize, and its time goes to system calls.
set_source_files_properties(connection_stream.cpp http.cpp PROPERTIES COMPILE_OPTIONS ${cold_options})
