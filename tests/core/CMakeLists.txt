rankwise_test(core SOURCES json_test.cpp output_file_test.cpp terminal_test.cpp USES core)
