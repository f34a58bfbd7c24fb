rankwise_library(perf_sweep COLD
  SOURCES bench_run.cpp cluster_launcher.cpp comparison.cpp comparison_variants.cpp journal.cpp logit_check.cpp
          process.cpp projection.cpp quoting.cpp results.cpp sweep.cpp
  USES perf_measure text)
