rankwise_test(hub SOURCES hub_test.cpp USES hub support)
add_dependencies(hub_test rankwise)
