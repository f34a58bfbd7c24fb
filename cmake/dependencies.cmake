# The C++ libraries come prebuilt from conda-forge where micromamba is installed. Elsewhere each is found if it is
# installed, and otherwise fetched and built at the same version.
include(FetchContent)

set(deps ${PROJECT_SOURCE_DIR}/.deps)
find_program(RANKWISE_MICROMAMBA NAMES $ENV{MAMBA_EXE} micromamba DOC "The micromamba program, or OFF")
list(APPEND CMAKE_PREFIX_PATH ${deps}/prefix)

# Installs these NAME=VERSION packages unless all are installed. --no-deps avoids a second libstdc++.
function(rankwise_install_packages)
  set(complete ON)
  foreach(package IN LISTS ARGN)
    string(REPLACE "=" "-" record ${package})
    file(GLOB installed ${deps}/prefix/conda-meta/${record}-*.json)
    if(NOT installed)
      set(complete OFF)
    endif()
  endforeach()
  if(complete)
    return()
  endif()
  message(STATUS "Installing the C++ libraries in ${deps}/prefix")
  execute_process(
    COMMAND ${RANKWISE_MICROMAMBA} create --yes --quiet --no-deps --channel conda-forge
            --root-prefix ${deps}/cache --prefix ${deps}/prefix ${ARGN}
    RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "micromamba could not install ${ARGN}; check the network, or pass -DRANKWISE_MICROMAMBA=OFF")
  endif()
endfunction()

function(rankwise_add_dependency name version repository tag sha256)
  FetchContent_Declare(${name}
    URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
    URL_HASH SHA256=${sha256}
    SYSTEM
    FIND_PACKAGE_ARGS ${version} CONFIG GLOBAL)
  FetchContent_MakeAvailable(${name})
endfunction()

if(RANKWISE_MICROMAMBA)
  rankwise_install_packages(catch2=3.16.0 cli11=2.7.2 cpp-httplib=0.43.2 fmt=12.2.0 indicators=2.3 libhwy=1.4.0
                            nlohmann_json=3.12.0)
endif()

foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()
set(FMT_INSTALL OFF CACHE BOOL "")

rankwise_add_dependency(CLI11 2.7.2 CLIUtils/CLI11 v2.7.2 46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da)
rankwise_add_dependency(fmt 12.2.0 fmtlib/fmt 12.2.0 8b852bb5aa6e7d8564f9e81394055395dd1d1936d38dfd3a17792a02bebd7af0)
rankwise_add_dependency(hwy 1.4.0 google/highway 1.4.0 e72241ac9524bb653ae52ced768b508045d4438726a303f10181a38f764a453c)
rankwise_add_dependency(indicators 2.3 p-ranav/indicators v2.3
  70da7a693ff7a6a283850ab6d62acf628eea17d386488af8918576d0760aef7b)
rankwise_add_dependency(nlohmann_json 3.12.0 nlohmann/json v3.12.0
  4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(RANKWISE_TESTS)
  rankwise_add_dependency(Catch2 3.16.0 catchorg/Catch2 v3.16.0
    0957cae5821b17ce07f0833aaa52b5137643a8382203221f363a8303c109af34)
endif()

# Only cpp-httplib's header is used: its CMake target would link OpenSSL and zstd. A SOURCE_SUBDIR without a
# CMakeLists.txt makes FetchContent only unpack the archive.
find_path(RANKWISE_HTTPLIB_INCLUDE httplib.h)
set(httplib_include ${RANKWISE_HTTPLIB_INCLUDE})
if(httplib_include)
  file(STRINGS ${httplib_include}/httplib.h httplib_version REGEX "define CPPHTTPLIB_VERSION \"0\\.43\\.")
endif()
if(NOT httplib_version)
  FetchContent_Declare(httplib
    URL https://github.com/yhirose/cpp-httplib/archive/refs/tags/v0.43.2.tar.gz
    URL_HASH SHA256=c2aba52598df7b2169a0510497fdd95c843421040b0997db82fefa22f9d50a5b
    SOURCE_SUBDIR header-only)
  FetchContent_MakeAvailable(httplib)
  set(httplib_include ${httplib_SOURCE_DIR})
endif()

include(cmake/xgrammar.cmake)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
