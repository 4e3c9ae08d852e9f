sol_plugin(sol_interpreter interpreter.cpp)
target_link_libraries(sol_interpreter PRIVATE sol_ir)
