rankwise_test(loader SOURCES loader_test.cpp quantization_test.cpp shards_test.cpp USES models cpu cuda support)
