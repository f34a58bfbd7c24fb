rankwise_library(engine
  SOURCES engine.cpp engine_config.cpp loaded_model.cpp model_runner.cpp request.cpp scheduler.cpp sequence.cpp
          sequence_fork.cpp step.cpp weight_updater.cpp
          kv_cache/kv_cache_storage.cpp kv_cache/page_pool.cpp kv_cache/page_table.cpp kv_cache/sequence_pages.cpp
          kv_cache/state_snapshots.cpp
          sampling/gather_results.cpp sampling/sampler.cpp sampling/sampling_params.cpp sampling/token_history.cpp
          sampling/token_masks.cpp
          speculation/draft_cost_model.cpp speculation/draft_model.cpp speculation/draft_runner.cpp
          speculation/draft_scheduler.cpp speculation/draft_sequence.cpp speculation/lookup_drafter.cpp
  USES models)
