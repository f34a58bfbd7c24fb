rankwise_test(layers SOURCES gqa_layer_test.cpp linear_test.cpp rope_test.cpp workspace_test.cpp USES layers cpu cuda support)
