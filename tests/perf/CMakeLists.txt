rankwise_test(perf_model SOURCES model/cost_test.cpp model/prediction_test.cpp USES perf_measure cpu support)
rankwise_test(perf_measure
  SOURCES measure/bench_test.cpp measure/commands_test.cpp measure/statistics_test.cpp
  USES perf_measure cpu cuda support)
rankwise_test(perf_sweep
  SOURCES report/overlay_test.cpp report/report_test.cpp report/summary_test.cpp sweep/compare_test.cpp
          sweep/repeat_test.cpp sweep/scale_test.cpp
  USES perf_report support)
add_dependencies(perf_measure_test rankwise)
add_dependencies(perf_sweep_test rankwise)
