# Provides the target xgrammar::xgrammar. No package has its C++ library, so the first configuration builds it from the
# source archive on PyPI and installs it under .deps, where all build directories share it.

# The suffix counts changes to rankwise_build_xgrammar.
set(xgrammar_prefix ${deps}/xgrammar-0.2.9-1)
# It parses requests, so a fuzzing build has its own instrumented copy.
if(CMAKE_CXX_FLAGS MATCHES -fsanitize=fuzzer)
  set(xgrammar_prefix ${PROJECT_BINARY_DIR}/xgrammar)
  set(xgrammar_flags ${CMAKE_CXX_FLAGS})
endif()

function(rankwise_build_xgrammar)
  # A SOURCE_SUBDIR without a CMakeLists.txt makes FetchContent only unpack the archive.
  FetchContent_Declare(xgrammar
    URL https://files.pythonhosted.org/packages/3a/2f/5bf8e8fa6619cff534932f79b0abc81a417d354bc5093252c1a6081d0a93/xgrammar-0.2.9.tar.gz
    URL_HASH SHA256=87b466bca2475e29bb0323abc62c6c33cbcbcff47e5fb800a3e2099ac9620b90
    SOURCE_SUBDIR unpack-only)
  FetchContent_MakeAvailable(xgrammar)
  set(source ${xgrammar_prefix}/source)
  file(COPY ${xgrammar_SOURCE_DIR}/ DESTINATION ${source})

  # In this release, a string with minLength or maxLength may contain control characters, which JSON forbids.
  file(READ ${source}/cpp/json_schema_converter.cc code)
  string(REPLACE [[AddCharacterClass({{'"', '"'}, {'\\', '\\'}, {'\r', '\r'}, {'\n', '\n'}}, true)]]
                 [[AddCharacterClass({{0, 0x1f}, {'"', '"'}, {'\\', '\\'}}, true)]] code "${code}")
  file(WRITE ${source}/cpp/json_schema_converter.cc "${code}")

  # Its flags include -Werror and -flto, which would make every link slow. src/generation defines the log functions.
  file(WRITE ${source}/config.cmake "set(XGRAMMAR_BUILD_PYTHON_BINDINGS OFF)\n")
  set(flags "-O2 -DNDEBUG -w -fno-lto -fvisibility=hidden -DXGRAMMAR_LOG_CUSTOMIZE=1 ${xgrammar_flags}")
  cmake_host_system_information(RESULT core_count QUERY NUMBER_OF_LOGICAL_CORES)
  if(DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
    set(core_count $ENV{CMAKE_BUILD_PARALLEL_LEVEL})
  endif()
  execute_process(
    COMMAND ${CMAKE_COMMAND} -S ${source} -B ${source}/build -G ${CMAKE_GENERATOR} -DCMAKE_BUILD_TYPE=Release
            -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER} -DCMAKE_CXX_FLAGS_RELEASE=${flags}
            -DCMAKE_CXX_SCAN_FOR_MODULES=OFF -DCMAKE_INSTALL_PREFIX=${xgrammar_prefix} -DCMAKE_INSTALL_LIBDIR=lib
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND ${CMAKE_COMMAND} --build ${source}/build --target install --parallel ${core_count}
    OUTPUT_VARIABLE log ERROR_VARIABLE log RESULT_VARIABLE exit_code)
  if(NOT exit_code EQUAL 0)
    message(FATAL_ERROR "xgrammar did not build:\n${log}")
  endif()
  file(COPY ${source}/LICENSE ${source}/NOTICE DESTINATION ${xgrammar_prefix}/licenses)
  file(REMOVE_RECURSE ${source})
endfunction()

file(LOCK ${xgrammar_prefix} DIRECTORY)
if(NOT EXISTS ${xgrammar_prefix}/licenses)
  message(STATUS "Building xgrammar in ${xgrammar_prefix}, which takes about two CPU-minutes")
  rankwise_build_xgrammar()
endif()
file(LOCK ${xgrammar_prefix} DIRECTORY RELEASE)

add_library(xgrammar::xgrammar STATIC IMPORTED)
set_target_properties(xgrammar::xgrammar PROPERTIES
  IMPORTED_LOCATION ${xgrammar_prefix}/lib/libxgrammar.a
  INTERFACE_INCLUDE_DIRECTORIES ${xgrammar_prefix}/include)
