rankwise_library(perf_model COLD
  SOURCES attention_recommendation.cpp bench_case.cpp capacity.cpp cost.cpp dry_run.cpp hardware_profile.cpp
          observed_communicator.cpp prediction.cpp presets.cpp profile_file.cpp
  USES engine)
