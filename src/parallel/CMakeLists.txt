find_package(PkgConfig REQUIRED)
pkg_check_modules(hwloc REQUIRED IMPORTED_TARGET GLOBAL hwloc>=2.1)

# Open MPI 4 lists its unused C++ bindings, which Open MPI 5 lacks. Without them, one binary runs on both.
get_target_property(mpi_libraries MPI::MPI_CXX INTERFACE_LINK_LIBRARIES)
if(mpi_libraries)
  list(FILTER mpi_libraries EXCLUDE REGEX "libmpi_cxx")
  set_target_properties(MPI::MPI_CXX PROPERTIES INTERFACE_LINK_LIBRARIES "${mpi_libraries}")
endif()

# Only the header is needed: libpmix is loaded at run time.
pkg_check_modules(pmix QUIET pmix)
find_path(RANKWISE_PMIX_INCLUDE pmix_server.h HINTS ${MPI_CXX_INCLUDE_DIRS} ${pmix_INCLUDE_DIRS} REQUIRED
  DOC "The directory of pmix_server.h, from libpmix-dev")

rankwise_library(parallel
  SOURCES communicator.cpp affinity.cpp cpu_quota.cpp heartbeat.cpp launch_command.cpp local_launcher.cpp
          mpi_environment.cpp nccl_library.cpp partial.cpp partition.cpp pmix_server.cpp rank.cpp session_directory.cpp
          tensor_split.cpp watchdog.cpp weight_plan.cpp world.cpp
  USES kernels
  PRIVATE rankwise_cpu rankwise_cuda MPI::MPI_CXX PkgConfig::hwloc ${CMAKE_DL_LIBS})
target_include_directories(rankwise_parallel SYSTEM PRIVATE ${RANKWISE_PMIX_INCLUDE})
if(RANKWISE_CUDA)
  target_sources(rankwise_parallel PRIVATE direct_communicator.cpp nccl_communicator.cpp)
  target_include_directories(rankwise_parallel SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
else()
  target_sources(rankwise_parallel PRIVATE nccl_absent.cpp)
endif()
# The emulator replaces these, so each needs an object file of its own.
set_source_files_properties(direct_communicator.cpp nccl_absent.cpp nccl_communicator.cpp
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
