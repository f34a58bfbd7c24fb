add_executable(library_driver library_driver.cpp)
target_compile_features(library_driver PRIVATE cxx_std_23)
target_compile_options(library_driver PRIVATE ${cold_options})
target_link_libraries(library_driver PRIVATE rankwise::rankwise nlohmann_json::nlohmann_json)
