// Never linked. CMakeLists.txt checks that it compiles as it is, and that it does not with any one of the macros below.

#include "parallel/communicator.hpp"

namespace rankwise {

void add_to_residual(const Reduced& update);

void run_layer([[maybe_unused]] Communicator& communicator, const Partial& partial,
               [[maybe_unused]] const Matrix& term) {
#if defined(PASS_PARTIAL)
  add_to_residual(partial);
#elif defined(CONSTRUCT_REDUCED)
  add_to_residual(Reduced(term, nullptr));
#elif defined(READ_PARTIAL)
  (void)partial.values_;
#else
  add_to_residual(communicator.all_reduce(partial));
#endif
}

}  // namespace rankwise
