#include "cli/tracing.hpp"

#include <utility>

#include "perf/measure/trace.hpp"
#include "perf/model/observed_communicator.hpp"

namespace rankwise {

Invocation::Handler wrap_with_tracing(Invocation::Handler run) {
  return [run = std::move(run)](const World& world, const Arguments& arguments) {
    if (!arguments.trace) return run(world, arguments);
    std::optional<OutputFile> file;
    world.run_on_root([&] {
      require(!arguments.output || !is_same_path(*arguments.output, *arguments.trace),
              "--trace and -o name the same file; give each its own");
      file.emplace(*arguments.trace, arguments.force);
    });
    TraceRecorder trace(world);
    Arguments observed = arguments;
    observed.use_cuda_graphs = false;  // Operations inside a CUDA graph cannot be observed.
    observed.load.rank.on_created = [&trace](Rank& rank) {
      observe_collectives(rank);
      rank.backend->get_observer() = trace.make_observer(*rank.backend);
    };
    run(world, observed);
    trace.write(file ? &*file : nullptr);
  };
}

}  // namespace rankwise
