// A library for LD_PRELOAD that corrupts rank 1's result of each floating-point all-reduce of 256 values or 256 · 66.

#include <mpi.h>

namespace {

/// The start-up verification has another size, so it passes.
void corrupt_result(void* values, int count, MPI_Datatype type) {
  int rank = 0;
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  if (rank == 1 && type == MPI_FLOAT && (count == 256 || count == 256 * 66)) static_cast<float*>(values)[7] += 1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
int MPI_Allreduce(const void* source, void* target, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group) {
  const int status = PMPI_Allreduce(source, target, count, type, op, group);
  corrupt_result(target, count, type);
  return status;
}

int MPI_Iallreduce(const void* source, void* target, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group,
                   MPI_Request* request) {
  const int status = PMPI_Iallreduce(source, target, count, type, op, group, request);
  PMPI_Wait(request, MPI_STATUS_IGNORE);
  corrupt_result(target, count, type);
  return status;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
