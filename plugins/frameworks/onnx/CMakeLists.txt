file(GLOB operators CONFIGURE_DEPENDS operators/*.cpp contrib/*.cpp)
sol_program_plugin(onnx table.cpp ${operators})

# The half that runs in the client.
file(GLOB reader CONFIGURE_DEPENDS reader/*.cpp)
sol_plugin(sol_reader_onnx ${reader})
target_link_libraries(sol_reader_onnx PRIVATE sol_support nlohmann_json::nlohmann_json)
