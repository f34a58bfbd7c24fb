rankwise_test(engine
  SOURCES engine_test.cpp fork_test.cpp loading_test.cpp numerics_test.cpp sampling/sampling_test.cpp
          kv_cache/hybrid_test.cpp sampling/token_masks_test.cpp speculation/speculation_test.cpp weight_update_test.cpp
  USES engine cpu cuda support
  PRIVATE MPI::MPI_CXX)

rankwise_test(scheduler
  SOURCES kv_cache/kv_cache_layout_test.cpp scheduler_test.cpp speculation/draft_cost_model_test.cpp
          speculation/draft_scheduler_test.cpp speculation/lookup_drafter_test.cpp
  USES engine)

rankwise_test(failure SOURCES failure_test.cpp USES support)
add_dependencies(failure_test rankwise)
