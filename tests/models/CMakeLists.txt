rankwise_test(models SOURCES config_test.cpp logits_test.cpp moe_test.cpp transformer_test.cpp USES models cpu cuda support)
add_dependencies(models_test rankwise rankwise_emulated)

rankwise_test(variants SOURCES variants_test.cpp USES engine cpu cuda support)
rankwise_test(exact SOURCES exact_test.cpp sequence_split_test.cpp USES engine cpu cuda support)
# It runs more ranks than cores, so a concurrent test would cost it a time slice at every collective.
set_tests_properties(exact PROPERTIES RUN_SERIAL ON)
